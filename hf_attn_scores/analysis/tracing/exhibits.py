"""Gathers the pictures of a trace's page: those that the model saw, and the pages of PDFs that were cited."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from ...documents.document import Box, box_of, pdf_of
from ...documents.images.pages import rendered
from ...viewer.pictures import LONGEST_SIDE, Picture, url_of
from .context import Context
from .reports import where_in_words
from .results import Source

_MOST_PAGES = 12  # of PDFs, each about 200 kB in the page

Mark = tuple[int, Box]  # a picture's number, and a box in it


class Exhibits:
    """Encodes each picture and draws each page once, for all the questions of a call."""

    def __init__(self) -> None:
        self._urls: dict[int, str] = {}
        self._pages: dict[tuple[int, int], tuple[str, tuple[float, float]]] = {}  # by document and page

    def of(
        self, context: Context, sources: list[Source], cited: Iterable[int]
    ) -> tuple[list[Picture], dict[int, Mark]]:
        """The pictures, and where each passage lies on them.

        `sources` has one for each passage, and `cited` the passages that matter most first.
        """
        pictures = [self._seen(context, number) for number in range(len(context.grids))]
        first, wholes = len(context.sentences), len(context.grids)
        regions = enumerate(context.regions[wholes:], first + wholes)
        marks = {passage: (picture, context.grids[picture].box_of(cells)) for passage, (picture, cells) in regions}
        by_page = _sentences_by_page(context, sources)
        page_of = {sentence: page for page, sentences in by_page.items() for sentence in sentences}
        pages = sorted([*dict.fromkeys(page_of[each] for each in cited if each in page_of)][:_MOST_PAGES])
        self._draw(context, [page for page in pages if page not in self._pages])
        for page in (each for each in pages if each in self._pages):
            marks |= {sentence: (len(pictures), box) for sentence, box in by_page[page].items()}
            pictures.append(self._printed(context, page, list(by_page[page])))
        return pictures, marks

    def _seen(self, context: Context, number: int) -> Picture:
        (part, tokens), kept = context.prompt.pictures[number], context.grids[number].kept
        if number not in self._urls:
            self._urls[number] = url_of(part.image)
        keys, name = context.piece_of[tokens.positions].numpy(), where_in_words(part.name, part.page, part.place)
        return Picture(self._urls[number], part.image.size, keys[kept], tokens.boxes.numpy()[kept], name)

    def _draw(self, context: Context, pages: list[tuple[int, int]]) -> None:
        for document in {document for document, _ in pages}:
            numbers = [page for own, page in pages if own == document]
            try:
                drawn = rendered(
                    pdf_of(context.prompt.documents[document].text), [n - 1 for n in numbers], LONGEST_SIDE
                )
            except (ValueError, ImportError):  # the answer is not lost for a picture of text that is shown anyway
                continue
            self._pages |= {(document, n): (url_of(x), size) for n, x, size in zip(numbers, drawn, drawn.points)}

    def _printed(self, context: Context, page: tuple[int, int], sentences: list[int]) -> Picture:
        document, origin = context.prompt.documents[page[0]], context.origins[page[0]]
        (start, _), (_, end) = context.sentences[sentences[0]], context.sentences[sentences[-1]]
        keys = range(
            bisect.bisect_right(context.pieces, start, key=lambda x: x[1]), bisect.bisect_left(context.pieces, (end,))
        )
        boxes = {key: box for key in keys if (box := box_of(document.text, *(x - origin for x in context.pieces[key])))}
        name = where_in_words(document.name, page[1], None)
        return Picture(*self._pages[page], np.array([*boxes]), np.array([*boxes.values()]).reshape(-1, 4), name, True)


def _sentences_by_page(context: Context, sources: list[Source]) -> dict[tuple[int, int], dict[int, Box]]:
    found: dict[tuple[int, int], dict[int, Box]] = defaultdict(dict)
    for sentence, source in enumerate(sources[: len(context.sentences)]):
        document = context.document_of(sentence)
        if source.page and source.box and pdf_of(context.prompt.documents[document].text):
            found[document, source.page][sentence] = source.box
    return found

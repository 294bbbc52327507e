"""Implements `profile_heads`, which measures what each head does, on average, over a dataset."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from numbers import Integral
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from ..engines.head_scores import induction_targets, row_scores
from ..hf.layer_state import listening
from ..hf.layers import AttentionLayers, evaluating, transformers_model
from ..hf.statistics import HeadTotals, first_tokens
from ..maps.tensor import AttentionMap, in_fp32
from ..plots import heat_maps
from ..viewer import packing
from .adapters import lock_for
from .head_examples import Batch, BestExamples, Excerpt, HeadExample

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CHARACTERS_PER_TOKEN, _CHARACTERS_PAST_THE_CUT = 8, 4096
_HALF_A_CHARACTER = re.compile(r"[\ud800-\udfff]")


class _Means(NamedTuple):
    layer: int
    head: int
    entropy: float
    sink_mass: float
    first_token_mass: float
    mean_distance: float
    previous_token: float
    induction: float


_SCORES = _Means._fields[2:]


class HeadScores(_Means):
    """Describes one head by its means over every real token of a dataset.

    Attributes:
        layer: The layer's number.
        head: The head's number within the layer.
        entropy: The entropy of a row, in nats.
        sink_mass: The share of a row that goes to the sink.
        first_token_mass: The share on the text's first token.
        mean_distance: ``sum(p * |query - key|)``, in tokens.
        previous_token: The share on the token just before.
        induction: The share on the token that followed the latest earlier occurrence of the last two tokens. It is NaN
            if no pair of tokens ever repeats.
        examples: For each score's name, a `HeadExample` of each of the texts in which it was highest, best first. It is
            empty unless they were asked for, and is not one of the tuple's fields.

    Example:
        >>> profile = hfa.profile_heads(model, tokenizer, ["one two three one two three"], progress=False)
        >>> scores = profile[10]
        >>> scores.layer, scores.head, 0 <= scores.previous_token <= 1
        (1, 1, True)
    """

    examples: Mapping[str, list[HeadExample]] = MappingProxyType({})


class HeadProfile(list[HeadScores]):
    """Lists the `HeadScores` of every head, by layer. It prints as a table, and ``pandas.DataFrame`` takes it.

    Example:
        >>> profile = hfa.profile_heads(model, tokenizer, ["one two three one two three"], progress=False)
        >>> sharpest = min(profile, key=lambda head: head.entropy)
        >>> sharpest.entropy < 0.5
        True
    """

    _subtitle = ""

    def to_html(self) -> str:
        """Make a page with every head's scores, on which a head opens its examples.

        Returns:
            One self-contained HTML document, which needs no network.

        Example:
            >>> profile = hfa.profile_heads(model, tokenizer, ["one two one two"], examples=1, progress=False)
            >>> "<html" in profile.to_html()
            True
        """
        excerpts: dict[Excerpt, int] = {}  # many heads have the same ones

        def packed(example: HeadExample) -> list[float]:
            numbers = (excerpts.setdefault(each, len(excerpts)) for each in (example.query, example.key))
            return [example.row, round(example.score, 6), *numbers, round(example.weight, 6)]

        heads = [
            {
                "layer": row.layer,
                "head": row.head,
                "scores": {name: round(x, 6) if math.isfinite(x) else None for name, x in zip(_SCORES, row[2:])},
                "examples": {name: list(map(packed, own)) for name, own in row.examples.items()},
            }
            for row in self
        ]
        data = {"subtitle": self._subtitle, "heads": heads, "excerpts": list(excerpts)}
        return packing.filled("profile", ("words", "profile"), data)

    def plot(self) -> Figure:
        """Draw a heat map of layers by heads for each score.

        Returns:
            A Matplotlib figure, which pyplot does not know of. Write it with ``savefig``.

        Raises:
            ImportError: Matplotlib is not installed.

        Example:
            >>> profile = hfa.profile_heads(model, tokenizer, ["one two three one two three"], progress=False)
            >>> profile.plot().axes[0].get_title()
            'entropy'
        """
        layers = max(row.layer for row in self) + 1
        grids = torch.full((len(_SCORES), layers, max(row.head for row in self) + 1), torch.nan)
        for layer, head, *scores in self:
            grids[:, layer, head] = torch.tensor(scores)
        names = (name.replace("_", " ") for name in _SCORES)
        return heat_maps(dict(zip(names, grids)), "Head profile", ("layer", "head"), columns=3)

    def __repr__(self) -> str:
        widths = [len(name) for name in HeadScores._fields]
        lines = (
            "  ".join(f"{value:{width}{'d' if isinstance(value, int) else '.3f'}}" for value, width in zip(row, widths))
            for row in self
        )
        return "\n".join(["  ".join(HeadScores._fields), *lines])


def profile_heads(
    model: nn.Module,
    tokenizer: Any,
    dataset: Iterable[Any],
    *,
    column: str = "text",
    batch_size: int = 8,
    max_length: int = 1024,
    examples: int = 0,
    progress: bool = True,
) -> HeadProfile:
    """Score every head of the decoder's self-attention, or of the only stack, over a dataset.

    Args:
        model: A model that was loaded with ``attn_implementation="flash_scores"``.
        tokenizer: Its tokenizer, which needs no padding token.
        dataset: A `datasets` dataset, streaming or not, or any iterable of rows or of strings. All of it is read, so
            shorten a large one first: ``dataset.take(1000)``. Blank texts are skipped.
        column: Where a row keeps its text.
        batch_size: Texts in each forward pass.
        max_length: Texts are cut to this many tokens, or to the model's own limit if that is less.
        examples: Keep so many texts for each head and score: those in which one token scored highest. Only excerpts are
            kept, so memory does not grow with the dataset.
        progress: Show a progress bar.

    Returns:
        A `HeadProfile`, which is a list with the `HeadScores` of each head.

    Raises:
        TypeError: `model` is not a model, or `dataset` is a string, has several splits, or holds what is not text.
        ValueError: The model does not run flash_scores or is an encoder-decoder, `dataset` lacks `column` or has no
            text, or `batch_size`, `max_length` or `examples` is not a whole number in its range.

    Example:
        >>> profile = hfa.profile_heads(model, tokenizer, ["one two three one two three"], progress=False)
        >>> len(profile) == model.config.num_hidden_layers * model.config.num_attention_heads
        True
    """
    for name, value, least in (("batch_size", batch_size, 1), ("max_length", max_length, 1), ("examples", examples, 0)):
        if not isinstance(value, Integral) or value < least:
            raise ValueError(f"`{name}` must be an integer of {least} or more, not {value!r}.")
    if isinstance(dataset, Mapping):
        raise TypeError(f"`dataset` has several parts ({', '.join(map(str, dataset))}). Pass one: dataset['train'].")
    if isinstance(dataset, str) or not (isinstance(dataset, Iterable) or hasattr(dataset, "__getitem__")):
        raise TypeError("`dataset` must hold rows or texts. Pass datasets.load_dataset(name, split=...) or [text].")
    layers, inner = AttentionLayers(model), transformers_model(model)
    layers.running_flash_scores(list(layers.numbered.values()))
    if inner is None or "decoder_input_ids" in inspect.signature(inner.forward).parameters:
        raise ValueError("`model` must read one text at a time. For an encoder-decoder, pass model.get_encoder().")
    limit = min(max_length, getattr(inner.config.get_text_config(), "max_position_embeddings", None) or max_length)
    limit = min(limit, tokenizer.model_max_length)
    rows = tqdm(dataset, total=len(dataset) if isinstance(dataset, Sized) else None, unit="text", disable=not progress)
    totals, best, texts, read = HeadTotals(), BestExamples(examples), _texts(rows, column), 0
    with lock_for(model), torch.no_grad(), evaluating(model):
        while batch := list(itertools.islice(texts, batch_size)):
            sequences, read = [_truncated_tokens(tokenizer, text, limit) for _, text in batch], read + len(batch)
            keep = functools.partial(best.add, Batch(tokenizer, [row for row, _ in batch], sequences))
            ids, real, targets = (
                pad_sequence([torch.as_tensor(each(tokens)) for tokens in sequences], batch_first=True).to(inner.device)
                for each in (list, lambda tokens: [True] * len(tokens), induction_targets)
            )
            measure = functools.partial(_measure, totals, keep if examples else None, real.bool(), targets)
            listeners = {layers.modules[path]: functools.partial(measure, n) for n, path in layers.numbered.items()}
            with listening(listeners):
                inner.base_model(input_ids=ids.long(), attention_mask=real.long(), output_attentions=False)
    figures = totals.figures(layers.head_shards, over_all_processes=False)
    if not figures:
        raise ValueError("`dataset` has no text to read: it is empty, or every text is blank.")
    profile = HeadProfile(
        HeadScores(layer, head, *scores)
        for layer in layers.numbered
        for head, scores in enumerate(zip(*(figures[layer, name].tolist() for name in _SCORES)))
    )
    profile._subtitle = ", ".join(filter(None, [inner.name_or_path, f"{read:,} {'text' if read == 1 else 'texts'}"]))
    kept = best.by_head(layers.head_shards) if examples else {}
    for row in profile if examples else ():
        row.examples = {name: kept[row.layer, row.head][name] for name in _SCORES}
    return profile


def _texts(rows: Iterable[Any], column: str) -> Iterator[tuple[int, str]]:
    for number, row in enumerate(rows):
        if isinstance(row, Mapping) and column not in row:
            raise ValueError(f"`dataset` has no column {column!r}. Set `column` to one of {list(row)}.")
        text = row[column] if isinstance(row, Mapping) else row
        if text is not None and not isinstance(text, str):
            raise TypeError(f"Row {number} of `dataset` holds a {type(text).__name__}, where a text should be.")
        if text and _HALF_A_CHARACTER.search(text):
            raise ValueError(
                f"Row {number} of `dataset` has half of a character, as when an emoji is cut. Mend or drop it."
            )
        if text and not text.isspace():
            yield number, text


def _truncated_tokens(tokenizer: Any, text: str, limit: int) -> list[int]:
    """The tokens that truncation keeps, from as little of a long text as settles them.

    A cut changes the tokens near it, so the piece is doubled until that no longer changes the result.
    """
    length, earlier = _CHARACTERS_PER_TOKEN * limit + _CHARACTERS_PAST_THE_CUT, None
    while True:
        piece = text[-length:] if length < len(text) and tokenizer.truncation_side == "left" else text[:length]
        tokens = tokenizer([piece], truncation=True, max_length=limit)["input_ids"][0]
        if length >= len(text) or (len(tokens) >= limit and tokens == earlier):
            return tokens
        length, earlier = 2 * length, tokens


def _measure(
    totals: HeadTotals,
    keep: Callable[..., None] | None,
    real: Tensor,
    targets: Tensor,
    layer: int,
    attention: AttentionMap,
) -> None:
    real, targets = real.to(attention.device), targets.to(attention.device)
    position = torch.arange(real.shape[1], device=attention.device)
    # Two broadcast vectors on a lazy map, so that the distances are never N x N either.
    weights = in_fp32(attention)
    distance = (weights * position[:, None] - weights * position).abs().sum(-1)
    first, previous = first_tokens(attention, real), position[None] - 1
    scores = row_scores(attention, first_token_mass=first, previous_token=previous, induction=targets)
    counted = {"previous_token": real & (position > 0), "induction": targets > 0}
    scores["mean_distance"] = distance
    for name, values in scores.items():
        totals.add(layer, name, values, counted.get(name, real))
    if keep is not None:
        about, strongest = (
            {"first_token_mass": first, "previous_token": previous, "induction": targets},
            weights.max(-1),
        )
        for name, values in scores.items():
            # The first two tokens have little but the first to look at, so they would lead in every head.
            candidates = values.where((counted.get(name, real) & (position > 1))[:, None], 0)
            looked_at = (about[name][:, None], values) if name in about else (strongest.indices, strongest.values)
            keep(layer, name, candidates, *looked_at)

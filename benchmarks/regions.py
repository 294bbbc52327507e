"""How often `trace` finds the place in a picture that an answer came from, and what that costs."""

import functools
import math
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import hf_attn_scores as hfa
from hf_attn_scores.analysis.tracing import Trace
from hf_attn_scores.analysis.tracing.regions import Grid
from tests.support.memory import in_a_fresh_process, peak

from .drawn_pictures import HELD_BACK, Box, Kind, pictures
from .questions import FASTEST
from .timing import Contestant, table, times_over

NEW_TOKENS, QUESTIONS = 20, 5
RUNS = (("256M", 1024), ("500M", 1024), ("256M", None))  # the processor's longest edge; its default is 2,048


@functools.lru_cache(maxsize=2)
def load(size: str, implementation: str, dtype: torch.dtype) -> Any:
    name = f"HuggingFaceTB/SmolVLM-{size}-Instruct"
    return AutoModelForImageTextToText.from_pretrained(name, attn_implementation=implementation, dtype=dtype)


def processor_for(size: str, edge: int | None) -> Any:
    options = {} if edge is None else {"size": {"longest_edge": edge}}
    return AutoProcessor.from_pretrained(f"HuggingFaceTB/SmolVLM-{size}-Instruct", **options)


def inputs_for(processor: Any, image: Any, question: str) -> Any:
    content = [{"type": "image", "image": image}, {"type": "text", "text": question}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template([{"role": "user", "content": content}], **options)


class Outcome(NamedTuple):
    touches: bool
    area: float  # as a part of the picture
    chance: float
    all_heads: bool


def _touch(one: Box, other: Box) -> bool:
    return all(one[axis] < other[axis + 2] and other[axis] < one[axis + 2] for axis in (0, 1))


def _outcome(result: Trace, truth: Box, size: tuple[int, int], grid: Grid) -> Outcome:
    """No source counts as a miss. Chance puts a region of the same shape anywhere in the picture."""
    heat = torch.stack([head.weights.mean(0) for head in result._evidence.heads]).mean(0)
    by_all_heads = _touch(grid.box_of(grid.regions(heat.numpy(), 1)[0]), truth)
    if not result.sources or (box := result.sources[0].box) is None:
        return Outcome(False, 0, 0, by_all_heads)
    sides = [box[axis + 2] - box[axis] for axis in (0, 1)]
    chance = math.prod(
        (min(truth[axis + 2], size[axis] - side) - max(0, truth[axis] - side)) / (size[axis] - side)
        for axis, side in enumerate(sides)
    )
    return Outcome(_touch(box, truth), math.prod(sides) / math.prod(size), chance, by_all_heads)


def outcomes(size: str, edge: int | None, kinds: tuple[Kind, ...] = HELD_BACK, count: int = 36) -> Iterator[Outcome]:
    """One for each question that the model answers correctly."""
    model, processor = load(size, "flash_scores", FASTEST), processor_for(size, edge)
    for drawn in pictures(kinds, count, QUESTIONS):
        asked = [question.text for question in drawn.questions]
        results = hfa.trace(model, processor, drawn.image, asked, max_new_tokens=NEW_TOKENS, overview=True)
        (found,) = hfa.image_tokens(model, processor, inputs_for(processor, drawn.image, asked[0]), drawn.image)
        for question, result in zip(drawn.questions, results):
            if question.is_answered_by(result.answer):
                yield _outcome(result, question.box, drawn.image.size, Grid(found.boxes.numpy()))


def image_regions() -> None:
    def row(size: str, edge: int | None) -> list[str]:
        touches, areas, chances, all_heads = zip(*outcomes(size, edge))
        shares = (f"{statistics.mean(each):.0%}" for each in (touches, all_heads, chances))
        covered = f"{statistics.mean(filter(None, areas)):.1%}, {max(areas):.1%}"
        return [size, f"{edge:,}" if edge else "2,048, the default", str(len(touches)), *shares, covered]

    header = ("SmolVLM", "longest edge", "correct answers", "`trace`", "all heads", "chance", "area: mean, largest")
    table("image_regions", header, (row(*each) for each in RUNS))


def answering(implementation: str, edge: int | None, questions: int = 1) -> Contestant:
    """Each starts from the picture, and ends with the reply's text."""
    model, processor = load("256M", implementation, torch.float32), processor_for("256M", edge)
    drawn = next(pictures(HELD_BACK, 1, QUESTIONS))
    asked = [question.text for question in drawn.questions[:questions]]
    if implementation != "sdpa":
        return lambda: hfa.trace(model, processor, drawn.image, asked, max_new_tokens=NEW_TOKENS)
    return lambda: processor.decode(
        model.generate(**inputs_for(processor, drawn.image, asked[0]), max_new_tokens=NEW_TOKENS)[0]
    )


def _peak_of_answering(implementation: str, edge: int | None) -> int:
    answering(implementation, edge)()
    return peak()


def image_cost() -> None:
    def row(edge: int | None) -> list[str]:
        ways = {"one": answering("flash_scores", edge), "five": answering("flash_scores", edge, 5)}
        times = times_over("one", {"sdpa": answering("sdpa", edge), **ways}, 0)
        sdpa, ours = (in_a_fresh_process(_peak_of_answering, name, edge) for name in ("sdpa", "flash_scores"))
        figures = f"{1 / times['sdpa']:.2f}", f"{(ours - sdpa) / 2**20:+.0f} MiB", f"{times['five']:.2f}"
        return [f"{edge:,}" if edge else "2,048, the default", *figures]

    header = ("longest edge", "time / SDPA's `generate`", "peak memory - SDPA's", "five questions / one")
    table("image_cost", header, map(row, (1024, None)))

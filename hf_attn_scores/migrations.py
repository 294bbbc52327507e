"""Converts what earlier releases stored, once, as it loads. No other module knows an earlier form.

This module is below all others, since all of them load data, so it finds their classes by name.
"""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

NodeUpgrade = Callable[[str, list[Any], dict[str, Any]], None]  # takes a node's kind, children and fields


def node_upgrade(document: dict[str, Any]) -> NodeUpgrade:
    """A function that changes a saved node's children and fields, so that it gives the values that it once gave.

    Before files had "origins", a cast from half precision did not round. In the second release a comparison did.
    """
    if "origins" in document:
        return lambda kind, children, fields: None
    # The files of the two releases differ only in the order of these fields.
    is_first_release = any(list(node)[:4] == ["kind", "q", "k", "key_count"] for node in document["nodes"])
    return functools.partial(_keep_earlier_rounding, _find("maps.expression.nodes"), not is_first_release)


def _keep_earlier_rounding(nodes: Any, rounds: bool, kind: str, children: list[Any], fields: dict[str, Any]) -> None:
    if kind == "cast":
        fields["keeps_fp32"] = True
    elif kind == "concat":
        dtype = functools.reduce(torch.promote_types, (child.dtype for child in children))
        children[:] = [child if child.dtype == dtype else nodes.Cast([child], dtype, True) for child in children]
    elif rounds and kind == "elementwise" and nodes.ELEMENTWISE[fields["operator"]] in nodes.COMPARISONS:
        for own, other in itertools.permutations((*fields["args"], *fields["kwargs"].values())[:2]):
            if isinstance(own, nodes.Child) and (half := _source_dtype(nodes, node := children[own])) != node.dtype:
                is_child = isinstance(other, nodes.Child)
                number = torch.full((), 0 if is_child else other, dtype=node.dtype, device=node.device)
                threshold = children[other] if is_child else nodes.Constant(number, node.shape)
                children[own] = _as_compared(nodes, node, threshold, half)


def _source_dtype(nodes: Any, node: Any) -> torch.dtype:
    """The half precision from which a node was widened, or else its own dtype."""
    if isinstance(node, nodes.View | nodes.Transposed | nodes.Concat):
        return functools.reduce(torch.promote_types, (_source_dtype(nodes, child) for child in node.children))
    is_widening = isinstance(node, nodes.Cast) and node.dtype in (torch.float32, torch.float64)
    return source if is_widening and nodes.is_half(source := _source_dtype(nodes, node.children[0])) else node.dtype


def _as_compared(nodes: Any, node: Any, threshold: Any, half: torch.dtype) -> Any:
    """Rounds a widened node wherever its `half` precision holds the threshold exactly."""
    rounded, rounded_threshold = (nodes.cast(nodes.cast(each, half), each.dtype) for each in (node, threshold))
    operands = tuple(map(nodes.Child, range(3)))
    fits = nodes.Elementwise([rounded_threshold, threshold], "torch.eq", operands[:2], {}, torch.bool)
    return nodes.Elementwise([fits, rounded, node], "torch.where", operands, {}, node.dtype)


def set_results_state(results: Any, state: dict[str, Any]) -> None:
    """The `__setstate__` of what `record` yields."""
    vars(results).update({"_why_unnumbered": "", **state})


def set_explorer_state(explorer: Any, state: dict[str, Any]) -> None:
    """The `__setstate__` of an `Explorer`, whose items used to find their figures' keys in the text that they show."""

    def converted(old: Any) -> Any:
        text = dict(zip(old.keys.positions.tolist(), old.keys.tokens or ()))
        targets = _find("viewer.items:targets_in")(old.rows.positions, old.keys.positions, text)
        pictures = () if old.picture is None else (_on_its_grid(old.picture, int(old.keys.positions[-1]) + 1),)
        return _find("viewer.items:Item")(*old[:-1], pictures, targets if old.is_one_sequence else {})

    vars(explorer).update(state, _items=[converted(x) if isinstance(x, _Item) else x for x in state["_items"]])


def _on_its_grid(old: Any, keys: int) -> Any:
    """A picture used to be stretched over rows and columns of patches, which were the last keys."""
    return _find("viewer.pictures:grid_of")(old.url, (old.columns, old.rows), old.rows, old.columns, 1, keys)


def set_trace_state(trace: Any, state: dict[str, Any]) -> None:
    """The `__setstate__` of a `Trace`, which used to hold a `Page` with the data of the page's script."""
    if page := state.pop("_page", None):
        if not hasattr(page, "statements"):  # the first release ranked an answer as a whole
            _add_one_statement(page)
            whole = _find("analysis.tracing:Statement")(state["answer"], 0, len(state["answer"]), state["sources"])
            state.setdefault("statements", [whole])
        state["_evidence"] = _evidence_in(page)
    vars(trace).update(state)


def _add_one_statement(page: Any) -> None:
    """Gives a page of the first release the fields of the second's."""
    sources, starts = page.sources, [0, *itertools.accumulate(map(len, page.context))]
    page.passages = [(bisect.bisect(starts, x.start) - 1, bisect.bisect_left(starts, x.end), "") for x in sources]
    page.statements = [{"first": 0, "last": len(page.answer), "sources": [{"passage": n} for n in range(len(sources))]}]
    page.documents, page.sheets, page.leading = [], [], 0


def _evidence_in(page: Any) -> Any:
    axis, head_of = _find("viewer.tokens:Axis"), _find("viewer.heads:HeadData")
    summary_of, evidence_of = _find("viewer.summaries:HeadSummary"), _find("analysis.tracing.results:Evidence")
    rows = axis(np.arange(len(page.answer)), page.answer)
    keys = axis(np.arange(len(page.context)), page.context)

    def head(layer: int | None, number: int | None, summary: Any, weights: Any) -> Any:
        values, places = (weights, None) if isinstance(weights, Tensor) else weights
        return head_of(layer, number, rows, keys, values, summary, places)

    heads = [
        head(x["layer"], x["head"], summary_of(x["figures"], x["pooled"]["values"], x["pooled"]["steps"]), weights)
        for x, weights in page.sheets
    ]
    # The first release kept only a picture of each head's whole square. Its bins overlapped, so it is approximate.
    for layer, (entropy, sink_mass, pictures, *lengths) in page.summaries.items():
        axes, steps = [axis(np.arange(n), None) for n in lengths], np.divide(lengths, pictures.shape[1:]).tolist()
        for number, picture in enumerate(pictures):
            summary = summary_of({"entropy": entropy[number], "sink": sink_mass[number]}, picture, steps, True)
            heads.append(head_of(layer, number, *axes, picture[:0], summary))
    mean, passages = head(None, None, None, page.weights), list(map(tuple, page.passages))
    spans = [range(statement["first"], statement["last"]) for statement in page.statements]
    cited = [[source["passage"] for source in statement["sources"]] for statement in page.statements]
    of_the_text = page.documents, passages, spans, cited, page.leading
    return evidence_of(page.subtitle, mean, heads, page.heads, *of_the_text, [], {})


def _find(name: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{name}")


class _Page:
    """Takes the fields of a pickled `Page`, until its trace has converted them."""


_Item = collections.namedtuple("_Item", "layers rows keys is_one_sequence has_every_key padding picture")
_Picture = collections.namedtuple("_Picture", "url rows columns")
_LayerSummary = collections.namedtuple("_LayerSummary", "entropy sink_mass shares queries keys")


class _RemovedModule(ModuleType):
    """Stands in for a module that old pickles name. `classes` gives the present name of each class that it had."""

    def __init__(self, name: str, **classes: str) -> None:
        super().__init__(f"{__package__}.{name}")
        self._classes, sys.modules[self.__name__] = classes, self

    def __getattr__(self, name: str) -> Any:
        return _find(self._classes[name]) if name in self._classes else super().__getattribute__(name)


_RemovedModule("analysis.overview", LayerSummary="migrations:_LayerSummary")
_RemovedModule("llama_cpp.capturing", Attentions="llama_cpp.attentions:Attentions")
_RemovedModule("viewer.images", Picture="migrations:_Picture")
_RemovedModule("viewer.scene", Item="migrations:_Item")
_RemovedModule("viewer.page", Page="migrations:_Page")

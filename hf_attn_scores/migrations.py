"""Converts what earlier releases stored, once, as it loads. No other module knows an earlier form.

This module is below all others, so it works on plain data and names classes by string.
"""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
import json
import pkgutil
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

_COMPARISONS = "eq ne lt le gt ge not_equal less less_equal greater greater_equal isclose"


def current_document(document: dict[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """A saved file's description, with nodes that give the values that they gave when it was written.

    Before files had "origins", a cast from half precision did not round. In the second release a comparison did.
    """
    if "origins" in document:
        return document
    # The files of the two releases differ only in the order of these fields.
    is_first_release = any(list(node)[:4] == ["kind", "q", "k", "key_count"] for node in document["nodes"])
    graph, numbers = _Graph(tensors), list[int]()
    for node in document["nodes"]:
        children = [numbers[child] for child in node.pop("children", {"list": []})["list"]]
        if node["kind"] == "cast":
            node["keeps_fp32"] = True
        elif node["kind"] == "concat":
            dtype = functools.reduce(torch.promote_types, (graph.dtypes[child] for child in children))
            children = [graph.cast(child, dtype, keeps_fp32=True) for child in children]
        elif node.get("operator", "").rpartition(".")[2].strip("_") in _COMPARISONS.split() and not is_first_release:
            operands = [*node["args"]["tuple"], *(value for _, value in node["kwargs"]["dict"])][:2]
            for own, other in itertools.permutations(operands):
                if isinstance(own, dict):
                    threshold = children[other["child"]] if isinstance(other, dict) else float(other)
                    children[own["child"]] = graph.as_compared(children[own["child"]], threshold)
        numbers.append(graph.add(children=children, **node))

    def renumbered(value: dict[str, Any]) -> dict[str, Any]:
        return {"map": [numbers[value["map"][0]], *value["map"][1:]]} if "map" in value else value

    return {"nodes": graph.nodes, "root": json.loads(json.dumps(document["root"]), object_hook=renumbered)}


class _Graph:
    """Lists nodes in their saved form, with each node's dtype and the half precision that it was widened from."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.nodes: list[dict[str, Any]] = []
        self.dtypes: list[torch.dtype] = []
        self._source_dtypes: list[torch.dtype] = []

    def add(self, kind: str, children: list[int], **fields: Any) -> int:
        if "dtype" in fields:
            dtype = vars(torch)[fields["dtype"]["dtype"]]
        else:
            dtype = self.dtypes[children[0]] if children else self._tensors[fields["values"]["tensor"]].dtype
        source_dtype, sources = dtype, [self._source_dtypes[child] for child in children]
        if kind in ("view", "transposed", "concat"):
            source_dtype = functools.reduce(torch.promote_types, sources)
        elif kind == "cast" and dtype in (torch.float32, torch.float64) and sources[0] in (torch.half, torch.bfloat16):
            source_dtype = sources[0]
        self.nodes.append({"kind": kind, "children": {"list": children}, **fields})
        self.dtypes.append(dtype)
        self._source_dtypes.append(source_dtype)
        return len(self.nodes) - 1

    def cast(self, node: int, dtype: torch.dtype, **fields: Any) -> int:
        return node if self.dtypes[node] == dtype else self.add("cast", [node], dtype=_saved(dtype), **fields)

    def as_compared(self, node: int, threshold: int | float) -> int:
        """Rounds a widened node wherever its half precision holds `threshold`, which is a float or a node's number."""
        dtype, half = self.dtypes[node], self._source_dtypes[node]
        if half == dtype:
            return node
        rounded = self.cast(self.cast(node, half), dtype)
        if isinstance(threshold, float):
            number = torch.tensor(threshold, dtype=dtype, device="cpu")
            return rounded if number.to(half) == number else node
        rounded_threshold = self.cast(self.cast(threshold, half), self.dtypes[threshold])
        fits = self._elementwise("torch.eq", [rounded_threshold, threshold], torch.bool)
        return self._elementwise("torch.where", [fits, rounded, node], dtype)

    def _elementwise(self, operator: str, children: list[int], dtype: torch.dtype) -> int:
        args = {"tuple": [{"child": place} for place in range(len(children))]}
        return self.add("elementwise", children, operator=operator, args=args, kwargs={"dict": []}, dtype=_saved(dtype))


def _saved(dtype: torch.dtype) -> dict[str, str]:
    return {"dtype": str(dtype).removeprefix("torch.")}


def set_results_state(results: Any, state: dict[str, Any]) -> None:
    """The `__setstate__` of what `record` yields."""
    vars(results).update({"_why_unnumbered": "", **state})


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
    keys = axis(np.arange(len(page.context)), page.context, page.documents)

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
    return evidence_of(page.subtitle, mean, heads, page.heads, passages, spans, cited, page.leading)


def _find(name: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{name}")


class _Page:
    """Takes the fields of a pickled `Page`, until its trace has converted them."""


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
_RemovedModule("viewer.page", Page="migrations:_Page")

"""Maps as a JSON description of typed nodes, plus named tensors. docs/saving.md describes the format."""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...migrations import NodeUpgrade, node_upgrade
from ...spec import Edits, Logits, Mask, Normalizer, check_broadcasts, check_factors
from ..expression import nodes, patches, row_nodes, trees
from ..expression.cells import Cells, simplify
from ..expression.describing import origin_of
from ..expression.factors import Factors, KeyBuffer
from ..expression.nodes import Child, Node
from ..expression.origins import LateOrigin, LayerName, Origin
from ..reading.lazy import Lazy
from ..reading.products import Product
from .compacting import compacted
from .duplicates import alone_in_storage

VERSION = 1
_NUMBERS = ("items", "heads", "rows", "columns")  # the lists in a map's record

_BRANCHES: dict[str, type[nodes.Branch]] = {
    "view": nodes.View,
    "transposed": nodes.Transposed,
    "cast": nodes.Cast,
    "concat": nodes.Concat,
    "elementwise": nodes.Elementwise,
    "reduced": nodes.Reduced,
    "rowwise": row_nodes.Rowwise,
    "tiles": row_nodes.Tiles,
    "product": Product,
    "patched": patches.Patched,
    "scattered": patches.Scattered,
}
_KINDS = {kind: name for name, kind in _BRANCHES.items()}


class NewerFormatError(ValueError):
    pass


def encode(value: Any) -> tuple[str, dict[str, Tensor]]:
    """The description and tensors of a Lazy, a tensor, None, or lists, tuples and dicts of them."""
    encoder = _Encoder(compacted([each.node for each in _maps_in(value)]))
    root = encoder.value(value)
    document = {"version": VERSION, "nodes": encoder.nodes, "root": root, "origins": encoder.origins}
    return json.dumps(document), encoder.tensors


def decode(description: str, tensors: Mapping[str, Tensor]) -> Any:
    document = json.loads(description)
    if document["version"] > VERSION:
        raise NewerFormatError(f"it is in format version {document['version']}, and this release reads up to {VERSION}")
    decoder = _Decoder(tensors, node_upgrade(document))
    for fields in document["nodes"]:
        decoder.nodes.append(decoder.node(fields))
    if "origins" in document:  # without them nothing was trimmed, so the nodes tell what they can
        for number, node in enumerate(decoder.nodes):
            fields = document["origins"].get(str(number))
            node.origin = fields and _origin_from_json(fields, node.shape)
    return decoder.value(document["root"])


def _maps_in(value: Any) -> Iterator[Lazy]:
    if isinstance(value, Lazy):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _maps_in(item)


class _Encoder:
    def __init__(self, stand_ins: Mapping[Node, Node]) -> None:
        self._stand_ins = stand_ins  # what is saved for each map's node
        self.nodes: list[dict[str, Any]] = []
        self.origins: dict[int, dict[str, Any]] = {}  # of each map's node, by its number
        self.tensors: dict[str, Tensor] = {}
        self._numbers: dict[int, int] = {}
        self._alive: list[Any] = []  # so that no id is used twice

    def value(self, value: Any) -> Any:
        if isinstance(value, Child):
            return {"child": int(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Lazy) and value.merged is not None:
            return {"merged": [self.value(value.unmerged()), list(map(int, value.merged))]}
        if isinstance(value, np.ndarray):
            return {"array": self._tensor(torch.from_numpy(value.copy()))}
        if isinstance(value, Lazy):
            number = self._node(self._stand_ins[value.node])
            if (origin := origin_of(value.node, with_padding=True)) is not None:
                self.origins[number] = _origin_as_json(origin)
            return {"map": [number, list(map(int, value.shape)), list(map(int, value.axes))]}
        if isinstance(value, Tensor):
            return {"tensor": self._tensor(value)}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        if isinstance(value, range):
            return {"range": [value.start, value.stop]}
        if isinstance(value, Cells):
            return {"cells": [self.value(i if isinstance(i, range) else torch.from_numpy(i.copy())) for i in value]}
        if isinstance(value, Mapping):
            return {"dict": [[self.value(key), self.value(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": [self.value(item) for item in value]}
        raise TypeError(f"Cannot save a {type(value).__name__}. Pass maps or tensors, in any lists, tuples and dicts.")

    def _tensor(self, tensor: Tensor) -> str:
        if id(tensor) not in self._numbers:
            self._alive.append(tensor)
            self._numbers[id(tensor)] = len(self.tensors)
            self.tensors[str(len(self.tensors))] = alone_in_storage(tensor.detach() if tensor.requires_grad else tensor)
        return str(self._numbers[id(tensor)])

    def _node(self, root: Node) -> int:
        for node in trees.walk(root):
            if id(node) not in self._numbers:
                self._alive.append(node)
                self._numbers[id(node)] = len(self.nodes)
                kind, fields = self._fields(node)
                self.nodes.append({"kind": kind, **{name: self.value(field) for name, field in fields.items()}})
        return self._numbers[id(root)]

    def _fields(self, node: Node) -> tuple[str, dict[str, Any]]:
        if isinstance(node, nodes.Branch):
            return _KINDS[type(node)], {"children": [self._numbers[id(c)] for c in node.children], **node.options}
        if isinstance(node, nodes.Dense):
            kind = "constant" if isinstance(node, nodes.Constant) else "dense"
            return kind, {"values": node.values, "shape": tuple(map(int, node.shape))}
        assert isinstance(node, Factors)
        logits, keys = node.held()
        tensors, k = logits.without_rule().tensors(), keys.tensor
        if logits.edits is None:
            del tensors["edit_rows"], tensors["edit_bias"]
        # A kind of its own, so that a release that knows no edits refuses the file, and does not leave them out.
        return "factors" if logits.edits is None else "edited_factors", {
            **tensors,
            **{"k": k, "key_count": logits.k.shape[2], "scale": logits.scale, "softcap": logits.softcap},
            **{**node.normalizer._asdict(), "dtype": node.dtype, "backend": node.backend},
        }


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def _checked_edits(edits: Edits, logits: Logits) -> Edits:
    batch, heads, queries, keys = logits.shape
    check_broadcasts("edit_rows", edits.rows, (batch, heads, queries, edits.number), logits.q.device)
    check_broadcasts("edit_bias", edits.bias, (batch, 1, edits.number, keys), logits.q.device)
    _require(edits.bias.shape[2] == edits.number, "a map's edits do not each have a bias")
    return edits


class _Decoder:
    def __init__(self, tensors: Mapping[str, Tensor], upgrade: NodeUpgrade) -> None:
        self.nodes: list[Node] = []
        self._tensors, self._upgrade = tensors, upgrade

    def value(self, encoded: Any) -> Any:
        if not isinstance(encoded, dict):
            return encoded
        ((tag, content),) = encoded.items()
        match tag:
            case "child":
                return Child(content)
            case "map":
                lazy = Lazy(self.nodes[content[0]], tuple(content[1]), (content[2][0], content[2][1]))
                stated = (math.prod(lazy.leading), *(lazy.shape[axis] for axis in lazy.axes))
                _require(stated == lazy.node.shape, "a map's shape is not that of its node")
                return lazy
            case "merged":
                lazy = self.value(content[0])
                _require(math.prod(content[1]) == math.prod(lazy.shape), "a map's shape is not that of its node")
                return dataclasses.replace(lazy, merged=tuple(content[1]))
            case "array":
                return self._tensors[content].long().numpy(force=True)
            case "tensor":
                return self._tensors[content]
            case "dtype":
                _require(isinstance(vars(torch).get(content), torch.dtype), f"{content!r} is not a dtype")
                return getattr(torch, content)
            case "range":
                return range(*content[:2])
            case "cells":
                indices = map(self.value, content)
                return Cells._make(i if isinstance(i, range) else simplify(i.long().numpy(force=True)) for i in indices)
            case "dict":
                return {self.value(key): self.value(item) for key, item in content}
            case "list" | "tuple":
                return (list if tag == "list" else tuple)(map(self.value, content))
        raise NewerFormatError(f"it holds a value of a kind that this release does not know, {tag!r}")

    def node(self, encoded: dict[str, Any]) -> Node:
        fields = {name: self.value(field) for name, field in encoded.items()}
        kind = fields.pop("kind")
        if kind in ("factors", "edited_factors"):
            return self._factors(fields, kind == "edited_factors")
        if kind in ("dense", "constant"):
            check_broadcasts("values", fields["values"], fields["shape"], fields["values"].device)
            return (nodes.Dense if kind == "dense" else nodes.Constant)(fields["values"], fields["shape"])
        if kind not in _BRANCHES:
            raise NewerFormatError(f"it holds a node of a kind that this release does not know, {kind!r}")
        children = [self.nodes[number] for number in fields.pop("children")]
        self._upgrade(kind, children, fields)
        node = _BRANCHES[kind](children, **fields)
        if isinstance(node, nodes.View | patches.Patched):
            for index, size in zip(node.cells, node.children[0].shape):
                ends = (index.start, index.stop - 1) if isinstance(index, range) else (np.min(index), np.max(index))
                _require(len(index) == 0 or 0 <= ends[0] <= ends[1] < size, "a view reaches outside its map")
        return node

    def _factors(self, fields: dict[str, Any], is_edited: bool) -> Factors:
        q, buffer = fields["q"], fields["k"]
        _require(0 <= fields["key_count"] <= buffer.shape[2], "a map has fewer keys than it states")
        k = buffer[:, :, : fields["key_count"]]
        check_factors(q, k, k)
        mask = Mask(**{name: fields[name] for name in Mask().tensors()})
        logits = Logits(q, k, fields["scale"], fields["softcap"], mask, fields["bias"])
        for name in (*mask.tensors(), "bias", *Normalizer._fields):
            if fields[name] is not None:
                check_broadcasts(name, fields[name], (*q.shape[:3], max(k.shape[2], 1)), q.device)
        if is_edited:
            logits = logits._replace(edits=_checked_edits(Edits(fields["edit_rows"], fields["edit_bias"]), logits))
        normalizer = Normalizer(fields["lse"], fields["residual"])
        factors = Factors(logits, normalizer, fields["dtype"], fields["backend"], keys=KeyBuffer(buffer))
        factors.reader = None
        return factors


def _origin_as_json(origin: Origin) -> dict[str, Any]:
    """Positions mostly count up by one, so each list of a record is stored as runs of equal differences."""
    shown = frozenset(np.union1d(origin.rows, origin.columns).tolist()) if any(origin.padding or ()) else frozenset()
    padding = [
        [None if own is None else _runs_of(np.array(sorted(own & shown), dtype=np.int64)), len(list(run))]
        for own, run in itertools.groupby(origin.padding or [None] * len(origin.items))
    ]
    return {
        "layers": [[layer, len(list(run))] for layer, run in itertools.groupby(origin.layers)],
        **{name: _runs_of(getattr(origin, name)) for name in _NUMBERS},
        "is_shares": origin.is_shares,
        "uncut": origin.uncut and [[each.start, each.stop] for each in origin.uncut],
        "is_cross": origin.is_cross,
        "padding": padding,
        "is_transposed": origin.is_transposed,
        "batch": origin.batch,
    }


def _runs_of(numbers: np.ndarray) -> list[list[int]]:
    steps = np.diff(numbers, prepend=0)
    starts = np.flatnonzero(np.diff(steps, prepend=steps[:1] - 1))
    return np.stack([steps[starts], np.diff(starts, append=len(steps))], 1).tolist()


def _origin_from_json(fields: dict[str, Any], shape: nodes.Shape) -> LateOrigin:
    """Raises unless the record fits a node of this shape."""
    names = [(name and LayerName(*name), int(count)) for name, count in fields["layers"]]
    runs = [np.array(fields[name], dtype=np.int64).reshape(-1, 2) for name in _NUMBERS]
    padded = [
        (None if own is None else np.array(own, dtype=np.int64).reshape(-1, 2), int(count))
        for own, count in fields["padding"]
    ]
    counts = [*([count for _, count in each] for each in (padded, names)), *(each[:, 1].tolist() for each in runs)]
    lengths = [own[:, 1].tolist() for own, _ in padded if own is not None]
    fits = tuple(map(sum, counts)) == (*[shape[0]] * 3, *shape) and all(sum(each) <= sum(shape) for each in lengths)
    if not fits or any(min(each, default=0) < 0 for each in (*counts, *lengths)):
        raise ValueError("a map's record does not fit its shape")
    uncut = fields["uncut"] and (range(*fields["uncut"][0]), range(*fields["uncut"][1]))
    is_shares, is_cross, is_transposed = bool(fields["is_shares"]), fields["is_cross"], bool(fields["is_transposed"])
    batch = fields.get("batch") and int(fields["batch"])

    def origin() -> Origin:
        items, heads, rows, columns = (np.repeat(*each.T).cumsum() for each in runs)
        layers = tuple(name for name, count in names for _ in range(count))
        tokens = [None if own is None else frozenset(np.repeat(*own.T).cumsum().tolist()) for own, _ in padded]
        padding = tuple(own for own, (_, count) in zip(tokens, padded) for _ in range(count))
        return Origin(layers, items, heads, rows, columns, is_shares, uncut, is_cross, padding, is_transposed, batch)

    return origin

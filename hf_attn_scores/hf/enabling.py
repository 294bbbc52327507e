"""hf_attn_scores.enable, and the enabling of a model for the length of a `record`, `edit` or `patch` block."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from ..errors import warn_once
from ..modules import entries
from ..modules.hosts import Outcome
from ..modules.unbuilt import build_those_kept_by
from ..torch_compat import submodule_at
from .layer_state import attached
from .layers import AttentionLayers, check_is_model, runs_our_function
from .watched import WAYS_OUT, Watching, why_unseen


class Handle:
    """Undoes `enable`, by `remove()` or at the end of a ``with`` block."""

    def __init__(self, model: nn.Module, parts: Sequence[nn.Module]) -> None:
        self._host = Watching(weakref.ref(model))
        self._modules = weakref.WeakSet(entries.watch(parts, self._host))

    def remove(self) -> None:
        entries.unwatch(modules := list(self._modules), self._host)
        for module in itertools.filterfalse(entries.is_watched, modules):
            build_those_kept_by(module)
        self._modules.clear()

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.remove()


def enable(model: nn.Module) -> Handle:
    """Run any module's attention in linear memory, however it is written, and make its weights lazy maps.

    This covers ``F.scaled_dot_product_attention``, ``nn.MultiheadAttention``, and a softmax of a product that is
    written with ``@``, ``bmm``, ``baddbmm`` or ``einsum``. The usual spellings run in the fused kernels, and others
    are streamed. Weights that the model returns, stores or passes to a hook are AttentionMaps. Other products are left
    as they were. A call in which no attention is seen gives a warning.

    Args:
        model: Any ``nn.Module``. Its copies and pickles are not enabled.

    Returns:
        A handle, whose ``remove()`` leaves the model as it was. It is a context manager too.

    Raises:
        TypeError: `model` is not a module.

    Example:
        >>> layer, x = torch.nn.MultiheadAttention(64, 4, batch_first=True), torch.randn(1, 5000, 64)
        >>> with hfa.enable(layer):
        ...     output, weights = layer(x, x, x, average_attn_weights=False)
        >>> weights
        AttentionMap(shape=[1, 4, 5000, 5000], dtype=torch.float32, device='cpu')
    """
    check_is_model(model)
    return Handle(model, [model])


@contextlib.contextmanager
def enabled_for(layers: AttentionLayers, paths: Sequence[str], named: Sequence[str], verb: str) -> Iterator[None]:
    """Enables what it takes to see the modules at `paths`, and raises if their attention goes unseen.

    Those that the user has `named` must each attend. Of the others, one must.
    """
    watched = [path for path in paths if not runs_our_function(layers.module_at(path))]
    if not watched:
        yield
        return
    seen: set[str] = set()

    def witness(path: str, outcome: Outcome) -> None:
        module, is_expected = layers.module_at(path), path in named or path in layers.modules
        has_positions = verb == "edit" and layers.roles.get(path, "other") != "other"
        if outcome == "attended":
            seen.add(path)
        elif outcome == "attended within" and (path in named or has_positions):
            inner = [each for each in layers.modules if each.startswith(f"{path}.") or not path]
            example = f", such as {inner[0]!r}" if inner else ""
            raise ValueError(f"{path!r} does not attend itself. Name the innermost module that does{example}.")
        elif outcome == "met no values" and verb != "record" and not is_expected:
            raise ValueError(
                f"`{verb}` has changed a softmax in {path or 'this model'!r} that met no values, so it may be no "
                "attention. Name the `layers` to change."
            )
        elif outcome == "nothing" and is_expected:
            problem = f"`{verb}` cannot reach {path or 'this model'!r}. {why_unseen(module)} {WAYS_OUT}"
            if verb != "record" or path in named:
                raise ValueError(f"{problem} To leave a module out, name the `layers`.")
            warn_once(problem, UserWarning)

    parts = [layers.module_at(path) for path in watched] if layers.has_our_function else [layers.model]
    witnesses = {layers.module_at(path): functools.partial(witness, path) for path in watched}
    with Handle(layers.model, parts), attached("witnesses", witnesses):
        yield
    for path in (path for path in watched if path in layers.modules and path not in seen):
        if submodule_at(layers.model, path.split(".") if path else ()) is not layers.modules[path]:
            raise ValueError(f"The model replaced {path!r} as it ran, so `{verb}` missed it. Run it once beforehand.")
    if missing := [path for path in watched if path in named and path not in seen]:
        raise ValueError(f"The layer {missing[0]!r} matched nothing: it was not called within the `{verb}` block.")
    if not seen and len(watched) == len(paths):
        raise ValueError(
            f"No attention was seen in {type(layers.model).__name__} within the `{verb}` block. Call the model there, "
            f"as model(...) and outside torch.func and export. {WAYS_OUT}"
        )

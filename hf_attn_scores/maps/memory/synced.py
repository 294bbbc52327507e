"""Plain views of one map that have cells in common but cannot share memory, such as a row and a column."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ...torch_compat import DisableTorchFunctionSubclass, base_of, share_memory, tree_leaves, tree_map_only, version_of

EXPORTS = frozenset(("numpy", "__array__", "__dlpack__"))  # their results share memory, and report no write
_WITHOUT_VALUES = frozenset(
    (
        *(getattr(Tensor, name) for name in ("size", "dim", "numel", "stride", "is_contiguous", "__len__")),
        *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
    )
)


class Link(Protocol):
    """Ties a view to the others."""

    def catch_up(self) -> None:
        """Exchanges writes with the views that overlap this one."""

    def for_export(self, view: Tensor) -> Tensor:
        """The tensor whose memory an array made from `view` should share."""

    def finished(self, array: np.ndarray) -> np.ndarray:
        """The array for the user: a `SyncedArray` if it overlaps views that cannot sync themselves."""


class SyncedTensor(Tensor):
    """A plain tensor that takes in other views' writes before each call, and passes on its own afterwards.

    Only its views are of this class too. Whatever is computed from it, copied or saved is an ordinary tensor.
    """

    _link: Link

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _WITHOUT_VALUES:
            with DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        views = [each for each in tree_leaves((args, kwargs)) if isinstance(each, cls)]
        for view in views:
            view._link.catch_up()
        versions = _versions(views)
        if all(each in (cls, Tensor) for each in types):
            with DisableTorchFunctionSubclass():
                if getattr(function, "__name__", "") in EXPORTS:
                    link = args[0]._link
                    result = function(link.for_export(args[0]), *args[1:], **kwargs)
                    return link.finished(result) if args[0].is_cpu and shares_memory_with_a_tensor(result) else result
                result = function(*args, **kwargs)
        elif not views:  # they are in a container that we cannot open
            return NotImplemented
        else:  # another subclass must get its turn
            args, kwargs = tree_map_only(cls, _ordinary, (args, kwargs))
            result = function(*args, **kwargs)
        for view, before, after in zip(views, versions, _versions(views)):
            if before is None or before != after:
                view._link.catch_up()
        with DisableTorchFunctionSubclass():
            for each in result if isinstance(result, tuple | list) else (result,):
                for view in views if type(each) is Tensor else ():
                    if share_memory(each, view) and each is not base_of(view):
                        synced(each, view._link)
        return result

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._current())

    def __format__(self, spec: str) -> str:
        return format(self._current(), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._current().__reduce_ex__(protocol)

    def __copy__(self) -> Tensor:
        return self.detach().requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def _current(self) -> Tensor:
        self._link.catch_up()
        return _ordinary(self)


def _ordinary(view: Tensor) -> Tensor:
    with DisableTorchFunctionSubclass():
        return view.as_subclass(Tensor)


def _versions(views: list[SyncedTensor]) -> list[int | None]:
    with DisableTorchFunctionSubclass():
        return [None if view.is_inference() else version_of(view) for view in views]


def synced(view: Any, link: Link) -> Tensor:
    """Makes `view` itself a `SyncedTensor`, so that it works for whoever holds it already."""
    if type(view) is Tensor:
        view.__class__ = SyncedTensor
        vars(view)["_link"] = link
    return view


def shares_memory_with_a_tensor(result: Any) -> bool:
    return isinstance(result, np.ndarray) and isinstance(result.base, Tensor)


class SyncedArray(np.ndarray):
    """What `SyncedTensor` is to a tensor, for an array that overlaps an earlier array."""

    _link: Link | None

    def __array_finalize__(self, source: Any) -> None:
        is_view = isinstance(source, SyncedArray) and np.may_share_memory(_bare(self), _bare(source))
        self._link = source._link if is_view else None

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return _call_on_arrays(getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _call_on_arrays(_bare(self).__array_function__, function, (np.ndarray,), args, kwargs)


def _bare(array: np.ndarray) -> np.ndarray:
    return np.ndarray.view(array, np.ndarray)


def _call_on_arrays(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, SyncedArray)]
    linked = [(_bare(each), each._link) for each in given if each._link is not None]
    for _, link in linked:
        link.catch_up()
    args, kwargs = tree_map_only(SyncedArray, _bare, (args, kwargs))
    result = function(*args, **kwargs)
    for array, link in linked:
        link.catch_up()
        if type(result) is np.ndarray and np.may_share_memory(result, array):
            result = synced_array(result, link)
    return result


def _method(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: _call_on_arrays(getattr(np.ndarray, name), *args, **kwargs)


# These read or write values without going through a ufunc.
for _name in """
    __bool__ __contains__ __copy__ __deepcopy__ __float__ __format__ __getitem__ __int__ __reduce_ex__ __repr__
    __setitem__ __str__ argmax argmin argpartition argsort astype choose compress copy dot fill flatten item nonzero
    partition put ravel repeat reshape searchsorted sort take tobytes tofile tolist
""".split():  # noqa: SIM905
    setattr(SyncedArray, _name, _method(_name))


def synced_array(array: np.ndarray, link: Link) -> np.ndarray:
    result = array.view(SyncedArray)
    result._link = link
    return result

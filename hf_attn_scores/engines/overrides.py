"""Puts a wrapper in the place of a function of an object, a class or a module: for good, or for a block."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any


def intercept(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Sends calls of `owner.name` to ``wrapper(original, ...)``. For a class's method, the instance comes next."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


@contextlib.contextmanager
def replaced(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Does as `intercept`, until the block ends."""
    own = vars(owner).get(name)
    intercept(owner, name, wrapper)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


def replaced_in_this_thread(
    owner: Any, name: str, wrapper: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Does as `replaced`, but other threads go on calling the original."""
    thread = threading.get_ident()

    def chosen(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if threading.get_ident() == thread else original(*args, **kwargs)

    return replaced(owner, name, chosen)

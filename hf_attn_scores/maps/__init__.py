"""AttentionMap: the lazy tensor, its operations, its readouts and its file format. docs/maps.md is the guide."""

from .operations import dispatch
from .picture import picture_of
from .tensor import AttentionMap

# These build on the class, so they are attached here, and `tensor` imports nothing that imports it.
AttentionMap.__torch_function__ = classmethod(dispatch.torch_function)  # type: ignore[assignment]
AttentionMap.__torch_dispatch__ = classmethod(dispatch.torch_dispatch)  # type: ignore[assignment]
AttentionMap._repr_html_ = lambda self: picture_of(self)  # type: ignore[attr-defined]

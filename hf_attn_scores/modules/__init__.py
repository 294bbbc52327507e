"""Sees the attention in any nn.Module, however it is written, and runs it in the kernels. See docs/any-model.md."""

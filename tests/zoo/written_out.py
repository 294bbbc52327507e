"""Finds the attention that a layer writes out itself, under eager. Nothing here comes from hf_attn_scores."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode


def _calling_module():
    """The innermost running module that has parameters."""
    frame = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "_call_impl" and list((module := frame.f_locals["self"]).parameters()):
            return module
        frame = frame.f_back


def _keys_of(name, args, kwargs):
    """The right factor of a product, with its columns first."""
    if name != "einsum":
        return kwargs.get("batch2", args[-1]).movedim(-1, 0)
    terms, output = args[0].replace(" ", "").replace("...", "").split("->")
    second = args[-1][-1] if isinstance(args[-1], tuple | list) else args[-1]
    return second.movedim((letters := terms.split(",")[-1]).find(output[-1]) % len(letters) - len(letters), 0)


class WrittenOut(TorchFunctionMode):
    """Calls ``attend(module, keys, logits, softmax)`` in place of each softmax of a module's own product."""

    def __init__(self, attend):
        super().__init__()
        self.attend, self.products, self.is_paused = attend, [], False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if self.is_paused or not torch._C._is_fwd_grad_enabled():  # as within a custom function
            return function(*args, **kwargs)
        if function is F.multi_head_attention_forward:
            asked = kwargs | {"need_weights": True, "average_attn_weights": False}
            weights = function(*args, **asked)[1]
            self.attend(_calling_module(), args[1], weights, lambda same: same)
        if function is F.scaled_dot_product_attention:
            identity = torch.eye(args[1].shape[-2]).expand(*args[1].shape[:-1], -1)
            weights = function(*args[:2], identity, *args[3:], **kwargs)
            self.attend(_calling_module(), args[1].movedim(-2, 0), weights, lambda same: same)
        result = function(*args, **kwargs)
        if name in ("matmul", "bmm", "baddbmm", "einsum") and result.dim() > 2:
            self.products.append((_calling_module(), set(result.shape[-2:]), _keys_of(name, args, kwargs)))
        if name == "cat" and self.products and set(args[0][-1].shape[-2:]) == self.products[-1][1]:  # of products
            self.products.append((_calling_module(), set(result.shape[-2:]), result.movedim(-1, 0)))
        if name == "softmax" and kwargs.get("dim", args[-1]) in (-1, result.dim() - 1):
            module = _calling_module()
            own = [keys for owner, shape, keys in self.products if owner is module and shape == set(result.shape[-2:])]
            if own and not isinstance(own[-1]._base, nn.Parameter):
                return self.attend(module, own[-1], args[0], lambda logits: function(logits, *args[1:], **kwargs))
        return result

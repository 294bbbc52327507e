"""A map too large to make dense, and a watch on the largest tensor that a block of code makes."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hf_attn_scores as hfa


def huge(tokens):
    q = torch.randn(1, 9, tokens, 4)
    return hfa.attention(q, q, q, causal=True, window=4)[1]


class LargestTensor(TorchDispatchMode):
    cells = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not result.is_meta:
            self.cells = max(self.cells, result.untyped_storage().nbytes() // result.itemsize)
        return result

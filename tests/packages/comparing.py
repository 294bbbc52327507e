"""Compares a model that is enabled with the same model as it was."""

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import hf_attn_scores as hfa

from ..support.oracle import assert_close


class WrittenOutForComparison(TorchFunctionMode):
    """Collects the weights of each softmax of scores, and writes out each call of SDPA to collect its weights too."""

    def __init__(self):
        super().__init__()
        self.weights = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            q, k, v = (*args, *(kwargs.pop(name) for name in ("query", "key", "value") if name in kwargs))[:3]
            self.weights.append(function(q, k, torch.eye(k.shape[-2]).expand(*k.shape[:-1], -1), *args[3:], **kwargs))
            return self.weights[-1] @ v
        result = function(*args, **kwargs)
        if getattr(function, "__name__", "") == "softmax" and result.dim() > 2:
            self.weights.append(result)
        return result


def assert_as_it_was(model, run):
    """Checks the output of `run()`, each map, and the gradients of parameters and maps. Returns what was recorded."""
    parameters, maps = [each for each in model.parameters() if each.requires_grad], []
    plain = run()
    with WrittenOutForComparison() as eager:
        written_out = run()
    with hfa.record(model, lambda a: maps.append(a) or a) as results:
        output = run()
    assert_close(output, plain, 1e-4)
    assert len(maps) == len(eager.weights) > 0 and all(isinstance(each, hfa.AttentionMap) for each in maps)

    def gradients(result, inputs):
        return torch.autograd.grad(result.sin().sum(), inputs, retain_graph=True, materialize_grads=True)

    found = (*maps, *gradients(output, maps), *gradients(output, parameters))
    expected = (*eager.weights, *gradients(written_out, eager.weights), *gradients(plain, parameters))
    for ours, theirs in zip(found, expected, strict=True):
        values = ours.dense() if isinstance(ours, hfa.AttentionMap) else ours
        assert_close(values.view(theirs.shape), theirs, 1e-4 * max(1, theirs.abs().max().item()))
    return results

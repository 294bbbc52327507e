"""DataParallel's replicas, here two on one GPU, and the steps of `generate` moved to the CPU."""

import pytest
import torch
from torch import nn

import hf_attn_scores as hfa

from ..support.models import assert_same_maps, batch, generate, held_bytes, pair, small
from ..support.oracle import assert_close
from ..support.training import collate, sequences
from .device import needs_a_gpu, on_device

pytestmark = [pytest.mark.gpu, needs_a_gpu]


def five_rows():
    inputs = collate(sequences(7)[2:], "left")
    return {"input_ids": inputs["input_ids"], "attention_mask": inputs["attention_mask"], "use_cache": False}


def in_parallel(model):
    return nn.DataParallel(model.cuda(), device_ids=[0, 0])


def query_gradient(model):
    return model.model.layers[0].self_attn.q_proj.weight.grad.cpu()


def test_data_parallel_gathers_lazy_maps_that_give_eager_s_gradient():
    (model, eager), inputs = pair(head_dim=64), five_rows()
    real = inputs["attention_mask"]
    model(**inputs, output_attentions=True)  # Transformers would otherwise put its hooks on once for each replica
    ours = [a.cpu() for a in in_parallel(model)(**on_device(inputs), output_attentions=True).attentions]
    expected = eager(**inputs, output_attentions=True).attentions
    assert_same_maps(ours, expected, real, 1e-4)
    for maps in (ours, expected):
        (hfa.entropy(maps[1]) * real[:, None]).mean().backward()
    assert_close(query_gradient(model), query_gradient(eager), 1e-4)


@torch.no_grad()
def test_data_parallel_edits_each_item_and_records_the_whole_batch():
    inputs, keys, results = five_rows(), torch.rand(5, 12) < 0.5, []
    for is_parallel in (True, False):
        model = small(head_dim=64)
        run, given = (in_parallel(model), on_device(inputs)) if is_parallel else (model, inputs)
        with hfa.edit(model, keys, bias=-2.0), hfa.record(model, lambda a: a.dense().cpu()) as maps:
            results.append((run(**given).logits.cpu(), maps[0], maps[1]))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_steps_moved_to_the_cpu_take_no_more_memory_than_eager_s():
    (model, eager), inputs = pair(head_dim=64), {"input_ids": batch(2048)["input_ids"][1:]}
    ours = [step[1].cpu() for step in generate(model.cuda(), on_device(inputs), 41).attentions[1:]]
    expected = [step[1] for step in generate(eager, inputs, 41).attentions[1:]]
    assert held_bytes(ours) <= 1.01 * sum(a.nbytes for a in expected)  # each row also has its logsumexp
    assert_same_maps(ours, expected, tolerance=1e-4)

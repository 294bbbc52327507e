"""Attention that is more than one softmax of one product, with one set of values, is seen as it is."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hf_attn_scores as hfa

from ..support.networks import Function
from ..support.oracle import assert_close
from ..support.sizes import LargestTensor


def test_a_module_that_attends_twice_gives_a_result_for_each_use():
    def differential(q, k, v):
        first, second = (q @ k.mT).softmax(-1), (k @ q.mT).softmax(-1)
        return (first - 0.3 * second) @ v + F.scaled_dot_product_attention(q, q, v)

    layer, (q, k, v) = Function(differential), torch.randn(3, 1, 2, 30, 4)
    with hfa.record(layer) as maps:
        out = layer(q, k, v)
    assert_close(out, layer(q, k, v), 1e-5)
    for found, scores in zip(maps[""], (q @ k.mT, k @ q.mT, q @ q.mT / 2), strict=True):
        assert_close(found.dense(), scores.softmax(-1), 1e-5)


def test_heads_that_were_merged_into_the_batch_are_told_apart_again():
    def merged(x):
        flat = x.reshape(6, 9, 4)
        return torch.bmm(torch.bmm(flat, flat.mT).softmax(-1), flat)

    with hfa.record(layer := Function(merged)) as maps:
        layer(torch.randn(2, 3, 9, 4))
        layer(torch.randn(6, 9, 4))
    assert [each.shape[:2] for each in maps[""]] == [(2, 3), (6, 1)]


def test_scores_that_the_model_makes_plain_still_give_a_map_and_a_warning_if_large(monkeypatch):
    mixing, x = nn.Conv2d(2, 2, 1), torch.randn(1, 2, 30, 4)
    layer = Function(lambda: mixing(x @ x.mT).softmax(-1) @ x)
    with hfa.record(layer) as maps:
        assert_close(layer(), mixing(x @ x.mT).softmax(-1) @ x, 1e-5)
    assert_close(maps[""][0].dense(), mixing(x @ x.mT).softmax(-1), 1e-5)
    monkeypatch.setattr("hf_attn_scores.maps.reading.limits._LARGEST_PLAIN_RESULT", 0)
    with hfa.enable(layer), pytest.warns(hfa.PerformanceWarning, match="builds its attention scores N x N"):
        layer()


@pytest.mark.parametrize("is_large", [False, True])
def test_heads_that_share_their_keys_may_be_multiplied_as_rows(is_large, request):
    if is_large:
        request.getfixturevalue("nothing_is_small")
    q, k = torch.randn(2, 3, 30, 4), torch.randn(2, 30, 4)
    layer = Function(lambda: (q.flatten(1, 2) @ k.mT).view(2, 3, 30, 30).softmax(-1) @ k[:, None])
    with hfa.record(layer) as maps:
        out = layer()
    assert_close(out, layer(), 1e-5)
    assert_close(maps[""][0].dense(), (q @ k[:, None].mT).softmax(-1), 1e-5)


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_learned_bias_that_is_made_on_the_spot_is_streamed_with_its_gradient(is_fused, monkeypatch):
    monkeypatch.setattr("hf_attn_scores.maps.reading.limits._LARGEST_PLAIN_RESULT", 0)
    monkeypatch.setattr("hf_attn_scores.spec.BLOCK_CELLS", 1 << 17)
    slope, x = nn.Parameter(torch.tensor([-0.1, -0.2]).view(2, 1, 1)), torch.randn(1, 2, 1100, 4)

    def attend():
        bias = slope * (torch.arange(1100)[:, None] - torch.arange(1100)).abs()
        return F.scaled_dot_product_attention(x, x, x, bias) if is_fused else (x @ x.mT / 2 + bias).softmax(-1) @ x

    with hfa.record(layer := Function(attend), hfa.entropy), LargestTensor() as largest:
        found = layer()
    assert largest.cells < 1100**2 / 4
    assert_close(found, expected := layer(), 1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(each.sin().mean(), slope) for each in (found, expected)))


UNUSUAL_USES = {
    "thresholded": lambda q, k: ((q @ k.mT).softmax(-1) > 0.05).float() @ k,
    "with a memory": lambda q, k: torch.cat([q @ k.mT, q @ k[:, :, :3].mT], -1).softmax(-1)[..., :30] @ k,
    "flattened": lambda q, k: (q @ k.mT).view(-1, 30).softmax(1).view(2, 3, 30, 30) @ k,
}


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("name", UNUSUAL_USES)
def test_an_unusual_use_is_seen(name, is_large, request):
    if is_large:
        request.getfixturevalue("nothing_is_small")
    layer, (q, k) = Function(UNUSUAL_USES[name]), torch.randn(2, 2, 3, 30, 4)
    with hfa.record(layer) as maps:
        assert_close(layer(q, k), UNUSUAL_USES[name](q, k), 1e-5)
    assert [each.shape[:3] for each in maps[""]] == [(2, 3, 30)]
    with hfa.patch(layer, lambda a: a * 0, layers=[""]):
        assert not layer(q, k).any()


@pytest.mark.parametrize("is_large", [False, True])
def test_scores_that_are_passed_from_layer_to_layer_belong_to_the_layer_that_adds_to_them(is_large, request):
    def attend(x, earlier):
        scores = earlier + x @ x.mT
        return scores.softmax(-1) @ x, scores

    if is_large:
        request.getfixturevalue("nothing_is_small")
    model, x = Function(lambda x: model.second(*model.first(x, 0))), torch.randn(1, 2, 30, 4)
    model.first, model.second = Function(attend), Function(attend)
    expected, scores = model(x)
    with hfa.record(model) as maps:
        assert_close(model(x)[0], expected, 1e-4)
    assert [len(maps[path]) for path in ("first", "second")] == [1, 1]
    assert_close(maps["second"][0].dense(), scores.softmax(-1), 1e-4)


def test_weights_that_meet_their_values_in_parts_are_shown_whole():
    def attend(q, k):
        weights = (q @ k.mT).softmax(-1)
        return weights[..., :4] @ k[:, :, :4] + weights[..., 4:] @ k[:, :, 4:]

    layer, (q, k) = Function(attend), torch.randn(2, 1, 2, 20, 4)
    with hfa.record(layer) as maps:
        assert_close(layer(q, k), attend(q, k), 1e-5)
    assert_close(torch.cat(maps[""]).dense(), (q @ k.mT).softmax(-1), 1e-5)
    with pytest.raises(ValueError, match="parts of its weights"), hfa.record(layer, values=True):
        layer(q, k)

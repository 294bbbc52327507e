"""Enabling changes a model's attention and nothing else, says what it cannot see, and can be undone."""

import copy
import gc
import io
import pickle
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import Trainer, TrainingArguments

import hf_attn_scores as hfa
from hf_attn_scores.maps.expression.describing import origin_of
from hf_attn_scores.torch_compat import function_modes

from ..support import models
from ..support.networks import GPT, Function, changed_by_hooks, tokens
from ..support.oracle import assert_close
from ..support.sizes import LargestTensor
from ..support.spellings import Spelling, WrittenOut

both_kinds = pytest.mark.parametrize("is_fused", [False, True])


def _written_through_a_view(a, b):
    product = a @ b.mT
    view = product.view(-1, *product.shape[2:])
    total = product.cumsum(-1)
    view.mul_(2)
    return product + total


class OwnSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores):
        ctx.save_for_backward(weights := scores.softmax(-1))
        return weights

    @staticmethod
    def backward(ctx, grad):
        (weights,) = ctx.saved_tensors
        return weights * (grad - (weights * grad).sum(-1, keepdim=True))


OTHER_PRODUCTS = {
    "in a custom function": lambda a, b: OwnSoftmax.apply(a @ b.mT / 2) @ b,
    "in TorchScript": lambda a, b: torch.jit.CompilationUnit("def f(x):\n return x.sin() * 2\n").f(a @ b.mT),
    "a classifier": lambda a, b: (a @ F.normalize(b[0, 0]).T).softmax(-1),
    "dropped out": lambda a, b: (torch.manual_seed(0), F.dropout(a @ b.mT))[1],
    "transposed": lambda a, b: (a @ b.mT).mT,
    "bare": lambda a, b: a @ b.mT,
    "scaled": lambda a, b: (a @ b.mT * 0.5 + 1).relu(),
    "chained": lambda a, b: (a @ b.mT) @ b,
    "normalised": lambda a, b: F.layer_norm(torch.einsum("bhid,bhjd->bihj", a, b), (9,)),
    "summed": lambda a, b: (a @ b.mT).sum(-1),
    "over the heads": lambda a, b: (a @ b.mT).softmax(1),
    "a similarity": lambda a, b: (a[0, 0] @ b[0, 0].T).softmax(-1),
    "a loss": lambda a, b: F.cross_entropy(a[0] @ b[0].mT, torch.zeros(3, 9, dtype=torch.long)),
    "added to a plain tensor": lambda a, b: torch.ones(2, 3, 9, 9).add_(a @ b.mT),
    "written through a view": _written_through_a_view,
}


@pytest.mark.filterwarnings("ignore:No attention was seen")
@pytest.mark.parametrize("name", OTHER_PRODUCTS)
def test_another_product_is_the_plain_tensor_that_it_was_with_its_second_derivative(name):
    a, b = torch.randn(2, 2, 3, 9, 4).requires_grad_()
    layer = Function(lambda *inputs: setattr(layer, "kept", OTHER_PRODUCTS[name](*inputs)) or layer.kept)

    def results():
        (slope,) = torch.autograd.grad((out := layer(a, b)).sin().sum(), a, create_graph=True)
        return out, layer.kept, slope, *torch.autograd.grad(slope.square().sum(), b)

    expected = results()
    with hfa.enable(layer):
        for ours, theirs in zip(results(), expected):
            assert type(ours) is torch.Tensor
            assert_close(ours, theirs, 1e-4)


@pytest.mark.filterwarnings("ignore:No attention was seen")
def test_a_product_is_not_changed_by_a_later_write_to_its_factor():
    a, b = torch.randn(2, 1, 3, 9, 4)
    expected, layer = a @ b.mT, Function(lambda: (a @ b.mT, a.zero_())[0])
    with hfa.enable(layer):
        assert_close(layer(), expected, 1e-6)


def _filled_in_a_loop(x):
    buffer = torch.zeros(2, 1024, 1024)
    rows = buffer[1]
    for row in range(3):
        rows[row] = x * row
    return buffer


LARGE_TENSORS = {
    "returned": lambda x: torch.ones(1024, 1024).tril(),
    "filled in a loop": _filled_in_a_loop,
    "multiplied": lambda x: torch.ones(1024, 1024).triu() @ x,
    "given a gradient": lambda x: torch.full((1024, 1024), 2.0).mul_(x),
    "looked up": lambda x: x[(torch.arange(1024)[:, None] - torch.arange(1024)).abs()],
    "exported": lambda x: torch.from_numpy((torch.arange(1024)[:, None] < torch.arange(1024)).numpy()) * x,
    "copied": lambda x: pickle.loads(pickle.dumps(copy.deepcopy(torch.ones(1024, 1024).tril_()))) * x,
    "pickled": lambda x: pickle.loads(pickle.dumps(torch.ones(1024, 1024).tril_())) * x,
    "a few rows": lambda x: torch.ones(1024, 1024).tril()[5:7] * x,
}


@pytest.mark.filterwarnings("ignore:No attention was seen")
@pytest.mark.parametrize("name", LARGE_TENSORS)
def test_a_large_tensor_that_proves_to_be_no_mask_is_plain(name):
    layer, x = Function(LARGE_TENSORS[name]), torch.randn(1024, requires_grad=True)
    expected = layer(x)
    with hfa.enable(layer):
        found = layer(x)
    assert type(found) is torch.Tensor and torch.equal(found, expected)
    if expected.requires_grad:
        assert_close(*(torch.autograd.grad(each.sum(), x)[0] for each in (found, expected)), 1e-2)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_removing_the_handle_or_an_exception_leaves_the_model_and_torch_as_they_were(error):
    model = GPT()
    before, saved = [set(vars(each)) for each in model.modules()], pickle.dumps(model)

    def fail(*_):
        raise error

    first, second = hfa.enable(model), hfa.enable(model)
    assert len(pickle.dumps(model)) == len(saved)
    with model.blocks[1].attn.drop.register_forward_hook(fail), pytest.raises(error):
        model(tokens())
    assert not function_modes()
    kinds = []
    model.blocks[0].attn.drop.register_forward_hook(lambda _, args, out: kinds.append(type(out)))
    copy.deepcopy(model)(tokens())
    for handle in (first, first, second):
        handle.remove()
        model(tokens())
    assert kinds == [torch.Tensor, hfa.AttentionMap, hfa.AttentionMap, torch.Tensor]
    assert [set(vars(each)) for each in model.modules()] == before


def test_an_enabled_model_is_freed_when_it_is_dropped():
    model = GPT()
    handle, reference = hfa.enable(model), weakref.ref(model.blocks[0].attn)
    gc.disable()
    try:
        model(tokens())
        del model
        assert reference() is None
    finally:
        gc.enable()
    handle.remove()


@both_kinds
def test_a_map_knows_its_layer_and_can_be_shown_and_saved(is_fused):
    model = GPT(is_fused)
    with hfa.record(model.blocks[1]):  # here its path is another
        model(tokens(batch=1))
    with hfa.record(model) as maps:
        model(tokens(batch=1))
    assert list(maps) == ["blocks.0.attn", "blocks.1.attn"] and maps[-1] is maps["blocks.1.attn"]
    assert origin_of(maps[1][0]._held.node).layers[0] == ("blocks.1.attn", 1, False)
    assert "t19" in hfa.show(maps, [f"t{n}" for n in range(20)]).to_html()
    torch.save(maps[1][0].detach(), stream := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(stream.getvalue())).dense(), maps[1][0].dense())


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


@both_kinds
@pytest.mark.parametrize("options", [{}, {"queries": slice(10, None), "layers": [1], "heads": [0, 2]}])
def test_edit_hides_keys_as_a_hook_does(is_fused, options):
    def hide(number, weights):
        is_edited = torch.zeros(4, 20, 20, dtype=torch.bool)
        if number in options.get("layers", [0, 1]):
            is_edited[options.get("heads", slice(None)), options.get("queries", slice(None)), 3:5] = True
        return F.normalize(weights.masked_fill(is_edited, 0), 1, -1)

    model = GPT(is_fused)
    with hfa.edit(model, keys=[3, -16], **options):
        assert_close(model(tokens()), changed_by_hooks(GPT(), hide)(tokens()), 1e-4)


@pytest.mark.parametrize("is_large", [False, True])
def test_edit_reaches_an_unusual_spelling(is_large, request):
    if is_large:
        request.getfixturevalue("nothing_is_small")
    layer, x = WrittenOut(Spelling(mask="full", softmax="boosted")), torch.randn(2, 20, 16)
    expected = F.normalize(layer(x)[1].index_fill(-1, torch.tensor([0]), 0), 1, -1)
    with hfa.edit(layer, keys=[0]):
        assert_close(layer(x)[1].dense(), expected, 1e-5)


@pytest.mark.parametrize("options", [{"queries": [0]}, {"keys": [-2]}])
def test_edit_refuses_positions_that_a_cache_of_the_models_own_hides(options):
    layer, k = Function(lambda q: F.scaled_dot_product_attention(q, k, k)), torch.randn(1, 2, 9, 4)
    with pytest.raises(ValueError, match="cannot tell which token each query"), hfa.edit(layer, **options):
        layer(k[:, :, -1:])


@both_kinds
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "block", [hfa.enable, hfa.record, lambda m: hfa.edit(m, keys=[2]), lambda m: hfa.patch(m, torch.sqrt)]
)
def test_a_checkpoint_repeats_its_forward_pass_after_the_block_has_ended(is_fused, reentrant, block):
    gradients = []
    for model in (GPT(is_fused, dropout=0.3), GPT(is_fused, dropout=0.3, reentrant=reentrant)):
        torch.manual_seed(2)
        with block(model):
            loss = model(tokens(), labels=tokens())["loss"]
        loss.backward()
        gradients.append(model.blocks[0].attn.qkv.weight.grad)
    assert_close(*gradients, 1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_within_the_attention_and_one_from_before_enabling_are_repeated_as_they_ran(reentrant):
    def attend(x):
        return F.dropout((x @ x.mT).softmax(-1), 0.3) @ x

    x, layers = torch.randn(1, 2, 20, 4, requires_grad=True), [Function(attend)]
    layers.append(Function(lambda x: checkpoint(attend, x, use_reentrant=reentrant)))
    layers.append(Function(lambda x, inner=layers[0]: checkpoint(inner, x, use_reentrant=reentrant)))

    def gradient(layer, during_forward):
        torch.manual_seed(2)
        handle, x.grad = hfa.enable(layer) if during_forward else None, None
        loss = layer(x).sin().sum()
        handle.remove() if handle else None
        with hfa.enable(nn.Identity() if handle else layers[0]):
            loss.backward()
        return x.grad

    assert_close(gradient(layers[0], True), gradient(layers[1], True), 1e-5)
    assert_close(gradient(layers[0], False), gradient(layers[2], False), 1e-5)


def test_threads_share_an_enabled_model():
    model, found = GPT(), {}
    with hfa.record(model, lambda a: a.shape[-1]) as lengths:
        threads = [threading.Thread(target=lambda n=n: found.update({n: model(tokens(n))})) for n in range(10, 18)]
        [each.start() for each in threads]
        [each.join() for each in threads]
    assert sorted(lengths[1]) == list(range(10, 18))
    for length, logits in found.items():
        assert_close(logits, model(tokens(length)), 1e-4)


def test_a_hook_may_read_maps_and_a_compiled_model_is_seen():
    model, entropies = GPT(), []
    model.blocks[0].attn.drop.register_forward_hook(lambda _, args, a: entropies.append(hfa.entropy(a @ a)))
    expected, compiled = model(tokens()), torch.compile(model, backend="eager")
    for enabled in (model, compiled):
        with hfa.record(enabled) as maps:
            assert_close(compiled(tokens()), expected, 1e-4)
        assert [len(each) for each in maps.values()] == [1, 1]
        assert_close(entropies[-1], entropies[0], 1e-4)


@both_kinds
def test_the_trainer_callback_watches_any_module(is_fused, tmp_path):
    model, ids = GPT(is_fused), tokens(batch=1)
    with hfa.record(model, hfa.entropy) as expected:
        model(ids)
    arguments = TrainingArguments(
        tmp_path, max_steps=1, logging_steps=1, save_strategy="no", report_to=[], use_cpu=True
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": ids[0], "labels": ids[0]}],
        callbacks=[hfa.AttentionStatsCallback()],
    )
    trainer.train()
    assert trainer.state.log_history[0]["attention/entropy/layer_1"] == pytest.approx(
        expected[1][0].mean().item(), 1e-4
    )


def flash_attn_func(q, k, v):
    return v


class ThroughFlashAttn(nn.Module):
    def forward(self, x):
        return flash_attn_func(x, x, x)


def test_a_model_with_no_attention_says_so():
    model, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(3, 4)
    with hfa.enable(model), pytest.warns(UserWarning, match=r"No attention was seen in Sequential.*switch the model"):
        model(x)
    for block in (hfa.record(model), hfa.edit(model), hfa.patch(model, torch.detach)):
        with pytest.raises(ValueError, match="No attention was seen in Sequential"), block:
            model(x)
    with pytest.raises(TypeError, match="must be a model"):
        hfa.enable(model.forward)


def test_attention_through_a_package_that_cannot_be_seen_is_named():
    model, x = nn.Sequential(GPT().blocks[0], ThroughFlashAttn()), torch.randn(1, 5, 32)
    with hfa.enable(model), pytest.warns(hfa.PerformanceWarning, match=r"whose code can call flash-attn.*SDPA"):
        model(x)
    with pytest.raises(ValueError, match=r"`patch` cannot reach '1'.*flash-attn"), hfa.patch(model, torch.detach):
        model(x)


def test_a_layer_that_matches_nothing_raises():
    model = GPT()
    for layer, error, words in [
        (5, KeyError, "no attention in layer 5"),
        ("blocks.0.atn", KeyError, "One path is 'blocks.0.attn'"),
        ("blocks.0", ValueError, "innermost module that does, such as 'blocks.0.attn'"),
        ("blocks.0.mlp", ValueError, "No attention was seen in Sequential"),
        ("embed", ValueError, "matched nothing"),
    ]:
        with pytest.raises(error, match=words), hfa.record(model, layers=[0, layer]):
            model(tokens())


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


def test_enabling_a_model_that_runs_flash_scores_changes_nothing():
    model, inputs = models.small(), models.batch()
    expected = models.generate(model, inputs, output_logits=True)
    with hfa.enable(model):
        output = models.generate(model, inputs, output_logits=True)
    assert torch.equal(torch.stack(output.logits), torch.stack(expected.logits))
    assert torch.equal(hfa.stitch(output)[1].dense(), hfa.stitch(expected)[1].dense())


def _given_as_data(values):
    holder = torch.zeros(1)
    holder.data = values
    return holder


@pytest.mark.filterwarnings("ignore:No attention was seen")
@pytest.mark.parametrize(
    "make",
    [
        lambda x: _given_as_data(torch.ones(1024, 1024).tril()),
        lambda x: _given_as_data(x @ x.mT),
        lambda x: nn.Parameter(torch.ones(1024, 1024)),
        lambda x: nn.Parameter((x @ x.mT).detach()),
        lambda x: nn.Embedding(1024, 1024).weight,
        lambda x: nn.LazyLinear(1024)(torch.ones(1024)),
    ],
)
def test_a_forward_may_make_parameters_and_hand_over_memory(make):
    layer, x = Function(lambda: (torch.manual_seed(0), make(x))[1]), torch.randn(1, 2, 9, 4)
    with hfa.enable(layer):
        found = layer()
    assert torch.equal(found, layer()) and isinstance(found, nn.Parameter) == isinstance(layer(), nn.Parameter)


def test_a_mask_that_the_model_keeps_is_lazy_while_it_is_enabled_and_plain_afterwards():
    def attend(x):
        layer.seen = torch.ones(1100, 1100, dtype=torch.bool).tril() if layer.seen is None else layer.seen
        return F.scaled_dot_product_attention(x, x, x, layer.seen)

    layer, x = Function(attend), torch.randn(1, 1, 1100, 4)
    layer.register_buffer("seen", None)
    with hfa.enable(layer):
        found = layer(x)
        assert type(layer.seen) is not torch.Tensor
        with pytest.raises(RuntimeError, match="no memory to give"):
            _given_as_data(layer.seen)
    assert type(layer.seen) is torch.Tensor
    assert_close(found, layer(x), 1e-5)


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


def test_a_change_that_may_not_be_meant_or_would_not_hold_is_refused():
    class Attention(nn.Module):
        def forward(self, x):
            return (e := (x @ x.mT).exp()) / (e.sum(-1, True) + 1e-6) @ x

    x = torch.randn(1, 9, 32)
    matcher, hard = (
        Function(lambda x: (x @ x.mT).softmax(-1)),
        Function(lambda x: ((s := x @ x.mT).argmax(-1), s.softmax(-1) @ x)),
    )
    with (
        pytest.raises(ValueError, match="softmax in '1' that met no values"),
        hfa.patch(model := nn.Sequential(GPT().blocks[0], matcher), torch.detach),
    ):
        model(x)
    with (
        pytest.raises(ValueError, match="cannot reach '1'"),
        hfa.patch(model := nn.Sequential(GPT().blocks[0], Attention()), torch.detach),
    ):
        model(x)
    with pytest.raises(ValueError, match="chooses keys by their scores"), hfa.edit(hard, keys=[2]):
        hard(x)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_backward_hook_on_the_dropout_of_the_weights_gets_their_gradient(dropout):
    layer, x, seen = WrittenOut(Spelling(use="bmm"), dropout=dropout), torch.randn(2, 20, 16), []
    layer.dropout.register_full_backward_hook(lambda _, inputs, outputs: seen.append((*inputs, *outputs)))
    layer(x)[0].sum().backward()
    with hfa.enable(layer):
        layer(x)[0].sum().backward()
    (_, expected), (before, after) = seen
    assert_close(after.dense(), expected, 1e-5)
    assert_close(before.dense(), expected * (before.dense() != 0) / (1 - dropout), 1e-5)
    assert (before.dense() == 0).float().mean() == pytest.approx(dropout, abs=0.05)

    (layer := WrittenOut()).dropout.register_backward_hook(print)
    with hfa.enable(layer), pytest.raises(RuntimeError, match="Use register_full_backward_hook"):
        layer(x)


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


def test_edit_refuses_to_name_heads_that_a_map_has_mixed_with_blocks():
    layer = Function(lambda x: (x @ x.mT).softmax(-1) @ x)
    layer.num_heads = 2
    with pytest.raises(ValueError, match=r"states 2, and its map is \[1, 6, 9, 9\]"), hfa.edit(layer, heads=[0]):
        layer(torch.randn(1, 2, 3, 9, 4))

"""Gradients with respect to maps are eager's, or an error."""

import gc
import pickle
import weakref

import pytest
import torch
from transformers import AutoModelForImageClassification, ViTConfig

import hf_attn_scores as hfa
from hf_attn_scores.hf.layers import AttentionLayers

from ..support.models import batch, build, pair, small
from ..support.oracle import Problem, assert_close, converted


def models_and_inputs(kind):
    if kind == "vit":
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
        config = ViTConfig(**sizes, image_size=32, patch_size=8)
        models = [build(config, name, AutoModelForImageClassification) for name in ("flash_scores", "eager")]
        return models, {"pixel_values": torch.randn(2, 3, 32, 32)}
    inputs = batch(side="right")
    return pair(kind), inputs | ({"decoder_input_ids": inputs["input_ids"][:, :7]} if kind == "t5" else {})


def score_and_maps(model, inputs):
    output = model(**inputs, output_attentions=True)
    return output.logits.sin().sum(), [a for name in output if name.endswith("attentions") for a in output[name]]


def by_retain_grad(model, inputs):
    score, maps = score_and_maps(model, inputs)
    for a in maps:
        a.retain_grad()
    score.backward()
    return [a.grad for a in maps]


def by_hook(model, inputs):
    (score, maps), gradients = score_and_maps(model, inputs), []
    for a in maps:
        a.register_hook(gradients.append)
    del maps, a
    score.backward()
    return gradients


def by_autograd_grad(model, inputs):
    return torch.autograd.grad(*score_and_maps(model, inputs))


def by_backward_with_inputs(model, inputs):
    score, maps = score_and_maps(model, inputs)
    score.backward(inputs=maps)
    assert all(parameter.grad is None for parameter in model.parameters())
    return [a.grad for a in maps]


def in_forward_hooks(model, inputs):
    gradients = []
    for module in AttentionLayers(model).modules.values():
        module.register_forward_hook(lambda _, __, output: output[-1].register_hook(gradients.append) and None)
    score_and_maps(model, inputs)[0].backward()
    return gradients


def assert_same_gradients(ours, eager, tolerance=1e-4):
    assert len(ours) == len(eager) > 0
    for lazy, dense in zip(ours, eager):
        assert isinstance(lazy, hfa.AttentionMap) and (lazy.shape, lazy.dtype) == (dense.shape, dense.dtype)
        assert (lazy.dense() - dense).abs().max() <= tolerance * dense.abs().max()


@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "bert", "t5", "vit"])
@pytest.mark.parametrize(
    "route", [by_retain_grad, by_hook, by_autograd_grad, by_backward_with_inputs, in_forward_hooks]
)
def test_the_gradient_is_eager_s(kind, route):
    (model, eager), inputs = models_and_inputs(kind)
    assert_same_gradients(route(model, inputs), route(eager, inputs))
    for ours, theirs in zip(model.parameters(), eager.parameters()):
        assert (ours.grad is None) == (theirs.grad is None)
        if theirs.grad is not None:
            assert_close(ours.grad, theirs.grad, 1e-4 * max(1, float(theirs.grad.abs().max())))


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_under_record(is_checkpointed):
    (model, eager), inputs, gradients = pair(), batch(side="right"), []
    if is_checkpointed:
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
    with hfa.record(model, lambda a: a.register_hook(gradients.append)):
        model(**inputs).logits.sin().sum().backward()
    assert_same_gradients(gradients, by_hook(eager, inputs))
    with hfa.record(model, lambda a: a) as kept:
        score = model(**inputs).logits.sin().sum()
    assert_same_gradients(torch.autograd.grad(score, [a for (a,) in kept.values()]), by_autograd_grad(eager, inputs))


def test_under_autocast_and_compile():
    (model, eager), inputs = pair(), batch(side="right")
    assert_same_gradients(by_retain_grad(torch.compile(model, backend="eager"), inputs), by_retain_grad(eager, inputs))
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_gradients(by_autograd_grad(model, inputs), by_autograd_grad(eager, inputs), 0.1)


def test_gradients_add_up_and_can_be_reset():
    results = []
    for model in pair():
        score, (a, _) = score_and_maps(model, batch(side="right"))
        a.requires_grad_().retain_grad()
        score.backward(retain_graph=True)
        a.grad = None
        score.backward(retain_graph=True)
        a.grad.mul_(0.5)
        (3 * score).backward()
        results.append([a.grad])
    assert_same_gradients(*results)


def test_gradient_times_attention_stays_lazy_and_saves(tmp_path):
    products = []
    for model in pair("gpt_oss"):
        score, maps = score_and_maps(model, batch(side="right"))
        products.append([(a * g).clamp(min=0).mean(1) for a, g in zip(maps, torch.autograd.grad(score, maps))])
    ours, eager = products
    hfa.save(ours, tmp_path / "relevance.safetensors")
    for each in (ours, hfa.load(tmp_path / "relevance.safetensors"), pickle.loads(pickle.dumps(ours))):
        assert_same_gradients(each, eager)


def test_a_loss_on_a_later_map_reaches_an_earlier_one():
    results = []
    for model in pair():
        _, (first, second) = score_and_maps(model, batch(side="right"))
        results.append(torch.autograd.grad(second.square().sum(), first))
    assert_same_gradients(*results)


def test_a_map_that_the_score_does_not_use():
    output = small()(**batch(), output_attentions=True, output_hidden_states=True)
    score, last = output.hidden_states[1].sum(), output.attentions[1]
    with pytest.raises(RuntimeError, match="allow_unused"):
        torch.autograd.grad(score, last, retain_graph=True)
    assert torch.autograd.grad(score, last, allow_unused=True, retain_graph=True) == (None,)
    assert not torch.autograd.grad(score, last, materialize_grads=True)[0].any()


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("a.retain_grad(); (out.sum() + hfa.entropy(a).sum()).backward()", "loss reads that same map"),
        ("a.register_hook(lambda g: None); a[..., 0].sum().backward()", "loss reads that same map"),
        ("torch.autograd.grad(a.sum(), [a])", "loss reads that same map"),
        ("torch.autograd.grad(out.sum() + a.sum(), [a])", "loss reads that same map"),
        ("a.register_hook(lambda g: 2 * g); out.sum().backward()", "hook changed"),
        ("a.register_hook(lambda g: g.zero_()); out.sum().backward()", "hook changed"),
        ("a.register_hook(lambda g: g[..., 0].zero_() is None or None); out.sum().backward()", "hook changed"),
        ("a.retain_grad(); (out.sum() + torch.as_tensor(a, dtype=torch.float64).sum()).backward()", "cannot pass"),
        ("torch.autograd.grad(out.sum(), a, create_graph=True)", "second derivative"),
        ("torch.autograd.grad(out, a, out.detach()[None], is_grads_batched=True)", "batched"),
        ("a.mean(1).retain_grad()", "just as its layer returned it"),
        ("torch.autograd.grad(out.sum(), a[0], allow_unused=True)", "just as its layer returned it"),
        ("a.detach().requires_grad_()", "just as its layer returned it"),
        ("v.detach().zero_(); torch.autograd.grad(out.sum(), a)", "changed in place"),
    ],
)
def test_a_gradient_that_would_not_be_eager_s_raises(statement, message):
    inputs = converted(Problem().inputs(), requires_grad=True)
    out, a = hfa.attention(**inputs)
    with pytest.raises(RuntimeError, match=message):
        exec(statement, {"a": a, "out": out, "torch": torch, "hfa": hfa, **inputs})


def test_a_removed_hook_no_longer_stands_in_the_way_of_a_loss():
    inputs = converted(Problem().inputs(), requires_grad=True)
    out, a = hfa.attention(**inputs)
    a.register_hook(print).remove()
    (out.sum() + hfa.entropy(a).sum()).backward()
    assert inputs["q"].grad.any()


@pytest.mark.parametrize("keeps_maps", [False, True])
def test_values_are_not_kept_for_a_gradient_that_nobody_asks_for(keeps_maps):
    model, values = small().train(), []
    model.gradient_checkpointing_enable({"use_reentrant": False})
    projection = model.model.layers[0].self_attn.v_proj
    projection.register_forward_hook(lambda *call: values.append(weakref.ref(call[2].untyped_storage())))
    with hfa.record(model, (lambda a: a) if keeps_maps else (lambda a: a.shape)) as results:
        score = model(**batch()).logits.sum()
    if keeps_maps:
        score.backward()
    gc.collect()
    assert results[0] and values[0]() is None


@pytest.mark.parametrize(("backend", "dtype"), [("cpu", torch.float32), ("reference", torch.float64)])
def test_under_dropout_a_gradient_is_that_of_the_weights_before_it(backend, dtype):
    q, k = torch.randn(2, 4, 37, 8, dtype=dtype, requires_grad=True), torch.randn(2, 2, 41, 8, dtype=dtype)
    # With the identity as values, the output is the weights after dropout.
    out, a = hfa.attention(q, k, torch.eye(41, dtype=dtype).expand(2, 2, 41, 41), dropout=0.25, backend=backend)
    weights = torch.randn_like(out)
    (gradient,) = torch.autograd.grad((out * weights).sum(), a)
    assert isinstance(gradient, hfa.AttentionMap) and 0.2 < (out == 0).float().mean() < 0.3
    expected = weights * (out != 0) / 0.75
    assert_close(gradient, expected)
    assert_close(pickle.loads(pickle.dumps(gradient[1, 1:, 3:, 5:30])), expected[1, 1:, 3:, 5:30])


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_in_training_each_row_of_gradient_x_attention_sums_to_the_output_times_its_gradient(is_checkpointed):
    model, outputs = small(attention_dropout=0.3).train(), []
    if is_checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(lambda _, args: outputs.append(args[0]))
    score, maps = score_and_maps(model, batch(side="right"))
    gradient, of_output = torch.autograd.grad(score, [maps[0], outputs[0]])
    expected = (of_output * outputs[0]).unflatten(2, (4, 8)).sum(-1).transpose(1, 2)
    assert_close((maps[0].detach() * gradient).sum(-1), expected, 1e-4)

"""An edit equals eager attention with the same bias in a dense mask."""

import contextlib
import math
import pickle
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoModel, CLIPConfig, DynamicCache

import hf_attn_scores as hfa
from hf_attn_scores.hf.layers import AttentionLayers
from hf_attn_scores.maps.reading import streaming

from ..support.models import assert_same_maps, batch, build, generate, pair, small
from ..support.oracle import assert_close

N, LONGEST = 12, 20
LAST_OF_EACH = torch.arange(N) >= torch.tensor([[9], [5]])


def dense_bias(keys=slice(None), queries=slice(None), heads=slice(None), bias=-math.inf):
    """[2, 4, LONGEST, LONGEST]. A key that is hidden gets a bias that eager can add to its own mask."""

    def flags(chosen):
        result = torch.zeros(2, LONGEST, dtype=torch.bool)
        if isinstance(chosen, torch.Tensor):
            result[:, :N] = chosen
        else:
            result[:, chosen] = True
        return result

    is_chosen = torch.zeros(4, dtype=torch.bool)
    is_chosen[heads] = True
    values = torch.nn.functional.pad(bias, (0, LONGEST - N)) if isinstance(bias, torch.Tensor) else torch.tensor([bias])
    cells = flags(queries)[:, None, :, None] & flags(keys)[:, None, None] & is_chosen[:, None, None]
    return torch.where(cells, torch.atleast_2d(values)[:, None, None].clamp(min=-1e30), 0)


@contextlib.contextmanager
def in_the_mask(eager, bias, paths=None):
    """Adds the bias to the mask that each layer is given. There is no cache, so positions start at 0."""

    def add(module, args, kwargs):
        name = "mask" if "mask" in kwargs else "attention_mask"
        states = args[0] if args else kwargs["hidden_states"]
        keys = states if kwargs.get("key_value_states") is None else kwargs["key_value_states"]
        own = bias[:, :, : states.shape[1], : keys.shape[1]].repeat_interleave(len(states) // 2, 0)
        return args, {**kwargs, name: own if kwargs.get(name) is None else kwargs[name] + own}

    modules = AttentionLayers(eager).modules
    with contextlib.ExitStack() as stack:
        for path in paths or modules:
            stack.enter_context(modules[path].register_forward_pre_hook(add, with_kwargs=True))
        yield


CASES = [
    ({"keys": [4, 6]}, None),
    ({"keys": slice(4, 9, 2), "queries": slice(9, None), "heads": [0, 3]}, None),
    ({"keys": LAST_OF_EACH, "queries": ~LAST_OF_EACH.flip(1), "bias": 1.5}, None),
    ({"bias": torch.linspace(-2, 2, N)}, None),
    ({"keys": slice(5, None), "bias": torch.linspace(-2, 2, 2 * N).view(2, N)}, None),
    ({"keys": [-3], "queries": slice(-2, None)}, {"keys": [9], "queries": slice(10, None)}),
    (
        {"keys": slice(-100, -1, 3), "queries": np.int64(-1), "bias": 3},
        {"keys": [0, 3, 6, 9], "queries": 11, "bias": 3.0},
    ),
    ({"keys": range(12, 14), "queries": {14}}, {"keys": [12, 13], "queries": [14]}),
]


@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "gemma2", "bert"])
@pytest.mark.parametrize(("options", "absolute"), CASES)
def test_outputs_maps_and_gradients(kind, options, absolute):
    (model, eager), inputs = pair(kind), batch(N, side="right" if kind == "bert" else "left")
    real = inputs["attention_mask"].bool()
    with hfa.edit(model, **options), in_the_mask(eager, dense_bias(**absolute or options)):
        ours, theirs = (each(**inputs, output_attentions=True) for each in (model, eager))
        with torch.no_grad():
            planned = model(**inputs, output_attentions=True)
    for output in (ours, planned):
        assert_close(output.logits[real], theirs.logits[real], 1e-4)
        assert_same_maps(output.attentions, theirs.attentions, real)
    for output in (ours, theirs):
        output.logits[real].square().mean().backward()
    for parameter, eager_parameter in zip(model.parameters(), eager.parameters()):
        assert_close(parameter.grad, eager_parameter.grad, 1e-4)


WAYS = [{}, {"cache_implementation": "static"}, {"prefill_chunk_size": 5}, {"num_beams": 2}, {"use_cache": False}]


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("way", WAYS, ids=str)
def test_positions_stay_absolute_through_generate(kind, way):
    (model, eager), inputs = pair(kind), batch(N)
    for options, absolute in CASES:
        with hfa.edit(model, **options), in_the_mask(eager, dense_bias(**absolute or options)):
            ours = generate(model, inputs, output_logits=True, **way)
            theirs = generate(eager, inputs, output_logits=True, use_cache=False, num_beams=way.get("num_beams", 1))
        assert_close(torch.stack(ours.logits), torch.stack(theirs.logits), 1e-4)


@torch.no_grad()
def test_a_loop_of_ones_own_embeddings_and_lookup_decoding_agree_with_generate():
    model, ids = small(), batch(N)["input_ids"][1:, :6].repeat(1, 2)
    with hfa.edit(model, keys=[-2], queries=slice(-1, None), bias=4.0):
        expected = generate(model, {"input_ids": ids}, output_logits=True)
        embedded = generate(model, {"inputs_embeds": model.get_input_embeddings()(ids)}, output_logits=True)
        looked_up = generate(model, {"input_ids": ids}, output_logits=True, prompt_lookup_num_tokens=3)
        cache, parts = DynamicCache(), expected.sequences[:, :-1].split([N, 1, 1, 1], 1)
        by_hand = [model(part, past_key_values=cache).logits[:, -1] for part in parts]
    for logits in (embedded.logits, looked_up.logits, by_hand):
        assert_close(torch.stack(tuple(logits)), torch.stack(expected.logits), 1e-4)


def test_blocks_add_up_and_choose_layers_and_heads():
    (model, eager), inputs = pair(), batch(N, 0)
    with (
        hfa.edit(model, keys=[2, 3], bias=1.0, layers=-1),
        hfa.edit(model, keys=[3], queries=LAST_OF_EACH, heads=[(0, 1), ("model.layers.1.self_attn", 2)], bias=2.0),
        in_the_mask(
            eager, dense_bias([2, 3], bias=1.0) + dense_bias([3], LAST_OF_EACH, 2, 2.0), ["model.layers.1.self_attn"]
        ),
        in_the_mask(eager, dense_bias([3], LAST_OF_EACH, 1, 2.0), ["model.layers.0.self_attn"]),
    ):
        assert_same_maps(*(each(**inputs, output_attentions=True).attentions for each in (model, eager)))


def test_an_encoder_decoder_s_keys_are_the_encoder_s():
    (model, eager), inputs = pair("t5"), batch(N, side="right")
    paths = [path for path in AttentionLayers(eager).modules if path.startswith("encoder") or "EncDec" in path]
    with hfa.edit(model, keys=[1, -5]):
        ours = generate(model, inputs, 14)
    for step in (ours.encoder_attentions, *ours.cross_attentions):
        assert not torch.stack(step)[..., [1, 7]].any() and torch.stack(step)[..., 2].all()
    assert torch.stack(ours.decoder_attentions[-1]).all()
    with hfa.edit(model, queries=[2], layers=paths[-1]):
        steps = generate(model, inputs).cross_attentions
    assert [bool(step[-1].any()) for step in steps] == [True, True, False, True]
    with pytest.raises(ValueError, match=r"say which `layers`.*EncDecAttention"), hfa.edit(model, queries=[2]):
        pass


def test_of_two_towers_the_text_s_is_edited():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = build(CLIPConfig(text_config=sizes, vision_config={**sizes, "image_size": 64}), auto=AutoModel)
    with hfa.edit(model, keys=[1]), hfa.record(model, lambda a: bool(a[..., 1].any())) as results:
        model(batch()["input_ids"], torch.randn(2, 3, 64, 64))
    assert {path.split(".")[0]: seen for path, (seen,) in results.items()} == {
        "text_model": False,
        "vision_model": True,
    }


def test_a_head_with_every_key_hidden_outputs_zero():
    model, seen = small("gpt_oss"), []
    model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with hfa.edit(model, heads=[(0, 1)]):
        model(**batch(N, 0)).logits.sum().backward()
    assert seen[0].unflatten(2, (4, 8)).abs().amax((0, 1, 3)).bool().tolist() == [True, False, True, True]
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("way", ["plain", "frozen", "checkpointed", "reentrant", "compiled"])
def test_a_bias_is_learned(way):
    (model, eager), inputs = pair(), batch(N, 0)
    ours, theirs = (torch.linspace(-1, 1, N).requires_grad_() for _ in range(2))
    model.requires_grad_(way != "frozen")
    if way in ("checkpointed", "reentrant"):
        model.train().gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
    run = torch.compile(model, backend="aot_eager") if way == "compiled" else model
    with hfa.edit(model, queries=LAST_OF_EACH, bias=ours):
        with torch.no_grad():
            run(**inputs)
            ours.data.mul_(2), theirs.mul_(2)
        score = run(**inputs).logits.square().mean()
    score.backward()
    with in_the_mask(eager, dense_bias(queries=LAST_OF_EACH, bias=theirs)):
        eager(**inputs).logits.square().mean().backward()
    assert (ours.grad - theirs.grad).abs().max() < 1e-4 * theirs.grad.abs().max()


@torch.no_grad()
def test_a_compiled_model_follows_each_block():
    model, inputs = small(), batch(N)
    compiled = torch.compile(model, backend="eager")
    for keys in ([], [4], [-2], []):
        with hfa.edit(model, keys, slice(N, None) if keys == [-2] else None) if keys else contextlib.nullcontext():
            expected = generate(model, inputs, output_logits=True).logits
            with mock.patch.object(model, "forward", torch.compile(model.forward, backend="eager")):
                assert_close(torch.stack(generate(model, inputs, output_logits=True).logits), torch.stack(expected))
    torch._dynamo.reset()
    with hfa.edit(model, [4]), pytest.raises(Exception, match="without fullgraph"):
        torch.compile(model, backend="eager", fullgraph=True)(**inputs)
    assert_close(compiled(**inputs).logits, model(**inputs).logits)


@torch.no_grad()
def test_an_edited_map_is_its_own_stays_fused_and_saves(tmp_path):
    model, keys, bias = small(), torch.arange(40) % 3 == 1, torch.randn(40)
    with hfa.edit(model, keys, bias=bias), hfa.edit(model, [5], heads=[1]):
        a = model(**batch(40), output_attentions=True).attentions[1]
    keys.zero_(), bias.zero_()
    dense = a.dense()
    assert_close(dense[1].sum(-1), torch.ones(4, 40))
    with mock.patch.object(streaming, "_stream", side_effect=AssertionError):
        assert_close(hfa.entropy(a), -torch.xlogy(dense, dense).sum(-1))
        assert_close(a.sum(-2), dense.sum(-2))
    hfa.save(a, tmp_path / "edited.safetensors")
    assert torch.equal(hfa.load(tmp_path / "edited.safetensors"), dense) and torch.equal(
        pickle.loads(pickle.dumps(a)), dense
    )


@torch.no_grad()
def test_an_exception_leaves_no_edit_behind_and_other_threads_are_edited():
    model, inputs, seen = small(), batch(N, 0), []
    before = model(**inputs).logits
    with pytest.raises(ZeroDivisionError), hfa.edit(model, keys=[3]):
        thread = threading.Thread(target=lambda: seen.append(model(**inputs, output_attentions=True).attentions[0]))
        thread.start(), thread.join()
        raise ZeroDivisionError
    assert not seen[0][..., 3].any() and torch.equal(model(**inputs).logits, before)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"keys": [-13]}, ValueError, "position -13, but the input has only 12"),
        ({"keys": torch.ones(3, N, dtype=torch.bool)}, ValueError, "for 3 sequences, but the input has 2"),
        ({"keys": torch.ones(2, N, dtype=torch.long)}, ValueError, r"call \.bool\(\)"),
        ({"queries": torch.ones(2, 1, N, dtype=torch.bool)}, ValueError, r"`queries` must be.*\[2, 1, 12\]"),
        ({"keys": [0.5]}, TypeError, "list of positions"),
        ({"keys": "France"}, TypeError, "list of positions"),
        ({"keys": slice(None, None, -1)}, ValueError, "step must be positive"),
        ({"keys": slice(0.5, None)}, TypeError, "whole numbers"),
        ({"heads": [4]}, ValueError, "head 4 of a layer that has 4"),
        ({"heads": [(0, 1)], "layers": [0]}, TypeError, "pairs with no `layers`"),
        ({"layers": [2]}, KeyError, "no attention in layer 2"),
        ({"bias": torch.zeros(2, N, N)}, ValueError, r"\[N\] or \[B, N\]"),
        ({"bias": torch.zeros(3, N)}, ValueError, "for 3 sequences"),
        ({"bias": math.inf}, ValueError, "finite or -inf"),
        ({"bias": torch.tensor([math.nan])}, ValueError, "finite or -inf"),
        ({"bias": None}, TypeError, "must be a number"),
    ],
    ids=str,
)
def test_bad_options(options, error, message):
    model = small()
    with pytest.raises(error, match=message), hfa.edit(model, **options):
        model(**batch(N))


def test_a_model_that_would_ignore_the_edit_is_refused():
    with pytest.raises(ValueError, match="flash_scores"), hfa.edit(small("llama", "flex_attention"), keys=[0]):
        pass

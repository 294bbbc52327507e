"""Models with attention code of their own, and patches to a model's file."""

import copy
import functools
import importlib
import pickle
import sys
import types

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, LongformerConfig, SamVisionConfig, SamVisionModel, YosoConfig
from transformers.models.llama import modeling_llama

import hf_attn_scores as hfa
from hf_attn_scores.modules.entries import is_watched

from ..support.models import assert_same_maps, batch, config_of, generate, held_bytes, pair, small
from ..support.oracle import assert_close
from ..support.sizes import LargestTensor

REMOTE_CODE = """
import torch
from transformers import AutoModel, LlamaModel, PreTrainedConfig, PreTrainedModel

class Config(PreTrainedConfig):
    sub_configs = {{"text_config": PreTrainedConfig}}

class VisionAttn(torch.nn.Module):
    pass

class Tower(PreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.attention = VisionAttn()

class Composite(PreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.llama = {llama}
        self.tower = Tower(config)
"""
PASSED_ON = "AutoModel.from_config(config.text_config, attn_implementation=config._attn_implementation)"


@pytest.fixture
def remote_code(tmp_path, monkeypatch):
    def load(llama):
        (tmp_path / "remote_code.py").write_text(REMOTE_CODE.format(llama=llama))
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("remote_code")

    yield load
    del sys.modules["remote_code"]


@pytest.mark.parametrize("when", ["built", "switched"])
@pytest.mark.parametrize("llama", [PASSED_ON, "LlamaModel(config.text_config)", "LlamaModel(config)"])
def test_a_stock_llama_beside_a_tower_of_remote_code_has_lazy_maps(remote_code, llama, when):
    file, name = remote_code(llama), "flash_scores" if when == "built" else "eager"
    config = file.Config(text_config=config_of("llama")) if "text_config" in llama else config_of("llama")
    config._attn_implementation = name
    model = file.Composite(config)
    if when == "switched":
        model.set_attn_implementation("flash_scores")
    assert not any(map(is_watched, model.llama.modules()))
    ours = model.llama(**batch(padding=0), output_attentions=True).attentions
    model.llama.set_attn_implementation("eager")
    assert_same_maps(ours, model.llama(**batch(padding=0), output_attentions=True).attentions)


def test_remote_code_that_reads_the_name_from_a_shared_config_is_told_eager_and_has_lazy_maps(remote_code):
    file = remote_code("{'eager': LlamaModel}[config._attn_implementation](config)")
    model = file.Composite(config_of("llama", attn_implementation="flash_scores"))
    assert model.config._attn_implementation == "eager"
    assert isinstance(model.llama(**batch(), output_attentions=True).attentions[0], hfa.AttentionMap)


def test_remote_code_that_was_asked_for_eager_gets_it_throughout(remote_code):
    file = remote_code(PASSED_ON)
    model = file.Composite(file.Config(text_config=config_of("llama"), attn_implementation="eager"))
    assert model.llama.config._attn_implementation == "eager"


@pytest.mark.parametrize(
    "changed",
    [
        lambda model: model,
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: get_peft_model(model, LoraConfig(target_modules=["query_key_value"])),
        lambda model: torch.compile(model, backend="eager"),
    ],
    ids=["as built", "copied", "pickled", "PEFT", "compiled"],
)
def test_a_model_with_attention_of_its_own_has_lazy_maps_that_equal_eagers_in_every_row(changed):
    model, eager = pair("bloom")
    ours, theirs = (each(**batch(), output_attentions=True) for each in (changed(model), eager))
    assert_close(ours.logits, theirs.logits, 1e-4)
    assert_same_maps(ours.attentions, theirs.attentions)
    assert type(theirs.attentions[0]) is torch.Tensor


def test_such_a_model_can_be_exported_and_compiled_whole():
    torch.compiler.reset()  # torch 2.10 would reuse the pieces of an earlier compilation
    model, eager = pair("bloom")
    expected, inputs = eager(**batch()).logits, batch() | {"use_cache": False}
    exported = torch.export.export(model, (), inputs).module()
    for each in (exported, torch.compile(model, backend="eager", fullgraph=True)):
        assert_close(each(**inputs).logits, expected, 1e-4)


def test_its_steps_of_generate_are_stitched_and_those_that_are_recorded_share_their_keys():
    model, eager = pair("bloom")
    with hfa.record(model, layers=[0]) as maps:
        generate(model, batch(200), steps=20)
    assert held_bytes(maps[0]) < 6 * held_bytes(maps[0][:1])
    ours, theirs = (hfa.stitch(generate(each, batch())) for each in (model, eager))
    assert_close(ours[1] + 0, theirs[1] + 0, 1e-5)


@pytest.mark.parametrize("kind", ["bloom", "mpt", "xglm"])
@pytest.mark.parametrize("padding", [0, 500])
@torch.no_grad()
def test_neither_its_mask_nor_its_scores_are_built(kind, padding):
    sizes = {"mpt": {"max_seq_len": 3000}, "xglm": {"ffn_dim": 32}}.get(kind, {})
    model, inputs = small(kind, **sizes), batch(3000, padding)
    with LargestTensor() as largest:
        attentions = model(**inputs, output_attentions=True).attentions
    assert largest.cells < 3000 * 300
    assert_close(attentions[1][:, :, -1].sum(-1), torch.ones(2, 4), 1e-4)


def test_sams_encoder_has_lazy_maps():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_dim": 16, "window_size": 3}
    config, image = SamVisionConfig(**sizes, image_size=96, global_attn_indexes=[1]), torch.randn(1, 3, 96, 96)
    model, eager = (
        SamVisionModel._from_config(copy.deepcopy(config), attn_implementation=n) for n in ("flash_scores", "eager")
    )
    for parameter in eager.parameters():
        parameter.data.normal_(0, 0.2 if parameter.dim() == 2 else 0.05)
    model.load_state_dict(eager.state_dict())
    ours, theirs = (each.eval()(image, output_attentions=True) for each in (model, eager))
    assert_close(ours.last_hidden_state, theirs.last_hidden_state, 1e-4)
    assert_same_maps(ours.attentions, theirs.attentions)


@pytest.mark.parametrize("config", [LongformerConfig(attention_window=4), YosoConfig()], ids=["longformer", "yoso"])
def test_attention_that_cannot_be_seen_warns_at_the_users_line(config):
    config.update({"hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 8, "vocab_size": 64})
    with pytest.warns(hfa.PerformanceWarning, match="No attention was seen in .*SelfAttention") as caught:
        AutoModel.from_config(config, attn_implementation="flash_scores")(**batch())
    assert caught[0].filename == __file__


def written_out_forward(self, hidden_states, position_embeddings, attention_mask=None, **_):
    """As pruning and steering methods replace it."""
    q, k, v = (
        each(hidden_states).unflatten(-1, (-1, 8)).transpose(1, 2) for each in (self.q_proj, self.k_proj, self.v_proj)
    )
    q, k = modeling_llama.apply_rotary_pos_emb(q, k, *position_embeddings)
    weights = (q @ k.repeat_interleave(2, 1).mT * self.scaling + attention_mask).softmax(-1)
    return self.o_proj((weights @ v.repeat_interleave(2, 1)).transpose(1, 2).flatten(2)), weights


@pytest.mark.parametrize("where", ["class", "instance"])
@torch.no_grad()
def test_a_forward_that_is_replaced_after_loading_has_lazy_maps(where, monkeypatch):
    model, inputs = small(), batch(2100, 0) | {"output_attentions": True}
    expected = model(**inputs)
    if where == "class":
        monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", written_out_forward)
    else:
        layer = model.model.layers[1].self_attn
        layer.forward = types.MethodType(written_out_forward, layer)
    with LargestTensor() as largest:
        output = model(**inputs)
    assert largest.cells < 2100 * 300
    assert_close(output.logits, expected.logits, 1e-4)
    assert_close(output.attentions[1][:, :, -1], expected.attentions[1][:, :, -1], 1e-5)


def test_a_user_s_subclass_keeps_flash_scores():
    class Mine(modeling_llama.LlamaForCausalLM):
        pass

    assert Mine(config_of("llama", attn_implementation="flash_scores")).config._attn_implementation == "flash_scores"


def halving(original):
    def replacement(*args, **kwargs):
        out, weights = original(*args, **kwargs)
        return out / 2, weights / 2

    return replacement


def boosting(original):
    def replacement(module, q, k, v, mask, scaling, **_):
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
        logits = q @ k.mT * scaling + (0 if mask is None else mask)
        logits[:, :, -1, 4:10] += 0.5 * logits[:, :, -1, 4:10].abs()
        return ((weights := logits.softmax(-1)) @ v).transpose(1, 2), weights

    return replacement


@pytest.mark.parametrize(
    "replace", [lambda f: functools.partial(halving(f)), lambda f: functools.wraps(f)(halving(f)), boosting]
)
@pytest.mark.parametrize(("kind", "padding"), [("llama", 3), ("gpt_oss", 0), ("bert", 0)])
@pytest.mark.parametrize("is_large", [False, True])
@torch.no_grad()
def test_a_replaced_eager_function_is_obeyed_and_gives_lazy_maps(
    monkeypatch, request, kind, padding, replace, is_large
):
    if is_large:
        request.getfixturevalue("nothing_is_small")
    (model, eager), inputs = pair(kind), batch(30, padding) | {"output_attentions": True}
    before, file = model(**inputs).logits, sys.modules[type(model).__module__]
    monkeypatch.setattr(file, "eager_attention_forward", replace(file.eager_attention_forward))
    ours, theirs = model(**inputs), eager(**inputs)
    assert_close(ours.logits, theirs.logits, 1e-4)
    assert_same_maps(ours.attentions, theirs.attentions)
    assert not torch.allclose(ours.logits, before)
    with hfa.edit(model, keys=[4]), hfa.record(model) as maps:
        model(**inputs)
    assert maps[1][0].shape == (2, 4, 30, 30) and maps[1][0][1, :, :, 4].max() == 0 < maps[1][0][1, :, :, 5].max()


def test_a_replacement_in_which_no_attention_is_seen_cannot_be_recorded(monkeypatch):
    monkeypatch.setattr(
        modeling_llama, "eager_attention_forward", lambda module, q, *_, **__: (q.transpose(1, 2), None)
    )
    with hfa.record(model := small()), pytest.raises(ValueError, match=r"has been replaced.*no attention was seen"):
        model(**batch())
    with pytest.warns(hfa.PerformanceWarning, match="No attention was seen in the function"):
        model(**batch())


@pytest.mark.parametrize("kind", ["bloom", "xglm"])
def test_rows_of_left_padding_are_eagers_in_fp16_and_in_their_gradient(kind):
    model, eager = pair(kind, **({"ffn_dim": 32} if kind == "xglm" else {}))
    gradients = (torch.autograd.grad(m(**batch()).logits.sin().sum(), list(m.parameters())) for m in (model, eager))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    ours, theirs = (each.half()(**batch(), output_attentions=True).attentions for each in (model, eager))
    assert_same_maps(ours, theirs, tolerance=5e-3)

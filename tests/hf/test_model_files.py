"""Models with attention code of their own, and patches to a model's file."""

import functools
import importlib
import sys
import warnings

import pytest
import torch
from transformers.models.llama import modeling_llama

import hf_attn_scores as hfa
from hf_attn_scores import errors

from ..support.models import assert_same_maps, batch, config_of, pair, small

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
    with pytest.warns(hfa.PerformanceWarning, match="computes attention in its own code"):
        model = file.Composite(config)
        if when == "switched":
            model.set_attn_implementation("flash_scores")
    ours = model.llama(**batch(padding=0), output_attentions=True).attentions
    model.llama.set_attn_implementation("eager")
    assert_same_maps(ours, model.llama(**batch(padding=0), output_attentions=True).attentions)


def test_remote_code_that_reads_the_name_from_a_shared_config_keeps_eager(remote_code):
    file = remote_code("{'eager': LlamaModel}[config._attn_implementation](config)")
    with pytest.warns(hfa.PerformanceWarning, match="computes attention in its own code"):
        model = file.Composite(config_of("llama", attn_implementation="flash_scores"))
    assert model.config._attn_implementation == "eager"


def test_remote_code_that_was_asked_for_eager_gets_it_throughout(remote_code):
    file = remote_code(PASSED_ON)
    model = file.Composite(file.Config(text_config=config_of("llama"), attn_implementation="eager"))
    assert model.llama.config._attn_implementation == "eager"


def test_a_model_with_attention_of_its_own_gets_one_message_at_the_user_s_line():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = small("bloom")
    (warning,) = (each for each in caught if each.category is hfa.PerformanceWarning)
    assert "BloomForCausalLM computes attention in its own code" in str(warning.message)
    assert warning.filename.endswith("tests/support/models.py") and model.config._attn_implementation == "eager"


def test_a_user_s_subclass_keeps_flash_scores():
    class Mine(modeling_llama.LlamaForCausalLM):
        pass

    assert Mine(config_of("llama", attn_implementation="flash_scores")).config._attn_implementation == "flash_scores"


def halving(original):
    def replacement(*args, **kwargs):
        out, weights = original(*args, **kwargs)
        return out / 2, weights / 2

    return replacement


@pytest.mark.parametrize(
    "replace", [lambda original: functools.partial(halving(original)), lambda f: functools.wraps(f)(halving(f))]
)
@pytest.mark.parametrize(("kind", "padding"), [("llama", 3), ("gpt_oss", 0), ("bert", 0)])
@torch.no_grad()
def test_a_replaced_eager_function_runs_with_one_warning(monkeypatch, kind, padding, replace):
    (model, eager), inputs = pair(kind), batch(padding=padding) | {"output_attentions": True}
    errors._already_said.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        before = model(**inputs).logits
        assert not caught
        file = sys.modules[type(model).__module__]
        monkeypatch.setattr(file, "eager_attention_forward", replace(file.eager_attention_forward))
        model(**inputs)
        ours, theirs = model(**inputs), eager(**inputs)
    assert torch.equal(ours.logits, theirs.logits) and torch.equal(ours.attentions[1], theirs.attentions[1])
    assert not torch.allclose(ours.logits, before)
    for block in (hfa.edit(model, keys=[4]), hfa.record(model, hfa.entropy)):
        with block, pytest.raises(ValueError, match="has been replaced"):
            model(**inputs)
    (warning,) = caught
    assert "eager_attention_forward has been replaced" in str(warning.message)
    assert warning.filename == __file__

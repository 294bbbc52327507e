"""A canary for each private name of Transformers that we use, and proof that other implementations are untouched."""

import inspect
import subprocess
import sys

import pytest
import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig, masking_utils
from transformers.models.llama import modeling_llama
from transformers.trainer_pt_utils import nested_concat
from transformers.utils.generic import is_flash_attention_requested

from hf_attn_scores.hf import compat, readers
from hf_attn_scores.hf.masks import intervals

from ..support.models import batch, config_of, small


def test_only_our_name_stops_counting_as_flash_attention():
    config = config_of("llama", attn_implementation="flash_scores")
    assert not is_flash_attention_requested(config)
    assert not is_flash_attention_requested(requested_attention_implementation="flash_scores")
    assert is_flash_attention_requested(config_of("llama", attn_implementation="flash_attention_2"))
    assert is_flash_attention_requested(None, "flash_attention_3", version=3)
    assert not is_flash_attention_requested(None, "flash_attention_3", 2)
    with pytest.raises(ValueError, match="ambiguous"):
        is_flash_attention_requested(config_of("llama"), "sdpa")


def test_other_implementations_still_refuse_attentions_in_the_config():
    config = small("llama", "sdpa").config
    with pytest.raises(ValueError, match="set it to 'eager'"):
        config.output_attentions = True
    config._output_attentions = True
    with pytest.raises(ValueError, match="set it to 'eager'"):
        config.validate_output_attentions()


def test_other_implementations_are_chosen_and_run_as_before():
    assert small("llama", None).config._attn_implementation == "sdpa"
    assert type(small("llama", "eager")(**batch(), output_attentions=True).attentions[0]) is torch.Tensor
    assert nested_concat(torch.ones(1, 1), torch.ones(1, 2)).tolist() == [[1, -100], [1, 1]]
    assert vars(masking_utils.sliding_window_overlay(3)) == {}


def test_config_classes_can_still_be_defined():
    from huggingface_hub.dataclasses import strict

    @strict
    class Later(PreTrainedConfig):
        pass

    assert Later(attn_implementation="flash_scores", output_attentions=True).output_attentions


def test_the_collector_and_its_hook_are_where_we_look():
    model, seen = small(), []
    attention = model.model.layers[0].self_attn
    attention.register_forward_pre_hook(lambda *_: seen.append(compat.is_collecting_attentions()))
    model(**batch(), output_attentions=True)
    model(**batch())
    assert [*seen, compat.is_collecting_attentions()] == [True, False, None]
    assert attention._forward_hooks and not readers.has_hooks(attention)
    assert compat.implementation_of(attention) == "flash_scores"


def test_the_prompt_of_a_running_generate_is_where_we_look():
    model, seen = small(), []

    def look(*_):
        frames = [each.frame for each in inspect.stack(0)]
        run = compat.generation_in(next(frame for frame in frames if frame.f_code is compat.GENERATE))
        is_prefill = any(frame.f_code is compat.PREFILL for frame in frames)
        seen.append((run.model, run.prompts, run.prompt_length, run.reads_prompt_at_once, is_prefill))

    model.register_forward_hook(look)
    model.generate(torch.ones(2, 5, dtype=torch.long), max_new_tokens=2, min_new_tokens=2, num_beams=3)
    assert seen == [(model, 2, 5, True, True), (model, 2, 5, True, False)]
    for option in ("prompt_lookup_num_tokens", "prefill_chunk_size"):
        model.generate(torch.ones(1, 5, dtype=torch.long), max_new_tokens=1, **{option: 2})
        assert seen[-1][:4] == (model, 1, 5, False)


def test_routing_is_recognised():
    assert compat.file_routes_attention(modeling_llama) and compat.routes_attention(
        modeling_llama.LlamaAttention.forward
    )
    assert not compat.routes_attention(modeling_llama.LlamaMLP.forward)


def test_every_mask_closure_of_this_release_is_recognised():
    present = {kind for kind in compat.MASK_KINDS if hasattr(masking_utils, kind)}
    assert {kind for _, kind in compat._CLOSURE_CODES} == present >= set(list(compat.MASK_KINDS)[:-1])


def test_a_closure_that_changed_its_meaning_is_caught(monkeypatch):
    original = masking_utils.sliding_window_overlay

    def one_wider(sliding_window):
        return lambda b, h, q, kv: original(sliding_window + 1)(b, h, q, kv)

    monkeypatch.setattr(masking_utils, "sliding_window_overlay", one_wider)
    monkeypatch.setattr(
        compat, "recognise_mask", lambda f: ("sliding_window_overlay", [2]) if f.__name__ == "<lambda>" else (None, [])
    )
    with pytest.raises(ImportError, match=r"changed the meaning of masking_utils\.sliding_window_overlay"):
        intervals.check_known_closures()


FIRST_IMPORT = """
import torch, transformers, transformers.utils.output_capturing as capturing
sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1)
config = transformers.MistralConfig(**sizes, sliding_window=2, attn_implementation="sdpa")
model, ids = torch.compile(transformers.MistralModel(config), fullgraph=True, backend="eager"), torch.arange(5)[None]
before, collector = model(ids).last_hidden_state, vars(capturing).pop("_active_collector")
try:
    import hf_attn_scores
except ImportError as error:
    print(error)
capturing._active_collector = collector
import hf_attn_scores
print("unchanged:", torch.equal(model(ids).last_hidden_state, before))
"""


@pytest.fixture(scope="module")
def first_import():
    """One process serves both tests, since starting it takes most of their time."""
    return subprocess.run([sys.executable, "-c", FIRST_IMPORT], stdout=subprocess.PIPE, text=True).stdout


def test_a_name_that_moved_gives_a_message_with_the_versions(first_import):
    assert f"transformers {transformers.__version__} has no utils.output_capturing._active_collector" in first_import
    assert compat.TESTED_VERSIONS in first_import


def test_a_model_that_was_compiled_before_the_import_runs_as_before(first_import):
    assert "unchanged: True" in first_import


def test_continuous_batching_is_refused():
    with pytest.raises(ValueError, match="flash_scores is not supported for continuous batching"):
        small().init_continuous_batching()


def test_whisper_s_config_can_be_switched_outside_generate():
    from hf_attn_scores.hf import whisper

    whisper.keep_flash_scores_for_timestamps()
    config = AutoConfig.for_model("whisper", attn_implementation="flash_scores")
    config._attn_implementation = "eager"
    assert config._attn_implementation == "eager"

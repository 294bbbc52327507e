"""generate's steps against eager's, and stitched maps against one pass over the whole sequence."""

import copy
import itertools

import peft
import pytest
import torch
from transformers import DynamicCache

import hf_attn_scores as hfa

from ..support.models import assert_same_maps, batch, build, generate, held_bytes, pair, small
from ..support.oracle import assert_close
from ..zoo.shrinking import small_config

MODES = {
    "greedy": {},
    "static": {"cache_implementation": "static"},
    "no cache": {"use_cache": False},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
}


def whole_pass(eager, output, prompt_mask):
    tokens = output.sequences[:, :-1]
    mask = torch.ones_like(tokens)
    mask[:, : prompt_mask.shape[1]] = prompt_mask.repeat_interleave(len(tokens) // len(prompt_mask), 0)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return eager(tokens, attention_mask=mask, position_ids=positions, output_attentions=True).attentions, mask


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "gpt2"])
def test_steps_match_eager_and_stitch_to_absolute_positions(kind, mode):
    (model, eager), inputs = pair(kind), batch(7, padding=2)
    ours, expected = (generate(each, inputs, 6, **MODES[mode]) for each in (model, eager))
    assert torch.equal(ours.sequences, expected.sequences)
    for step, eager_step in zip(ours.attentions, expected.attentions, strict=True):
        real = torch.arange(step[0].shape[2]).expand(len(step[0]), -1) >= (2 if step[0].shape[2] > 1 else 0)
        assert_same_maps(step, eager_step, real)
    reference, real = whole_pass(eager, ours, inputs["attention_mask"])
    assert_same_maps(hfa.stitch(ours), reference, real)
    for plain, dense in zip(hfa.stitch(expected), reference, strict=True):
        assert_close(plain.transpose(1, 2)[real.bool()], dense.transpose(1, 2)[real.bool()])


@pytest.mark.parametrize("mode", ["greedy", "static"])
@pytest.mark.parametrize("prompt", [3, 4, 5])
def test_a_window_of_4_lands_on_absolute_positions(prompt, mode):
    (model, eager), inputs = pair("mistral"), batch(prompt, padding=0)
    output = generate(model, inputs, 4, **MODES[mode])
    assert_same_maps(hfa.stitch(output), whole_pass(eager, output, inputs["attention_mask"])[0])


def test_a_window_in_a_cache_that_also_holds_convolution_states():
    model, eager = (build(small_config("inkling_text", 2), name) for name in ("flash_scores", "eager"))
    inputs = batch(4, padding=0)
    output = generate(model, inputs, 6, min_new_tokens=6)
    assert output.attentions[-1][0].shape[3] == 6
    assert_same_maps(hfa.stitch(output), whole_pass(eager, output, inputs["attention_mask"])[0])


def test_readouts_and_files_work_on_a_stitched_map(tmp_path):
    model, inputs = small("gpt_oss"), batch(20, padding=0)
    output = generate(model, inputs, 5)
    hfa.save(hfa.stitch(output), tmp_path / "a")
    for stitched, whole in zip(hfa.load(tmp_path / "a"), whole_pass(model, output, inputs["attention_mask"])[0]):
        for readout in (hfa.entropy, hfa.max_logit, hfa.sink_mass, lambda a: a.sum(-2), lambda a: hfa.pool(a, 5)):
            assert_close(readout(stitched), readout(whole))


def test_rows_after_the_end_of_a_beam_are_zero():
    (model, eager), inputs = pair(), batch(7, padding=0)
    end = generate(model, inputs, 6, num_beams=3).sequences[0, 8].item()
    output = generate(model, inputs, 6, num_beams=3, num_return_sequences=3, eos_token_id=end, length_penalty=0.0)
    alive = torch.cat([torch.ones(6, 6, dtype=torch.bool), output.beam_indices >= 0], dim=1)
    assert not alive.all()
    reference = whole_pass(eager, output, inputs["attention_mask"])[0]
    assert_same_maps(hfa.stitch(output), [a * alive[:, None, :, None] for a in reference])


def test_steps_that_were_cut_to_one_beam_each_are_refused():
    output = generate(small(), batch(7, padding=0), 4, num_beams=3)
    output["attentions"] = [[each[:2] for each in step] for step in output.attentions]
    with pytest.raises(ValueError, match="fewer beams"):
        hfa.stitch(output)


def test_an_encoder_decoder():
    (model, eager), inputs = pair("t5"), batch(side="right")
    ours, expected = (generate(each, inputs, 5) for each in (model, eager))
    for step, eager_step in zip(ours.cross_attentions, expected.cross_attentions, strict=True):
        assert_same_maps(step, eager_step)
    whole = eager(**inputs, decoder_input_ids=ours.sequences[:, :-1], output_attentions=True)
    assert_same_maps(hfa.stitch(ours), whole.decoder_attentions)
    assert_same_maps(ours.encoder_attentions, whole.encoder_attentions)


def test_a_prompt_given_as_embeddings():
    model, inputs = small(), batch(padding=0)
    embedded = {"inputs_embeds": model.get_input_embeddings()(inputs["input_ids"])}
    output = generate(model, embedded)
    model(output.sequences[:, -1:], past_key_values=output.past_key_values)  # the cache may go on
    assert_same_maps(hfa.stitch(output), [a.dense() for a in hfa.stitch(generate(model, inputs))])


@pytest.mark.parametrize("implementation", ["flash_scores", "eager"])
@pytest.mark.parametrize(
    ("way", "reason"),
    [
        ("chunks", "prefill_chunk_size"),
        ("cache", "cache that was passed in"),
        ("assistant", "assisted"),
        ("none", "no attentions"),
    ],
)
def test_stitch_says_why_when_rows_are_missing_or_garbled(implementation, way, reason):
    model, inputs = small("llama", implementation), {"input_ids": batch()["input_ids"][1:]}
    options = {
        "chunks": lambda: {"prefill_chunk_size": 5},
        "cache": lambda: {"past_key_values": model(inputs["input_ids"][:, :8]).past_key_values},
        "assistant": lambda: {"assistant_model": small("llama", implementation)},
        "none": lambda: {"output_attentions": False},
    }
    output = generate(model, inputs, 6, **options[way]())
    with pytest.raises(ValueError, match=reason):
        hfa.stitch(output)


def keep_keys(layer, kept):
    """Drops a cache layer's other keys. A static one keeps its size, and moves them to the front."""
    if not layer.is_compileable:
        layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
        return
    for stored in (layer.keys, layer.values):
        stored[:, :, : len(kept)] = stored[:, :, kept]
    layer.cumulative_length.fill_(len(kept))


# Each is given the cache's layers after every forward pass, and the number of that pass.
LOSSES = {
    "cut after the prompt": lambda layers, step: step or [keep_keys(x, [0, 1, 2, 3, 16, 17, 18, 19]) for x in layers],
    "cropped midway": lambda layers, step: step != 2 or [keep_keys(x, list(range(19))) for x in layers],
    "held to a budget": lambda layers, step: [keep_keys(x, [0, 6, 7] if step == 0 else [0, 2, 3]) for x in layers],
}


def generate_while_losing_keys(model, lose, **options):
    steps = itertools.count()
    hook = model.register_forward_hook(lambda _, args, out: lose(out.past_key_values.layers, next(steps)) and None)
    with hook:
        return generate(model, {"input_ids": batch(20)["input_ids"][1:]}, 5, **options)


@pytest.mark.parametrize("implementation", ["flash_scores", "eager"])
@pytest.mark.parametrize("mode", ["greedy", "static"])
@pytest.mark.parametrize("loss", LOSSES)
def test_stitch_refuses_a_cache_that_lost_keys(loss, mode, implementation):
    output = generate_while_losing_keys(small("llama", implementation), LOSSES[loss], **MODES[mode])
    for given in (output, {name: output[name] for name in ("sequences", "attentions")}):
        with pytest.raises(ValueError, match="Layer 0's cache lost keys"):
            hfa.stitch(given)


@pytest.mark.parametrize(
    ("layer", "lose"),
    [
        (1, lambda layers, step: keep_keys(layers[1], [0, -2, -1])),  # as many as its neighbour's window holds
        (0, lambda layers, step: step != 1 or keep_keys(layers[0], [0, 2])),
    ],
)
def test_a_sliding_window_does_not_hide_pruning(layer, lose):
    with pytest.raises(ValueError, match=f"Layer {layer}'s cache lost keys"):
        hfa.stitch(generate_while_losing_keys(small("gemma2"), lose))


@pytest.mark.parametrize("mode", ["greedy", "static"])
def test_stitch_needs_no_cache_after_a_long_prompt_and_ignores_its_later_use(mode):
    (model, eager), inputs = pair("gemma2"), batch(7, padding=0)
    output = generate(model, inputs, **MODES[mode])
    expected = whole_pass(eager, output, inputs["attention_mask"])[0]
    assert_same_maps(hfa.stitch({name: output[name] for name in ("sequences", "attentions")}), expected)
    keep_keys(output.past_key_values.layers[1], [0, 1])
    assert_same_maps(hfa.stitch(output), expected)


@pytest.mark.parametrize(
    ("method", "cause"),
    [(peft.PromptTuningConfig, "read 3 positions .* prompt tuning"), (peft.PrefixTuningConfig, "prefix tuning")],
)
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_stitch_names_virtual_tokens_as_the_cause(method, cause):
    model = peft.get_peft_model(small(), method(task_type="CAUSAL_LM", num_virtual_tokens=3))
    with pytest.raises(ValueError, match=cause):
        hfa.stitch(generate(model, batch(padding=0)))


@pytest.mark.parametrize("mode", ["greedy", "static"])
def test_after_4096_tokens_a_step_keeps_under_a_tenth_of_eager_s_bytes(mode):
    model, inputs = small(head_dim=64), {"input_ids": batch(4096)["input_ids"][1:]}
    prompt_alone = held_bytes(generate(model, inputs, 1).attentions[0])
    steps = generate(model, inputs, 41, **MODES[mode]).attentions
    kept = held_bytes(a for step in steps for a in step) - prompt_alone
    assert 0 < kept <= sum(a.numel() * 4 for step in steps[1:] for a in step) / 10


def test_beams_keep_dense_rows_rather_than_a_copy_of_the_keys_each():
    steps = generate(small(head_dim=64), batch(500, padding=0), 8, num_beams=3).attentions
    later = [a for step in steps[3:] for a in step]
    shared = held_bytes(steps[0])
    assert held_bytes([*steps[0], *later]) - shared < 1.1 * sum(a.numel() * 4 for a in later)


def samples_from_one_prefix(implementation):
    model, prefix = small("llama", implementation, head_dim=64), batch(600, padding=0)["input_ids"][:1]
    with torch.no_grad():
        cache = model(prefix[:, :-1]).past_key_values
    options = {"do_sample": True, "top_k": 0, "temperature": 50.0}
    torch.manual_seed(0)
    return [
        generate(model, {"input_ids": prefix}, 40, past_key_values=copy.deepcopy(cache), **options) for _ in range(3)
    ]


def test_samples_from_copies_of_one_cache_share_its_keys(tmp_path):
    ours, eager = (
        [[a for step in each.attentions for a in step] for each in samples_from_one_prefix(name)]
        for name in ("flash_scores", "eager")
    )
    added = held_bytes([*ours[0], *ours[1], *ours[2]]) - held_bytes(ours[0])
    assert added < 2 * 0.5 * held_bytes(ours[0])  # the first holds the prefix's keys
    hfa.save(ours, tmp_path / "samples.safetensors")
    for maps in (ours, hfa.load(tmp_path / "samples.safetensors")):
        for a, p in zip(maps[2][::7], eager[2][::7], strict=True):
            torch.testing.assert_close(a.dense(), p)
            torch.testing.assert_close(hfa.entropy(a), hfa.entropy(p))


def test_steps_stay_right_when_the_cache_is_cropped_and_grows_again():
    runs = []
    for model in pair():
        cache, steps = DynamicCache(config=model.config), []
        for tokens in ([5, 6, 7, 8], [9], [10], None, [11], [12, 13], [14]):
            if tokens is None:
                cache.crop(-3)
                continue
            with torch.no_grad():
                steps += model(torch.tensor([tokens]), past_key_values=cache, output_attentions=True).attentions
        runs.append(steps)
    assert_same_maps(*runs)


def test_a_static_cache_generates_through_one_compiled_graph():
    (model, eager), inputs = pair("gemma2"), batch(7, padding=2)
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    ours = generate(model, inputs, output_attentions=False, cache_implementation="static", output_logits=True)
    assert_close(torch.stack(ours.logits), torch.stack(generate(eager, inputs, output_logits=True).logits))

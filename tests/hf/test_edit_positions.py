"""An edit reaches the token that was named, whatever the cache or the model puts around it, or it is refused."""

import contextlib
import copy
import gc

import peft
import pytest
import torch
from torch.distributed._composable import checkpoint as checkpoint_through_hooks
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForImageTextToText, DynamicCache

import hf_attn_scores as hfa
from hf_attn_scores.hf import layer_state

from ..support.models import VOCABULARY, batch, build, generate, small
from ..support.oracle import assert_close
from ..zoo.shrinking import small_config

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Position ids are not supported")
N = 12
IDS = batch(N)["input_ids"][1:]
INPUTS = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}


def hidden(attention):
    return (attention[0, :, -1].amax(0) == 0).nonzero().flatten().tolist()


def hidden_in_each_step(model, inputs, **options):
    with hfa.record(model, hidden, layers=[0]) as seen:
        generate(model, inputs, 3, **options)
    return seen[0]


@torch.no_grad()
@pytest.mark.parametrize(
    ("given", "way"),
    [("all ids", {}), ("new ids", {}), ("new ids", {"prefill_chunk_size": 4}), ("embeddings", {})],
    ids=str,
)
def test_negative_positions_count_a_cache_that_is_passed_in(given, way):
    model = small()
    if given == "embeddings":
        inputs = {"inputs_embeds": model.get_input_embeddings()(IDS)}
    else:
        inputs = {"input_ids": IDS[:, 6:] if given == "new ids" else IDS}
    inputs |= {"attention_mask": torch.ones_like(IDS), "past_key_values": model(IDS[:, :6]).past_key_values}
    with hfa.edit(model, keys=[-2]):
        assert hidden_in_each_step(model, inputs, **way)[-2:] == [[N - 2]] * 2


@torch.no_grad()
def test_each_turn_of_a_chat_on_one_cache_has_its_own_end():
    model, cache = small(), DynamicCache()
    with hfa.edit(model, keys=[-1]):
        first = generate(model, INPUTS, 3, past_key_values=cache)
        longer = torch.cat([first.sequences, IDS[:, :4]], 1)
        second = generate(model, {"input_ids": longer}, 3, past_key_values=cache)
    assert [hidden(each.attentions[-1][0]) for each in (first, second)] == [[N - 1], [N + 6]]


@torch.no_grad()
@pytest.mark.parametrize("method", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_negative_positions_count_virtual_tokens(method):
    model = peft.get_peft_model(small(), method(task_type="CAUSAL_LM", num_virtual_tokens=4)).eval()
    with hfa.edit(model, keys=[-2]):
        assert hidden(model(**INPUTS, output_attentions=True).attentions[0]) == [N + 2]
        assert hidden_in_each_step(model, INPUTS) == [[N + 2]] * 3
        with model.disable_adapter():
            assert hidden_in_each_step(model, INPUTS) == [[N - 2]] * 3


@torch.no_grad()
def test_the_unconditional_passes_of_guidance_are_a_sequence_of_their_own():
    model = small()
    with hfa.edit(model, keys=[-2]):
        steps = hidden_in_each_step(model, INPUTS, guidance_scale=2.0, negative_prompt_ids=IDS[:, :5])
    assert steps == [[N - 2], [3]] * 3


def test_a_custom_generate_from_a_folder_is_a_loop_of_ones_own(monkeypatch):
    def two_steps(model, input_ids, **_):
        return hidden(model(input_ids[:, :1], past_key_values=model(input_ids).past_key_values, **asking).attentions[0])

    model, asking = small(), {"output_attentions": True}
    monkeypatch.setattr(model, "load_custom_generate", lambda *args, **kwargs: two_steps)
    with hfa.edit(model, keys=[-2]):
        assert model.generate(input_ids=IDS, custom_generate="a folder") == [N - 2]


@torch.no_grad()
@pytest.mark.parametrize("way", [{}, {"use_cache": False}], ids=str)
def test_keys_that_follow_the_window_are_not_taken_for_tokens(way):
    model = build(small_config("deepseek_v4", 4, sliding_window=16))
    ids = torch.randint(3, VOCABULARY, (1, 140), generator=torch.Generator().manual_seed(0))
    plain = generate(model, {"input_ids": ids}, 2, min_new_tokens=2, **way).attentions[1][0]
    with hfa.edit(model, keys=[132], layers=[0]):
        edited = generate(model, {"input_ids": ids}, 2, min_new_tokens=2, **way).attentions[1][0]
    window = range(141) if way else range(141 - 16, 141)
    assert edited.shape[3] > len(window) and set(hidden(edited)) - set(hidden(plain)) == {window.index(132)}
    with hfa.edit(model, keys=slice(0, None), layers=[0]):
        row = generate(model, {"input_ids": ids}, 2, min_new_tokens=2, **way).attentions[1][0][0, :, -1]
    assert not row[:, : len(window)].any() and row[:, len(window)].all()


@torch.no_grad()
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_mask_of_ones_own_leaves_the_cache_to_tell_the_positions(kind):
    model = small(kind)
    cache = model(IDS[:, :-1]).past_key_values
    keys = N if kind == "llama" else 4
    with hfa.edit(model, keys=[N - 3]):
        step = model(IDS[:, -1:], torch.zeros(1, 1, 1, keys), past_key_values=cache, output_attentions=True)
    assert hidden(step.attentions[0]) == [keys - 3]


def keep_keys(layer, kept):
    layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]


@torch.no_grad()
def test_in_a_cache_that_was_pruned_beforehand_each_layer_counts_its_own_columns():
    model = small()
    cache = model(IDS[:, :-1]).past_key_values
    keep_keys(cache.layers[1], [0, 2, 4, 6, 8])
    with hfa.edit(model, keys=[3]):
        step = model(IDS[:, -1:], past_key_values=cache, output_attentions=True)
    assert [hidden(each) for each in step.attentions] == [[3], [3]]


@torch.no_grad()
def test_a_key_whose_token_is_unknown_is_refused_unless_no_key_is_named():
    model = small("mistral")
    cache = model(IDS[:, :-1]).past_key_values
    keep_keys(cache.layers[1], [0])
    with hfa.edit(model, keys=[9]), pytest.raises(ValueError, match="which token each key of MistralAttention is"):
        model(IDS[:, -1:], past_key_values=copy.deepcopy(cache))
    with hfa.edit(model, heads=[1]):
        assert not model(IDS[:, -1:], past_key_values=cache, output_attentions=True).attentions[1][0, 1].any()


@pytest.mark.parametrize("kept", [[0, 1, -2, -1], list(range(1 - N, 0))], ids=["cut", "one at each step"])
def test_a_cache_that_loses_keys_during_generate_is_refused(kept):
    model = small()
    model.register_forward_hook(lambda _, args, out: [keep_keys(x, kept) for x in out.past_key_values.layers] and None)
    with hfa.edit(model, keys=[3]), pytest.raises(ValueError, match="lost keys during generate"):
        generate(model, INPUTS)


@pytest.mark.parametrize(
    "options",
    [
        {"keys": (torch.arange(N) == 7).long()},
        {"keys": (torch.arange(N) == 7).byte().numpy()},
        {"queries": [1] * N},
        {"heads": [1, 1, 0, 1]},
        {"layers": torch.tensor([0, 0, 1])},
    ],
    ids=str,
)
def test_a_mask_of_0_and_1_is_not_read_as_numbers(options):
    with pytest.raises(ValueError, match="looks like a mask"), hfa.edit(small(), **options):
        pass


@pytest.mark.parametrize("layers", [[True], True, torch.tensor([False, True]), [torch.tensor(True)]], ids=str)
def test_true_is_no_layer(layers):
    for block in (hfa.edit(small(), layers=layers), hfa.record(small(), hfa.entropy, layers)):
        with pytest.raises(TypeError, match=r"whole numbers, not (True|False|tensor)"), block:
            pass


class OwnCheckpoint(torch.autograd.Function):
    """As DeepSpeed and Unsloth write it."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(self, function, states):
        self.function, self.states = function, states.detach()
        return function(states)

    @staticmethod
    def backward(self, grad):
        with torch.enable_grad():
            self.function(states := self.states.requires_grad_()).backward(grad)
        return None, states.grad


CHECKPOINTS = {
    "reentrant": lambda function, states: checkpoint(function, states, use_reentrant=True),
    "not reentrant": lambda function, states: checkpoint(function, states, use_reentrant=False),
    "nested": lambda function, states: checkpoint(checkpoint_inside, function, states, use_reentrant=False),
    "a function": OwnCheckpoint.apply,
}


def checkpoint_inside(function, states):
    return checkpoint(function, states.sin() * 0 + states, use_reentrant=False)


def checkpointed(way):
    model = small().train()
    model.config.use_cache = False
    if way in ("Transformers", "Transformers, reentrant"):
        model.gradient_checkpointing_enable({"use_reentrant": "reentrant" in way})
    for layer in model.model.layers if way in CHECKPOINTS else ():
        layer.forward = lambda states, run=layer.forward, **named: CHECKPOINTS[way](lambda x: run(x, **named), states)
    for layer in model.model.layers if way == "hooks" else ():
        checkpoint_through_hooks(layer)
    return model


def gradients_of_three_losses(model, backward_is_inside):
    loss = model(IDS, labels=IDS).loss
    with hfa.edit(model, keys=[2], bias=1.5):
        loss = loss + 2 * model(IDS, labels=IDS).loss
    with hfa.edit(model, keys=[3, -4], queries=slice(5, None)), contextlib.ExitStack() as ending:
        loss = loss + 3 * model(IDS, labels=IDS).loss
        if backward_is_inside:
            ending.callback(loss.backward)
    if not backward_is_inside:
        loss.backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("backward_is_inside", [True, False])
@pytest.mark.parametrize("way", ["Transformers", "Transformers, reentrant", "hooks", *CHECKPOINTS])
def test_a_checkpoint_repeats_the_edits_of_its_own_forward_pass(way, backward_is_inside):
    expected = gradients_of_three_losses(checkpointed(None), backward_is_inside)
    assert_close(gradients_of_three_losses(checkpointed(way), backward_is_inside), expected, 1e-4)


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_a_block_inside_a_checkpoint_counts_once(is_reentrant):
    model, states = small(), torch.randn(1, N, 32, requires_grad=True)

    def edited(states):
        with hfa.edit(model, keys=[2], bias=1.5):
            return model(inputs_embeds=states, use_cache=False).logits.square().mean()

    checkpoint(edited, states, use_reentrant=is_reentrant).backward()
    assert_close(states.grad, torch.autograd.grad(edited(states), states)[0])


@pytest.mark.parametrize("way", ["Transformers", "Transformers, reentrant"])
def test_what_a_checkpoint_needs_for_its_edit_cannot_be_changed_before_the_backward_pass(way):
    model, bias = checkpointed(way), torch.ones(N)
    with hfa.edit(model, bias=bias):
        loss, other = (model(IDS, labels=IDS).loss for _ in range(2))
    with pytest.raises(ValueError, match="a checkpoint has yet to repeat"):
        model.set_attn_implementation("sdpa")
    loss.backward()
    bias[3] = 5
    with pytest.raises(RuntimeError, match="changed in place"):
        other.backward()
    del other
    gc.collect()
    model.set_attn_implementation("sdpa")


def test_a_checkpoint_that_makes_its_own_cache_finds_it_again():
    model, states = small(), torch.randn(1, 4, 32, requires_grad=True)

    def after_a_prefix(states):
        cache = model(IDS[:, :6]).past_key_values
        return model(inputs_embeds=states, attention_mask=torch.zeros(1, 1, 4, 10), past_key_values=cache).logits.sum()

    with hfa.edit(model, keys=[2]):
        checkpoint(after_a_prefix, states, use_reentrant=False).backward()
        assert_close(states.grad, torch.autograd.grad(after_a_prefix(states), states)[0])


@torch.no_grad()
def test_a_loop_that_goes_on_from_generate_keeps_its_prompt():
    model = small()
    with hfa.edit(model, keys=[-3]):
        output = generate(model, INPUTS)
        step = model(output.sequences[:, -1:], past_key_values=output.past_key_values, output_attentions=True)
    assert hidden(step.attentions[0]) == [N - 3]


def test_a_function_with_no_context_is_refused_but_inference_mode_is_not():
    class WithoutContext(torch.autograd.Function):
        forward = staticmethod(lambda states: model(inputs_embeds=states).logits)
        setup_context = staticmethod(lambda ctx, inputs, output: None)

    model = small()
    with hfa.edit(model, keys=[3]):
        with torch.inference_mode():
            assert hidden(model(IDS, output_attentions=True).attentions[0]) == [3]
        with pytest.raises(RuntimeError, match="takes no `ctx`"):
            WithoutContext.apply(torch.randn(1, N, 32, requires_grad=True))


def test_a_graph_that_awaits_its_backward_pass_edits_no_other_call_and_then_lets_go():
    model = checkpointed("Transformers")
    before = model(IDS).logits.detach()
    with hfa.edit(model, keys=[3]):
        loss = model(IDS, labels=IDS).loss
    assert torch.equal(model(IDS).logits, before)
    del loss
    assert not layer_state.state_of(model.model.layers[0].self_attn).edits


@torch.no_grad()
@pytest.mark.parametrize("way", ["method", "config", "one tower"])
def test_the_attention_cannot_be_changed_from_under_an_edit(way):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = {**sizes, "model_type": "clip_vision_model", "image_size": 32}
    config = AutoConfig.for_model("llava", text_config={**sizes, "vocab_size": VOCABULARY}, vision_config=vision)
    model = build(config, auto=AutoModelForImageTextToText)
    change = {
        "method": lambda: model.set_attn_implementation("sdpa"),
        "config": lambda: setattr(model.config, "_attn_implementation", "eager"),
        "one tower": lambda: model.set_attn_implementation({"text_config": "sdpa"}),
    }[way]
    with hfa.edit(model, keys=[3]):
        with pytest.raises(ValueError, match="inside an `edit` or `patch` block"):
            change()
        assert hidden(model(IDS, output_attentions=True).attentions[0]) == [3]
        assert model.config._attn_implementation == model.config.vision_config._attn_implementation == "flash_scores"
        small().set_attn_implementation("sdpa")
    change()
    assert model.config.text_config._attn_implementation != "flash_scores"

"""The main job: whole models on the GPU backends, as they are chosen and checked in use, against eager."""

import pytest
import torch

import hf_attn_scores as hfa

from ..support.models import assert_same_maps, batch, generate, pair
from ..support.oracle import assert_close
from .device import DEVICE, on_device

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.usefixtures("on_the_gpu_backends"),
    pytest.mark.parametrize("kind", ["gpt_oss", "llama"]),
]
# On a GPU, enough for several tiles and for GPT-OSS's real window.
TOKENS, STEPS, HEAD_SIZE, WINDOW = (300, 12, 64, 128) if DEVICE == "cuda" else (24, 3, 8, 4)


def models_of(kind):
    window = {"sliding_window": WINDOW} if kind == "gpt_oss" else {}
    return [model.to(DEVICE) for model in pair(kind, head_dim=HEAD_SIZE, **window)]


def test_logits_maps_and_gradients_match_eager(kind):
    models, inputs = models_of(kind), on_device(batch(TOKENS))
    real = inputs["attention_mask"].bool()
    ours, eager = (model(**inputs, output_attentions=True) for model in models)
    assert {a.backend for a in ours.attentions} == {"triton"}
    assert_close(ours.logits[real], eager.logits[real], 1e-4)
    assert_same_maps(ours.attentions, eager.attentions, real, 1e-4)
    for output in (ours, eager):
        (output.logits[real].square().mean() + hfa.entropy(output.attentions[1])[1].mean()).backward()
    for parameter, eager_parameter in zip(*(model.parameters() for model in models)):
        assert_close(parameter.grad, eager_parameter.grad, 1e-4)


def test_generate_matches_eager_in_tokens_and_in_every_step_s_maps(kind):
    inputs = on_device(batch(TOKENS))
    ours, eager = (generate(model, inputs, STEPS) for model in models_of(kind))
    assert torch.equal(ours.sequences, eager.sequences)
    assert {a.backend for step in ours.attentions for a in step} == {"triton"}
    assert_same_maps(ours.attentions[0], eager.attentions[0], inputs["attention_mask"], 1e-4)
    for step, eager_step in zip(ours.attentions[1:], eager.attentions[1:], strict=True):
        assert_same_maps(step, eager_step, tolerance=1e-4)


@torch.no_grad()
def test_generate_in_bfloat16_errs_at_most_twice_as_much_as_eager(kind):
    (model, eager), inputs = [each.bfloat16() for each in models_of(kind)], on_device(batch(TOKENS, padding=0))
    generated = generate(model, inputs, STEPS, output_logits=True)
    ours = torch.stack(generated.logits, 1), *hfa.stitch(generated)

    def on_the_same_tokens(model):
        output = model(generated.sequences[:, :-1], output_attentions=True)
        return output.logits[:, -STEPS:], *output.attentions

    rounded, exact = on_the_same_tokens(eager), on_the_same_tokens(eager.float())
    for actual, theirs, truth in zip(ours, rounded, exact, strict=True):
        assert (actual.float() - truth).abs().max() <= 2 * (theirs - truth).abs().max()

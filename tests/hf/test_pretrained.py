"""Real checkpoints against fp32 eager."""

import json

import pytest
import torch
import transformers
from transformers import AutoTokenizer

import hf_attn_scores as hfa

from ..support import expressions
from ..support.models import assert_same_maps, batch, generate, small
from ..support.oracle import assert_close
from ..support.texts import SMOLLM, manual
from ..support.twins import assert_same

TEXTS = [manual()[:400], "A short sentence, which needs padding."]


def load(name, auto="AutoModelForCausalLM"):
    load_one = getattr(transformers, auto).from_pretrained
    return [load_one(name, attn_implementation=each, dtype=torch.float32) for each in ("flash_scores", "eager")]


def tokenize(name, texts, side="right"):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(texts, padding=True, return_tensors="pt")


def assert_same_outputs(ours, eager, real, unit=1):
    ours, eager = ours.logits[real.bool()], eager.logits[real.bool()]
    assert_close(ours.softmax(-1), eager.softmax(-1), 1e-4)
    assert_close(ours / unit, eager / unit, 1e-4)


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("name", [SMOLLM, "openai-community/gpt2"])
def test_decoders(name):
    models = load(name)
    for inputs in (tokenize(name, TEXTS[:1]), tokenize(name, TEXTS), tokenize(name, TEXTS, "left")):
        ours, eager = (model(**inputs, output_attentions=True) for model in models)
        # GPT-2's logits pass 300, where eager's own are 2e-3 from float64.
        assert_same_outputs(ours, eager, inputs["attention_mask"], unit=1 if name == SMOLLM else 100)
        assert_same_maps(ours.attentions, eager.attentions, inputs["attention_mask"], 1e-4)
    ours, eager = (generate(model, inputs, 12) for model in models)
    assert torch.equal(ours.sequences, eager.sequences)
    assert_same_maps(ours.attentions[-1], eager.attentions[-1], tolerance=1e-4)


def test_bert():
    name = "google-bert/bert-base-uncased"
    models = load(name, "AutoModelForMaskedLM")
    for inputs in (tokenize(name, TEXTS[:1]), tokenize(name, TEXTS)):
        ours, eager = (model(**inputs, output_attentions=True) for model in models)
        assert_same_outputs(ours, eager, inputs["attention_mask"])
        assert_same_maps(ours.attentions, eager.attentions, tolerance=1e-4)


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_t5(name):
    models = load(name, "AutoModelForSeq2SeqLM")
    for texts in (TEXTS[:1], TEXTS):
        inputs = tokenize(name, [f"translate English to German: {text}" for text in texts])
        tokens, eager_tokens = (generate(model, inputs, 12).sequences for model in models)
        assert torch.equal(tokens, eager_tokens)
        ours, eager = (model(**inputs, decoder_input_ids=tokens, output_attentions=True) for model in models)
        assert_same_outputs(ours, eager, torch.ones_like(tokens))
        for kind in ("encoder_attentions", "decoder_attentions", "cross_attentions"):
            assert_same_maps(ours[kind], eager[kind], tolerance=1e-4)


@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "facebook/dinov2-small"])
def test_vision_transformers(name):
    pixels = torch.nn.functional.interpolate(torch.randn(1, 3, 12, 12), size=224, mode="bicubic")
    ours, eager = (model(pixels, output_attentions=True) for model in load(name, "AutoModel"))
    assert_close(ours.last_hidden_state, eager.last_hidden_state, 1e-4)
    assert_same_maps(ours.attentions, eager.attentions, tolerance=1e-4)


@torch.no_grad()
def test_pruned_rollout_that_writes_through_a_view_gives_eager_s_picture():
    def picture(attentions):
        flow = identity = torch.eye(197)
        for layer in attentions:
            strongest = layer.max(dim=1).values
            cells = strongest.view(1, -1)
            weakest = cells.topk(int(0.9 * cells.shape[1]), largest=False).indices
            cells[0, weakest[weakest > 0]] = 0
            step = strongest + identity
            flow = step / step.sum(-1, keepdim=True) @ flow
        return flow[0, 0, 1:] / flow[0, 0, 1:].max()

    pixels = torch.nn.functional.interpolate(torch.randn(1, 3, 12, 12), size=224, mode="bicubic")
    models = load("google/vit-base-patch16-224", "AutoModel")
    ours, eager = (picture(model(pixels, output_attentions=True).attentions) for model in models)
    print(f"largest difference {(ours - eager).abs().max():.1e}")
    assert_close(ours, eager, 1e-4)


def test_a_pipeline_gives_eager_s_text():
    texts = []
    for implementation in ("eager", "flash_scores"):
        options = {"attn_implementation": implementation, "dtype": torch.float32}
        pipeline = transformers.pipeline("text-generation", SMOLLM, model_kwargs=options, device="cpu")
        texts.append(pipeline("The capital of France is", max_new_tokens=5, do_sample=False))
    with hfa.record(pipeline.model, hfa.entropy, layers=3) as results:
        pipeline("The capital of France is", max_new_tokens=5, do_sample=False)
    assert texts[0] == texts[1] and [result.shape[2] for result in results[3]] == [5, 1, 1, 1, 1]


@pytest.fixture(scope="module")
def attentions_at_100_tokens():
    ids = tokenize(SMOLLM, [manual()[:2000]])["input_ids"][:, :100]
    with torch.no_grad():
        return [model(ids, output_attentions=True).attentions for model in load(SMOLLM)]


@pytest.mark.filterwarnings("ignore:`tolist` makes this attention map dense")
@pytest.mark.parametrize("expression", expressions.SMALL_RESULTS + expressions.SQUARE_RESULTS)
def test_what_people_write_equals_eager(attentions_at_100_tokens, expression):
    from matplotlib.figure import Figure

    results = (expressions.evaluate(expression, att, plt=Figure().gca()) for att in attentions_at_100_tokens)
    assert_same(*results, 1e-4)


def test_bertviz_takes_the_attentions_unchanged_and_a_slice_of_long_ones():
    from bertviz import head_view

    def drawn(attentions, tokens):
        page = head_view(attentions, ["word"] * tokens, html_action="return").data
        return torch.tensor(json.JSONDecoder().raw_decode(page, page.index('"attn": ') + 8)[0])

    model, eager = load("google-bert/bert-base-uncased", "AutoModel")
    inputs = tokenize("google-bert/bert-base-uncased", TEXTS[1:])
    pages = (drawn(each(**inputs, output_attentions=True).attentions, len(inputs.tokens())) for each in (model, eager))
    assert_close(*pages, 1e-4)

    long = small(num_hidden_layers=12)(batch(8192)["input_ids"][1:], output_attentions=True).attentions
    assert drawn([a[:, :, -64:, -64:] for a in long[:2]], 64).shape == (2, 4, 64, 64)
    with pytest.raises(MemoryError, match="Slice it first"):
        drawn(long, 8192)

"""What `show` takes, without a browser."""

import base64
import io
import re

import numpy as np
import pytest
import torch
from PIL import Image

import hf_attn_scores as hfa
from hf_attn_scores.viewer.heads import ROOM

from ..support.models import batch, generate, pair, small
from .pages import cells_of, told

WORDS = list("abcdefghijkl")


@pytest.fixture(scope="module")
def outputs():
    with torch.no_grad():
        return [model(batch()["input_ids"][1:], output_attentions=True) for model in pair()]


@pytest.mark.parametrize(
    "form",
    [
        lambda out: out,
        lambda out: torch.stack(out.attentions),
        lambda out: {1: out.attentions[1]},
        lambda out: out.attentions[1][0],
        lambda out: out.attentions[1][0, 3],
        lambda out: out.attentions[1][0, 3].numpy(),
        lambda out: out.attentions[1][:, 3:].bfloat16(),
    ],
)
def test_maps_and_eager_s_tensors_give_the_same_page(outputs, form):
    for output in outputs:
        (item,) = told(form(output), WORDS)
        assert cells_of(item["sheets"][-1]) == pytest.approx(outputs[1].attentions[1][0, 3].flatten().numpy(), abs=3e-3)
        assert "".join(item["axes"][0]["tokens"]) == " ".join(WORDS)


def test_a_slice_keeps_its_own_tokens_and_positions(outputs):
    keys, rows = told(outputs[0].attentions[0][:, :, -2:, 3:6], WORDS)[0]["axes"]
    assert (keys["tokens"], keys["positions"]) == ([" d", " e", " f"], 3)
    assert (rows["tokens"], rows["positions"]) == ([" k", " l"], 10)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_left_out(side):
    inputs = batch(side=side)
    ours, eager = (model(**inputs, output_attentions=True) for model in pair())
    for items in (told(ours), told(eager, attention_mask=inputs["attention_mask"])):
        assert [each["axes"][0]["length"] for each in items] == [9, 12]
    assert {sheet["figures"]["sink"] for sheet in told(ours)[0]["sheets"]} == {0}


def test_the_induction_score():
    tokens = WORDS[:4] * 2
    copying = torch.eye(8).roll(-3, 1)
    figures = [each["figures"] for each in told(torch.stack([copying, torch.eye(8).roll(-1, 1)]), tokens)[0]["sheets"]]
    assert [(each["induction"], each["previous"]) for each in figures] == [(1, 0), (0, 1)]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: hfa.show(None), TypeError, "output_attentions=True"),
        (lambda a: hfa.show(a, "a b c"), TypeError, "convert_ids_to_tokens"),
        (lambda a: hfa.show(a, WORDS[:5]), ValueError, "has 5 for 12 keys"),
        (lambda a: hfa.show(torch.rand(3, 1, 12, 12), WORDS), ValueError, "is for 1 item, and the batch has 3"),
        (lambda a: hfa.show(a[0][..., 1:] - a[0][..., :-1], WORDS), ValueError, "does not know which token"),
        (lambda a: hfa.show([a[0], a[1][..., :3]]), ValueError, "differ"),
        (lambda a: hfa.show(a, attention_mask=torch.zeros(1, 12)), ValueError, "all padding"),
        (lambda a: hfa.show(a, attention_mask=torch.ones(1, 2, 12)), ValueError, "attention_mask"),
        (lambda a: hfa.show(a[0].dense(), attention_mask=torch.ones(3, 12)), ValueError, "attention_mask"),
        (lambda a: hfa.show(a, image=7), TypeError, "pixel_values"),
        (lambda a: hfa.show(generate(small(), batch())), ValueError, "stitch"),
        (lambda a: hfa.show(a).to_html(heads=[(0, 9)]), ValueError, "head"),
    ],
)
def test_bad_input(outputs, call, error, message):
    with pytest.raises(error, match=message):
        call(outputs[0].attentions)


@pytest.mark.parametrize(
    "image", [torch.randn(1, 3, 28, 42), np.zeros((28, 42, 3), np.uint8), Image.new("L", (42, 28))]
)
def test_a_picture_s_patches(image):
    assert told(torch.eye(7), image=image)[0]["axes"][0]["tokens"][-1].strip() == "1,2"


def test_a_bare_map_draws_itself():
    q = torch.zeros(1, 2, 50_000, 8)
    markup = hfa.attention(q, q, q, causal=True, window=8)[1]._repr_html_()
    pixels = np.array(Image.open(io.BytesIO(base64.b64decode(re.search('base64,(.*?)"', markup)[1]))).convert("L"))
    assert np.array_equal(pixels < 255, np.eye(98, dtype=bool))


def test_heads_that_need_32_bits_do_not_overfill_a_page():
    q, k = 30 * torch.randn(2, 1, 12, 2048, 64, generator=torch.Generator().manual_seed(0))
    (item,) = told(hfa.attention(q, k, k, causal=True)[1])
    details = [sheet["detail"] for sheet in item["sheets"]]
    assert {each["arrays"]["q"]["type"] for each in details if each["kind"] == "factors"} == {"float32"}
    assert sum(len(array["bytes"]) for each in details for array in each["arrays"].values()) * 3 / 4 < 1.001 * ROOM


def test_a_head_is_never_packed_larger_than_its_cells():
    q, k = 30 * torch.randn(2, 1, 1, 200, 64, generator=torch.Generator().manual_seed(0))
    kinds = [told(hfa.attention(q * scale, k * scale, k)[1])[0]["sheets"][0]["detail"]["kind"] for scale in (0.01, 1)]
    assert kinds == ["factors", "cells"]  # the second needs 32 bits


def test_heads_too_large_for_a_browser_at_32_bits_are_refused(monkeypatch):
    monkeypatch.setattr("hf_attn_scores.viewer.heads._MOST_BYTES", 200_000)  # 16 bits would fit
    q = 30 * torch.randn(1, 1, 1000, 32)
    with pytest.raises(ValueError, match="more than a browser opens"):
        hfa.show(hfa.attention(q, q, q)[1]).to_html(heads=[(0, 0)])


def pages_with_other_secrets(view, secret_queries, secret_keys, **options):
    """The pages of two maps that differ only in some queries and keys."""
    pages, (q, k) = [], torch.randn(2, 2, 2, 200, 4)
    for _ in range(2):
        q[secret_queries], k[secret_keys] = torch.randn_like(q[secret_queries]), torch.randn_like(k[secret_keys])
        pages.append(told(view(hfa.attention(q, k, k, **options)[1]), {"queries": None, "keys": None}))
    assert {sheet["detail"]["kind"] for item in pages[0] for sheet in item["sheets"]} == {"factors"}
    return pages


@pytest.mark.parametrize(
    ("view", "queries", "keys", "options"),
    [
        (lambda a: a[:1], np.s_[1], np.s_[1], {}),
        (lambda a: a[:, 1:], np.s_[:, 0], np.s_[:, 0], {}),
        (lambda a: a[:, :, :120], np.s_[:, :, 120:], np.s_[:, :, 120:], {"causal": True}),
        (lambda a: a[:, :, 100:], np.s_[:, :, :100], np.s_[:, :, :51], {"causal": True, "window": 50}),
        (lambda a: a[..., 100:], np.s_[:, :, :100], np.s_[:0], {"causal": True}),
        (lambda a: a, np.s_[:, :, :30], np.s_[:, :, :30], {"causal": True, "mask": torch.arange(200) >= 30}),
    ],
    ids=["item", "head", "first rows", "window", "last keys", "padding"],
)
def test_a_page_does_not_depend_on_what_it_does_not_show(view, queries, keys, options):
    first, second = pages_with_other_secrets(view, queries, keys, **options)
    assert bool(first == second)  # pytest's account of the difference would take minutes


def test_a_page_of_some_keys_holds_no_others():
    q, k = torch.randn(2, 1, 1, 200, 4)
    arrays = told(hfa.attention(q, k, k)[1][..., 50:150])[0]["sheets"][0]["detail"]["arrays"]
    assert len(base64.b64decode(arrays["k"]["bytes"])) == 2 * k[:, :, 50:150].numel()
    assert np.frombuffer(base64.b64decode(arrays["centre"]["bytes"]), np.float32) == pytest.approx(
        k[0, 0, 50:150].mean(0).numpy(), abs=1e-6
    )

"""What the page shows is the model's own weight."""

import pytest
import torch
import torch.nn.functional as F

import hf_attn_scores as hfa

from ..support.models import VOCABULARY, batch, generate, pair
from .browser import assert_lit_as, lit, looking_at, point_at, settled, token, zoom_to

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[30, 8192])
def maps(request):
    """Ours, and eager's head 1 of a layer with a window and of one without. Both have sinks."""
    options = {"sliding_window": request.param // 4, "num_attention_heads": 2, "num_key_value_heads": 1}
    model, eager = pair("gpt_oss", **options)
    ids = torch.randint(2, VOCABULARY, (1, request.param), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        for each in (model, eager):  # sharp enough for a weight to be far above the tolerance at any length
            for layer in each.model.layers:
                layer.self_attn.q_proj.weight *= 6
                layer.self_attn.sinks += 3
        ours, theirs = (each(ids, output_attentions=True).attentions for each in (model, eager))
    return hfa.show(ours, [f"t{each}" for each in ids[0].tolist()]), [layer[0, 1].clone() for layer in theirs]


@pytest.mark.parametrize("is_served", [False, True])
def test_a_cell_and_a_token_show_eager_s_weight(visit, maps, is_served):
    explorer, eager = maps
    page = visit(explorer if is_served else explorer.to_html())
    for layer, weights in enumerate(eager):
        page.select_option("#head", label=f"Layer {layer}, head 1")
        assert page.text_content("#precision") == "exact"
        half = len(weights) // 2
        row = half + int(weights[half:].amax(1).argmax())
        key = int(weights[row].argmax())
        assert weights[row, key] > 0.05 and weights.sum(1).min() < 0.9
        page.click("#zoom-fit")
        value, rows, keys = point_at(page, row, key)
        assert value == pytest.approx(weights[rows, keys].sum(1).mean().item(), rel=2e-3)
        assert (rows.stop - rows.start > 1) == (len(weights) > 30)
        zoom_to(page, row, key)
        expected = pytest.approx(weights[row, key].item(), abs=1e-3), slice(row, row + 1), slice(key, key + 1)
        assert point_at(page, row, key) == expected
        page.select_option("#direction", "from")
        token(page, row).click()
        assert_lit_as(page, weights[row])
        page.select_option("#direction", "to")
        token(page, key).click()
        assert_lit_as(page, weights[:, key])


def test_the_text_follows_the_head(visit):
    places = torch.arange(6)
    attention = looking_at(torch.stack([places, (places - 1).clamp(min=0), places * 0]))
    page = visit(hfa.show(attention, ["The", "cat", "sat", "on", "the", "mat"]).to_html())
    page.select_option("#order", "previous")
    page.get_by_text("on", exact=True).click()
    assert page.input_value("#head") == "1" and lit(page) == {2: pytest.approx(1, abs=1e-3)}
    assert page.text_content("#strongest") == "sat100%"
    point_at(page, 3, 2)
    assert page.text_content("#cell") == "Query “on” (3) → key “sat” (2): 100%"
    page.select_option("#head", "2")
    assert list(lit(page)) == [0] and page.text_content("#cell").startswith("Point at a cell")


@pytest.mark.parametrize("length", [79, 1201])
def test_pooled_bins_do_not_overlap(visit, monkeypatch, length):
    monkeypatch.setattr("hf_attn_scores.viewer.explorer.details_of", lambda *_, **__: {})
    monkeypatch.setattr("hf_attn_scores.viewer.summaries._MOST_BINS", 32)
    weights = torch.stack(
        [F.one_hot(torch.tensor(0), length).expand(length, -1), torch.rand(length, length).softmax(1)]
    )
    page = visit(hfa.show(weights).to_html())
    page.select_option("#head", "0")
    assert page.text_content("#precision") == "pooled only" and "only a pooled picture" in page.text_content(
        "#selection"
    )
    assert point_at(page, 9, 0)[0] == 1 and "1.00" in page.text_content("#cell")
    page.select_option("#head", "1")
    for place in (length // 2, length - 3):
        value, rows, keys = point_at(page, place, place)
        assert value == pytest.approx(weights[1, rows, keys].sum(1).mean().item(), rel=1e-3)


def test_a_long_page_says_which_heads_are_exact(visit):
    q = torch.randn(1, 12, 4096, 64)
    attention = hfa.attention(q / 2, q, q, causal=True, softcap=9.0)[1]
    html = hfa.show(attention).to_html(heads=[(0, 7)])
    page = visit(html)
    assert (
        page.input_value("#head") == "7" and "Exact in this file: " in page.text_content("#notes") and len(html) < 8e6
    )
    assert_lit_as(page, attention[0, 7, -1])
    page.locator("#grid button:not(.exact)").first.click()
    assert page.text_content("#precision").endswith("largest of each row")


def test_a_best_weight_of_under_a_hundredth_is_faint(visit):
    q, logits = torch.zeros(1, 1, 3, 4), (torch.full((3, 3), 0.002) + 0.005 * torch.eye(3)).log()
    attention = hfa.attention(q, q, q, mask=logits, sinks=torch.tensor([0.989]).log())[1]
    page = visit(hfa.show(attention, ["a", "b", "c"]).to_html())
    strength = token(page, 2).evaluate("(each) => parseFloat(each.style.getPropertyValue('--strength'))")
    assert 0 < strength < 10 and page.text_content("#outside").startswith("98.9% goes to a sink")


def test_a_signed_map_has_a_diverging_scale(visit):
    q = torch.randn(1, 1, 9, 8, requires_grad=True)
    out, attention = hfa.attention(q, q.flip(2), torch.randn_like(q))
    relevance = torch.autograd.grad(out.sum(), attention)[0] * attention
    page = visit(hfa.show(relevance).to_html())
    assert_lit_as(page, torch.as_tensor(relevance[0, 0, -1].tolist()))
    ticks = [float(each) for each in page.locator("#matrix-scale span").all_text_contents()]
    assert min(lit(page).values()) < 0 and ticks[0] == -ticks[4] < 0 == ticks[2]


def test_cross_attention_has_two_texts(visit):
    model, eager = pair("t5")
    inputs = {**batch(side="right"), "decoder_input_ids": torch.tensor([[0, 5, 6]] * 2), "output_attentions": True}
    tokens = {"queries": ["x", "y", "z"], "keys": list("abcdefghijkl")}
    tokens = {name: [each] * 2 for name, each in tokens.items()}
    page = visit(hfa.show(model(**inputs).cross_attentions, tokens, inputs["attention_mask"]).to_html(), "#head=1.2")
    weights = eager(**inputs).cross_attentions[1][0, 2, :, :9].detach()
    token(page, 1, "#queries").click()
    assert_lit_as(page, weights[1])
    token(page, 8).click()
    assert_lit_as(page, weights[:, 8], "#queries")


@pytest.mark.parametrize("is_served", [False, True])
def test_a_stitched_generation(visit, is_served):
    model, eager = pair()
    output = generate(model, batch())
    explorer = hfa.show(hfa.stitch(output))
    page = visit(explorer if is_served else explorer.to_html(), "#item=1&head=1.3&from=13")
    assert_lit_as(page, eager(output.sequences[1:, :-1], output_attentions=True).attentions[1][0, 3, 13].detach())


@pytest.mark.parametrize("registers", [0, 4])
def test_a_row_lies_over_the_picture(visit, registers):
    weights = torch.zeros(1 + registers + 6, 1 + registers + 6)
    weights[:, -2] = 1  # the middle of the lower row of patches
    page = visit(hfa.show(weights, image=torch.zeros(3, 32, 48)).to_html())
    patch, picture = (settled(page).locator(each).bounding_box() for each in (".frame [data-weight]", ".frame"))
    place = (patch["x"] - picture["x"]) / picture["width"], (patch["y"] - picture["y"]) / picture["height"]
    assert place == pytest.approx((1 / 3, 1 / 2), abs=0.01) and page.locator(".special").count() == 1 + registers

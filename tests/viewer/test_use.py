"""Using the page: with saved files, by keyboard and by touch, in the dark, and from right to left."""

import re
import subprocess
import sys

import pytest
import torch

import hf_attn_scores as hfa
from hf_attn_scores_cli import main

from ..support.models import batch, pair, small
from .browser import (
    HOSTILE,
    PHONE,
    assert_lit_as,
    gesture,
    lit,
    pixel_of,
    saved_figure,
    settled,
    token,
    under_the_cursor,
)

pytestmark = pytest.mark.slow
WORDS = list("abcdefghijkl")


@pytest.fixture
def view(visit, tmp_path):
    def run(file, *options):
        assert not main(["view", str(file), "--html", str(tmp_path / "out.html"), *options])
        return visit((tmp_path / "out.html").read_text())

    return run


@pytest.fixture(scope="module")
def weights():
    return torch.randn(2, 60, 60, generator=torch.Generator().manual_seed(0)).mul(3).softmax(2)


@pytest.fixture(scope="module")
def html(weights):
    return hfa.show(weights, [f"word{n}" for n in range(60)]).to_html(heads=[(0, 0)])


@pytest.mark.parametrize("has_mask", [False, True])
def test_a_saved_left_padded_batch(view, tmp_path, has_mask):
    (model, eager), inputs = pair(), batch(padding=9)
    saved = {"attentions": model(**inputs, output_attentions=True).attentions, "tokens": [WORDS] * 2}
    hfa.save(saved | ({"attention_mask": inputs["attention_mask"]} if has_mask else {}), tmp_path / "a.safetensors")
    page, expected = view(tmp_path / "a.safetensors"), eager(**inputs, output_attentions=True).attentions[0].detach()
    page.select_option("#head", "0")
    assert page.text_content("#keys") == " j k l" and "sink mass 0.0%" in page.text_content("#head-figures")
    assert f"entropy {hfa.entropy(expected[0, 0, 9:]).mean():.2f}" in page.text_content("#head-figures")
    page.select_option("#item", index=1)
    assert_lit_as(page, expected[1, 0, -1])


@pytest.mark.parametrize(("form", "heads"), [(lambda layers: layers[0], 4), (torch.stack, 8)])
def test_one_saved_layer_or_a_stack_has_its_words(view, tmp_path, form, heads):
    layers = small()(batch()["input_ids"][1:], output_attentions=True).attentions
    hfa.save({"attentions": form(layers), "tokens": WORDS}, tmp_path / "a.safetensors")
    page = view(tmp_path / "a.safetensors")
    assert page.text_content("#keys") == " ".join(WORDS) and page.locator("#grid button").count() == heads


def test_a_model_gets_its_special_tokens(view, tmp_path):
    (tmp_path / "a.txt").write_text("The cat sat.")
    page = view(tmp_path / "a.txt", "--model", "google-bert/bert-base-uncased")
    assert page.locator("#keys span").all_text_contents() == ["[CLS]", "The", " cat", " sat", ".", "[SEP]"]


def test_the_command_serves(browser, tmp_path, weights):
    hfa.save({"attentions": weights}, file := tmp_path / "a.safetensors")
    command = [sys.executable, "-c", "import hf_attn_scores_cli as cli; cli.main()", "view", file, "--serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, browser.new_page() as page:
        try:
            page.goto(server.stdout.readline().strip())
            assert_lit_as(page, weights[0, -1])
        finally:
            server.kill()
        token(page, 3).click()
        assert "the server has stopped" in settled(page).inner_text("#fault")


def test_by_keyboard_alone_and_the_address_keeps_the_state(visit, html, weights):
    page = visit(html)

    def press(target, *keys):
        while not page.evaluate("(target) => document.activeElement.matches(target)", target):
            page.keyboard.press("Tab")
        for key in keys:
            page.keyboard.press(key)

    press("#keys", "Home", "ArrowRight", "Shift+ArrowRight")
    assert_lit_as(page, weights[0, 1:3].mean(0))
    press("#grid button", "ArrowRight")
    press("#plot", "+", "ArrowDown", "ArrowLeft", "Enter")
    expected = pytest.approx(weights[1, 31, 29].item(), rel=1e-3), slice(31, 32), slice(29, 30)
    page.wait_for_url(re.compile(r"#head=0.1&from=31&view=[\d.,]+,30&cell=31,29$"))
    for each in (page, visit(html, page.url[page.url.index("#") :])):
        assert under_the_cursor(each) == expected and each.evaluate("matrix.geometry.span") == 30
        assert_lit_as(each, weights[1, 31])
    assert_lit_as(visit(html, "#head=9.9&item=-4&from=x&view=1&cell=1e9,NaN&order=constructor"), weights[0, -1])


def test_by_touch_on_a_phone(visit, html, weights):
    page = visit(html, **PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    boxes = [token(page, index).bounding_box() for index in range(4)]
    gesture(page, *([(box["x"] + box["width"] / 2, box["y"] + 8)] for box in boxes))
    assert_lit_as(page, weights[0, :4].mean(0))
    token(page, 7).tap()
    assert_lit_as(page, weights[0, 7])
    page.locator("#plot").scroll_into_view_if_needed()
    y = page.locator("#plot").bounding_box()["y"] + 200
    gesture(page, *([(220 - reach, y), (220 + reach, y)] for reach in (30, 45, 60, 90)))
    before = page.evaluate("state.view")
    gesture(page, *([(x, y)] for x in (250, 200, 150)))
    assert before[2] == pytest.approx(20, abs=1) and page.evaluate("state.view")[1] > before[1] + 5
    page.tap("#plot", position=pixel_of(page, 28, 36))
    assert under_the_cursor(page)[0] == pytest.approx(weights[0, 28, 36].item(), rel=1e-3, abs=1e-6)


def test_arabic_with_a_latin_word_runs_from_right_to_left(visit):
    page = visit(hfa.show(torch.eye(4), ["مرحبا", "Python", "لغة", "جميلة"]).to_html(), "#from=0")
    lefts = [token(page, index).evaluate("(each) => [...each.getClientRects()].at(-1).x") for index in range(4)]
    assert lefts == sorted(lefts, reverse=True)
    page.press("#keys", "ArrowLeft")
    assert list(lit(page)) == [1]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_contrast_enough(visit, scheme):
    page = visit(hfa.show(torch.tensor([[1.0, -1.0, 0.0]] * 3), ["a", "b", "c"]).to_html(), color_scheme=scheme)
    colours = """() => [...document.querySelectorAll("h1, h2, p, button, select, span, footer")].map((each) => {
        const pen = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true}), chain = [];
        for (let up = each; up; up = up.parentElement) chain.unshift(getComputedStyle(up).backgroundColor);
        const paint = (colour) => {
            pen.fillStyle = colour;
            pen.fillRect(0, 0, 1, 1);
            return [...pen.getImageData(0, 0, 1, 1).data];
        };
        return [chain.map(paint).at(-1), paint(getComputedStyle(each).color)];
    })"""
    levels = torch.tensor(page.evaluate(colours))[..., :3] / 255
    linear = torch.where(levels < 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    luminance = linear @ torch.tensor([0.2126, 0.7152, 0.0722]) + 0.05
    assert (luminance.amax(1) / luminance.amin(1)).min() >= 4.5
    assert (luminance[0, 0] < luminance[0, 1]) == (scheme == "dark") and len(lit(page)) == 2


@pytest.mark.parametrize("part", ["matrix", "text"])
def test_a_figure_is_an_svg_in_which_tokens_stay_text(visit, part):
    page = visit(hfa.show(torch.eye(3), ["<b>&", "two", HOSTILE]).to_html())
    words = [each.strip() for each in saved_figure(page, part).itertext()]
    assert {"<b>&", "two"} <= set(words) if part == "matrix" else any(x.startswith("<b>& two") for x in words)
    assert page.title() == "Attention" and not any("Layer" in each for each in words)

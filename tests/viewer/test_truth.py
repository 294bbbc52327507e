"""What the page says in a browser, in any script, and what it says while it does not know."""

import threading

import pytest
import torch
from transformers import AutoTokenizer

import hf_attn_scores as hfa

from ..support.models import batch, small
from .browser import PHONE, gesture, lit, looking_at, point_at, saved_figure, serving, settled, token, zoom_to

pytestmark = pytest.mark.slow
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture(scope="module")
def gpt2():
    return AutoTokenizer.from_pretrained("openai-community/gpt2")


def lines_of(figure):
    return ["".join(each.itertext()) for each in figure.iter(f"{SVG}text")]


def even(tokens):
    q = torch.zeros(1, 1, len(tokens), 4)
    return hfa.show(hfa.attention(q, q, q, causal=True)[1], tokens).to_html()


def test_a_slice_is_named_on_the_screen_and_in_its_figures(visit):
    attentions = small()(**batch(), output_attentions=True).attentions
    page = visit(hfa.show(attentions[1][1, 3]).to_html())
    assert page.text_content("#head") == "Layer 1, head 3"
    assert all("Layer 1, head 3" in lines_of(saved_figure(page, part)) for part in ("matrix", "text"))


def test_plain_values_are_no_percentages(visit):
    a = small()(**batch(), output_attentions=True).attentions[1]
    page = visit(hfa.show((a * 0.04).abs()).to_html())
    point_at(page, 3, 2)
    words = (
        page.inner_text("nav") + page.inner_text("#text") + page.inner_text("#cell") + page.inner_text("#matrix-scale")
    )
    assert "%" not in words and "sink" not in words and page.text_content("#matrix-scale span") == "0"


def test_a_weight_that_the_page_lacks_is_not_called_zero(visit, monkeypatch):
    monkeypatch.setattr("hf_attn_scores.viewer.heads.exact_size", lambda *_: float("inf"))
    monkeypatch.setattr("hf_attn_scores.viewer.heads.details_of.__defaults__", (0, 4 * 4 * 17, torch.Tensor.detach))
    page = visit(even([f"w{n}" for n in range(17)]))
    absent = next(n for n in range(17) if n not in lit(page))
    token(page, absent).hover()
    assert token(page, absent).get_attribute("title") == "not among the 4 largest of a row"


@pytest.mark.parametrize("text", ["鑫淼在这里。你好世界", "สวัสดีครับผมชื่อสมชาย", "Привет", "مرحبا بالعالم الجميل"])
def test_split_characters_read_whole_and_are_lit_by_all_their_tokens(visit, gpt2, text):
    tokens = gpt2(text).tokens()
    page = visit(even(tokens))
    drawn = "(all) => all.map((each) => getComputedStyle(each, '::before').content)"
    assert page.text_content("#keys") == text and set(page.eval_on_selector_all("#keys span", drawn)) == {"none"}
    visible = [n for n, piece in enumerate(page.locator("#keys span").all_text_contents()) if piece]
    visible = [n for n in visible if token(page, n).evaluate("(each) => !/^\\p{Mn}+$/u.test(each.textContent)")]
    assert sum(lit(page)[n] for n in visible) == pytest.approx(1, abs=2e-3)
    assert text in lines_of(saved_figure(page, "text"))


@pytest.mark.parametrize("first", ["[CLS]", "Python"])
def test_arabic_runs_from_right_to_left_whatever_comes_first(visit, first):
    page = visit(even([first, "لغة", "جميل", "##ة", "جدا"]))
    lefts = [token(page, index).evaluate("(each) => [...each.getClientRects()].at(-1).x") for index in range(5)]
    assert lefts == sorted(lefts, reverse=True)
    (line,) = (each for each in saved_figure(page, "text").iter(f"{SVG}text") if "جميلة" in "".join(each.itertext()))
    assert line.get("direction") == "rtl"


def test_each_line_has_its_own_direction(visit):
    page = visit(even(["Hello", " there", "\n", "مرحبا", " بك", "\n", "42", "\n", "Bye"]))
    assert page.eval_on_selector_all("#keys > div", "(all) => all.map((each) => each.dir)") == ["ltr", "rtl", "ltr"]


def test_a_live_page_says_that_it_is_loading_and_sorts_once_it_knows(browser):
    places = torch.arange(8)
    layers = [looking_at(torch.stack([places, last])) for last in (places * 0, (places - 1).clamp(min=0))]
    explorer, may_answer = hfa.show(layers, list("abcdefgh")), threading.Event()
    answer = explorer._answer
    explorer._answer = lambda request: (request["layer"] == 0 or may_answer.wait(60)) and answer(request)
    with serving(explorer) as server, browser.new_page() as page:
        page.goto(server.url)
        page.get_by_text("Still reading the heads: 2 of 4").wait_for()
        page.select_option("#order", "previous")
        page.get_by_text("Waiting for the server").wait_for()
        may_answer.set()
        assert (
            settled(page).input_value("#head") == "3" and page.is_hidden("#fault") and not page.text_content("#loading")
        )


def test_the_scale_fits_a_long_input_and_the_figure_is_what_was_on_screen(visit):
    q = torch.randn(1, 2, 8000, 16, generator=torch.Generator().manual_seed(0))
    page = visit(hfa.show(hfa.attention(q / 3, q.flip(2), q, causal=True)[1], [f"t{n}" for n in range(8000)]).to_html())
    zoom_to(page, 7000, 3000)
    point_at(page, 7000, 3000)
    darkness = """async () => {
        await new Promise(requestAnimationFrame);
        const pen = new OffscreenCanvas(400, 400).getContext("2d");
        pen.drawImage(byId("plot"), 0, 0);
        const pixels = pen.getImageData(100, 100, 300, 300).data;
        return 255 - pixels.filter((_, n) => n % 4 === 0).reduce((a, b) => a + b) / 90000;
    }"""
    fitted, figure = page.evaluate(darkness), saved_figure(page, "matrix")
    lines = lines_of(figure)
    assert page.text_content("#in-sight") in lines and page.text_content("#matrix-scale span:last-child") in lines
    assert any(each.startswith("Query") for each in lines)
    assert [each.get("stroke-width") for each in figure.find(f"{SVG}svg")] == ["1", "2"]
    page.select_option("#colours", "all")
    assert fitted > 100 > 30 > settled(page).evaluate(darkness)
    cell = page.evaluate("state.cell")
    page.select_option("#head", str(1 - int(page.input_value("#head"))))
    assert cell and page.evaluate("state.cell") == cell


def test_a_swipe_scrolls_and_leaves_the_selection(visit):
    page = visit(even([f"word{n}" for n in range(400)]), "#from=3", **PHONE)
    box = page.locator("#keys").bounding_box()
    gesture(page, *([(120 + n, box["y"] + 250 - 12 * n)] for n in range(15)))
    assert page.evaluate("selection()") == [3, 4] and page.evaluate("byId('keys').scrollTop") > 50
    page.locator("#plot").scroll_into_view_if_needed()
    before, y = page.evaluate("scrollY"), page.locator("#plot").bounding_box()["y"] + 100
    gesture(page, *([(200, y + 12 * n)] for n in range(15)))
    assert page.evaluate("selection()") == [3, 4] and page.evaluate("scrollY") < before - 50


@pytest.mark.parametrize("screen", [{"viewport": {"width": 1280, "height": 600}}, PHONE], ids=["desktop", "phone"])
def test_every_field_is_reachable_and_its_source_comes_into_view(visit, model, tokenizer, screen):
    fields = {f"field{n}": 7103 + 97 * n for n in range(30)}
    context, answer = "\n".join(f"{name}: {value}" for name, value in fields.items()), str(fields).replace("'", '"')
    result = hfa.trace(model, tokenizer, context, "Give JSON.", answer=answer)
    page = visit(result.to_html(), **screen)
    assert page.evaluate("byId('statements').scrollHeight === byId('statements').clientHeight")
    page.get_by_text("Show 6 more").click()
    assert page.locator("#statements button:visible").count() == 30
    value = page.evaluate("data.trace.statements[2]")
    token(page, value["first"] + 1, "#queries").click()
    assert page.evaluate("selection()") == [value["first"], value["last"]]
    source = settled(page).locator("#sources button").first
    source.evaluate("(each) => each.scrollIntoView({block: 'end'})")
    source.click()
    assert 0 < page.locator(".source").first.bounding_box()["y"] < screen["viewport"]["height"] - 20
    token(page, value["first"] + 1, "#queries").click()
    assert page.evaluate("selection()") == [value["first"] + 1, value["first"] + 2]

"""The page, in real Chromium."""

import os
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_attn_scores as hfa
from hf_attn_scores.analysis import prompts, views

from .models import small
from .texts import FACT, QUESTION, SMOLLM, manual, with_a_fact

pytestmark = pytest.mark.slow
HOSTILE = '</script><script>document.title = "ran"</script><img src=x onerror="alert(1)"> <!-- {{js}} \x1b[31m 🙂'
CONTEXT = f"{with_a_fact()}\n{HOSTILE}"


@pytest.fixture(scope="module")
def result(model, tokenizer):
    return hfa.trace(model, tokenizer, CONTEXT, QUESTION, answer=FACT, overview=True)


@pytest.fixture(scope="module")
def eager_maps(tokenizer):
    ids = prompts.build_prompt(tokenizer, CONTEXT, QUESTION).ids + tokenizer(FACT).input_ids[:-1]
    eager = AutoModelForCausalLM.from_pretrained(SMOLLM, attn_implementation="eager", dtype=torch.float32)
    with torch.no_grad():
        return ids, torch.cat(eager(torch.tensor([ids]), output_attentions=True).attentions)


@pytest.fixture
def show(tmp_path):
    """Opens a page. The test fails if it logs an error or asks the network for anything."""
    from playwright.sync_api import sync_playwright

    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "install Chromium, or set CHROMIUM to its path"
    with sync_playwright() as playwright:
        page, faults = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))

        def open_page(html):
            (tmp_path / "page.html").write_text(html, encoding="utf-8")
            page.goto((tmp_path / "page.html").as_uri())
            return page

        yield open_page
    assert faults == []


def strongest(page):
    lit = page.eval_on_selector_all(
        "[data-weight]", "all => all.map((each) => [+each.dataset.weight, each.textContent])"
    )
    return sorted(lit, reverse=True)


def test_selecting_a_token_lights_what_the_model_looked_at(show, result, eager_maps, tokenizer):
    (ids, maps), texts, page = eager_maps, [token.text for token in result.tokens], show(result.to_html())
    rows = torch.stack([maps[layer, head, -len(texts) :] for layer, head in result.heads]).mean(0)
    eight, answer = texts.index("8"), page.locator("#answer span")
    in_fact = ids.index(tokenizer("8").input_ids[0], ids.index(tokenizer(" gate").input_ids[0]))
    answer.nth(eight).click()
    assert strongest(page)[0] == [pytest.approx(rows[eight, in_fact].item(), abs=1e-4), "8"]
    lit = page.locator(".source", has_text="8")
    assert lit.evaluate("(each) => getComputedStyle(each).backgroundColor") != "rgba(0, 0, 0, 0)"
    page.keyboard.press("ArrowRight")
    assert strongest(page)[0] == [pytest.approx(rows[eight + 1, in_fact + 1].item(), abs=1e-4), "2"]
    page.keyboard.press("Shift+ArrowLeft")
    assert [pytest.approx(rows[eight : eight + 2, in_fact].mean().item(), abs=1e-4), "8"] in strongest(page)
    assert FACT in "".join(page.locator(".source").all_text_contents())


def test_the_document_stays_text(show, result):
    page = show(result.to_html())
    assert page.text_content("#context") == CONTEXT and page.title() == QUESTION
    frame = show(result._repr_html_()).frame_locator("iframe")
    assert frame.locator("#context").text_content() == CONTEXT


def test_the_overview_sorts_and_opens_heads(show, result, eager_maps):
    page, entropies = show(result.to_html()), hfa.entropy(eager_maps[1]).mean(-1)
    page.select_option("#order", "entropy")
    page.locator("#grid button").last.click()
    layer, head = divmod(entropies.argmax().item(), 9)
    assert page.text_content("#head-name") == f"Layer {layer}, head {head}"
    assert float(page.text_content("#head-figures").split()[1]) == pytest.approx(entropies.max().item(), abs=0.006)
    assert f"pool {len(eager_maps[0])} \u00d7 {len(eager_maps[0])} tokens" in page.text_content("#notes")
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.click("#theme")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


def test_pages_for_a_text_and_for_saved_maps(show, model, tokenizer):
    page = show(views.page_of_text(model, tokenizer, "Zorb quil fenn mark. Zorb quil", "Repeats").html())
    assert strongest(page)[0][1] == " f" and page.is_hidden("#answer")
    page = show(
        views.page_of_saved(small()(torch.tensor([[5, 6, 7]]), output_attentions=True).attentions, "Saved").html()
    )
    assert page.locator("#grid button").count() == 8 and page.is_hidden("#reading")


def test_the_page_for_8000_tokens_and_a_long_answer_is_under_5_mb(show, model, tokenizer):
    context = tokenizer.decode(tokenizer(manual()[:60000], verbose=False).input_ids[:7800])
    html = hfa.trace(model, tokenizer, context, "Quote it.", answer=manual()[5000:6000], overview=True).to_html()
    print(f"page {len(html.encode()) / 1e6:.1f} MB")
    assert len(html.encode()) < 5e6 and show(html).text_content("#context") == context

import pickle
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_attn_scores as hfa

from ..support.prompts import prompt_for
from ..support.texts import FACT, QUESTION, SMOLLM, manual, with_a_fact
from .browser import HOSTILE, PHONE, lit, settled, token

pytestmark = pytest.mark.slow
OTHER = "The ferry leaves from Saint Anne."
CONTEXT, ANSWER = f"{OTHER}\n\n{with_a_fact()}\n{HOSTILE}", f"{FACT} {OTHER}"


@pytest.fixture(scope="module")
def result(model, tokenizer):
    return hfa.trace(model, tokenizer, CONTEXT, QUESTION, answer=ANSWER, overview=True)


def test_a_token_lights_what_eager_looked_at(visit, result, tokenizer):
    ids = prompt_for(tokenizer, CONTEXT, QUESTION).ids + tokenizer(ANSWER).input_ids[:-1]
    eager = AutoModelForCausalLM.from_pretrained(SMOLLM, attn_implementation="eager", dtype=torch.float32)
    texts, page = [each.text for each in result.tokens], visit(result.to_html())
    with torch.no_grad():
        maps = torch.cat(eager(torch.tensor([ids]), output_attentions=True).attentions)[:, :, -len(texts) :]
    in_fact = ids.index(tokenizer("8").input_ids[0], ids.index(tokenizer(" gate").input_ids[0]))
    token(page, texts.index("8"), "#queries").click()
    weights = maps[:, :, texts.index("8"), in_fact]
    best, weight = max(lit(page).items(), key=lambda each: each[1])
    assert token(page, best).text_content() == "8"
    assert weight == pytest.approx(sum(weights[head] for head in result.heads).item() / 8, abs=1e-3)
    page.select_option("#head", label="Layer {}, head {}".format(*result.heads[3]))
    assert lit(page)[best] == pytest.approx(weights[result.heads[3]].item(), abs=1e-3)
    page.select_option("#order", "entropy")
    entropies = hfa.entropy(maps).mean(-1)
    assert page.text_content("#grid button").split()[0] == "{}.{}".format(*divmod(int(entropies.argmin()), 9))


def test_sources_and_underlines_follow_the_selection(visit, result):
    page = visit(result.to_html(), **PHONE, permissions=["clipboard-read"])
    assert FACT in page.text_content("#sources li") and FACT in "".join(page.locator(".source").all_text_contents())
    token(page, len(result.tokens) - 2, "#queries").tap()
    assert OTHER in settled(page).text_content("#sources li")
    assert "".join(page.locator(".source").all_text_contents()).strip() == OTHER
    for part in ("#sources", ".source"):
        box = page.locator(part).first.bounding_box()
        assert box["x"] + box["width"] <= 390 and 0 < box["y"] < 844
    page.tap("#copy")
    assert page.evaluate("navigator.clipboard.readText()") == ANSWER


def test_the_document_stays_text(visit, result):
    page = visit(result.to_html())
    assert page.text_content("#keys") == CONTEXT and page.title() == QUESTION
    frame = visit(result._repr_html_()).frame_locator("iframe")
    frame.locator("#keys [data-weight]").first.wait_for()
    assert frame.locator("#keys").text_content() == CONTEXT


def test_statements_documents_and_effects(visit, model, tokenizer):
    result = hfa.trace(model, tokenizer, {"gates": FACT, "<boats>": OTHER}, QUESTION, answer=ANSWER, verify=True)
    page = visit(result.to_html())
    page.locator("#statements button").last.click()
    effect = result.statements[1].sources[0].effect
    assert f"{OTHER} · <boats> · hiding it costs {effect:.1f} nats" in settled(page).text_content("#sources li")
    assert page.locator("#keys h3").all_text_contents() == ["gates", "<boats>"]


def test_the_way_through_the_thinking_and_what_was_not_read(visit, model, tokenizer, tmp_path):
    (tmp_path / "a.html").write_text(f"<h1>Gates</h1><p>{OTHER} {FACT}</p><img src='map.png'>")
    document, thinking = hfa.read_document(tmp_path / "a.html"), f"{FACT} Good, <b>very</b>."
    result = hfa.trace(model, tokenizer, document, QUESTION, answer=f"<think>{thinking}</think>So type 48213.")
    page = visit(result.to_html())
    assert page.text_content("#sources li .step") == f"through the thinking: {FACT}"
    assert result.sources[0].place in page.text_content("#sources li")
    assert page.text_content("#thinking p") == thinking and page.text_content("#notices") == "Not read: 1 picture."
    token(page, len(result.tokens) - 3, "#queries").click()
    assert FACT in settled(page).text_content("#sources li") and "through" in page.text_content("#sources li")


def test_a_trace_that_version_0_1_0_pickled(visit):
    released = pickle.loads((Path(__file__).parents[1] / "analysis/fixtures/results_0.1.0.pickle").read_bytes())
    page = visit(released["trace"].to_html())
    assert "One fish." in page.text_content("#sources li") and lit(page)
    page.locator("#grid button").last.click()
    assert page.text_content("#precision") == "pooled only"


def test_the_page_for_8000_tokens_and_a_long_answer_is_under_5_mb(visit, model, tokenizer):
    context = tokenizer.decode(tokenizer(manual()[:60000], verbose=False).input_ids[:7800])
    html = hfa.trace(model, tokenizer, context, "Quote it.", answer=manual()[5000:6000], overview=True).to_html()
    assert len(html) < 5e6 and visit(html).text_content("#keys") == context

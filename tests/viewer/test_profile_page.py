"""The page on which a head opens its examples."""

import json

import pytest

import hf_attn_scores as hfa
from hf_attn_scores_cli import main

from .browser import HOSTILE, PHONE

pytestmark = pytest.mark.slow
TEXTS = ["Mr Dursley met Mrs Figg, and Mr Dursley left.", "<b>x</b> </script> <b>x</b>", "مرحبا بالعالم مرحبا بالعالم"]


@pytest.mark.parametrize("screen", [{}, PHONE], ids=["desktop", "phone"])
def test_the_command_s_page_has_the_examples_that_it_prints(visit, tmp_path, capsys, screen):
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": each}) for each in [*TEXTS, HOSTILE]))
    options = ["--model", "distilbert/distilgpt2", "--html", str(tmp_path / "a.html"), "--json", "--examples", "4"]
    assert not main(["heads", str(tmp_path / "a.jsonl"), *options])
    row = json.loads(capsys.readouterr().out)[4 * 12 + 11]
    page = visit((tmp_path / "a.html").read_text(), **screen)
    page.select_option("#score", "previous_token")
    page.get_by_label("Layer 4, head 11:").click()
    examples = row["examples"]["previous_token"]
    expected = [each[part] for each in examples for part in ("query", "key")]
    assert page.locator(".excerpt").all_text_contents() == [x["before"] + x["token"] + x["after"] for x in expected]
    assert page.locator("#examples b").all_text_contents() == [f"{each['score']:.1%}" for each in examples]
    assert page.locator(".excerpt[dir=rtl]").count() == 2 and page.title() == "Heads"
    assert page.locator("#examples li").first.bounding_box()["y"] < page.viewport_size["height"]
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
    page.reload()
    assert page.text_content("#name") == "Layer 4, head 11" and page.input_value("#score") == "previous_token"


def test_a_vowel_sign_is_marked_with_its_letter(visit, model, tokenizer):
    page = visit(hfa.profile_heads(model, tokenizer, ["ดีดีดี"], examples=1, progress=False).to_html())
    page.select_option("#score", "entropy")
    assert page.locator("mark").all_text_contents() == ["ดี", "ดี"]


def test_a_profile_with_no_examples_says_how_to_get_them(visit, model, tokenizer):
    page = visit(hfa.profile_heads(model, tokenizer, ["a b c"], progress=False).to_html())
    assert "examples=5" in page.text_content("#remark") and "No pair" in page.text_content("#range")

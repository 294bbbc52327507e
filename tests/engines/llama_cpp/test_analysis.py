import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from llama_cpp import Llama

import hf_attn_scores as hfa
from hf_attn_scores.llama_cpp.attentions import Attentions
from hf_attn_scores.llama_cpp.tokenizer import GgufTokenizer
from hf_attn_scores_cli import main

from ...support import oracle
from ...support.oracle import assert_close
from ...support.pages import run_code_of
from ...support.texts import FACT, QUESTION, SMOLLM, with_a_fact
from .. import tracing
from ..checkpoints import eager, eager_model, gguf, tokenizer, tokens
from ..docstrings import assert_example_runs
from .runs import F32


@pytest.mark.parametrize("options", tracing.CASES)
def test_trace(load, options):
    tracing.assert_traces_as_transformers_does(load(n_ctx=1024, **F32), options)


def test_verify(load):
    tracing.assert_verifies_by_deleting_and_takes_any_prompt(load(n_ctx=1024, **F32))


def test_trace_prefers_heads_that_see_the_whole_text(load):
    result = hfa.trace(load("gpt_oss", n_ctx=1024), None, with_a_fact(), QUESTION, answer="So")
    assert [layer for layer, _ in result.heads] == [1] * 4 + [0] * 4


def test_the_command_takes_a_gguf(tmp_path, capsys):
    (file := tmp_path / "notes.txt").write_text(with_a_fact())
    arguments = ["trace", str(file), "-q", QUESTION, "--json", "--max-new-tokens", "20", "--model"]
    assert main([*arguments, gguf(SMOLLM), "--html", str(tmp_path / "page.html")]) == 0
    result = json.loads(capsys.readouterr().out)
    assert "48213" in result["answer"] and result["sources"][0]["text"] == FACT and (tmp_path / "page.html").exists()
    (tmp_path / "broken.gguf").write_text("not a model")
    for name in ("broken.gguf", "missing.gguf"):
        assert main([*arguments, str(tmp_path / name)]) == 1 and name in capsys.readouterr().err


@pytest.fixture(scope="module", params=[SMOLLM, "gemma2"])
def vocabulary(request):
    return Llama(gguf(request.param), vocab_only=True, verbose=False)


@settings(max_examples=60)
@given(st.lists(st.sampled_from(["a", "Bee", " ", "\n", "é", "你", "🙂", "</s>", "<|im_end|>", "-" * 70]), max_size=12))
def test_offsets_cover_the_text(vocabulary, pieces):
    own = GgufTokenizer(vocabulary)
    has_every_byte = own.chat_template is not None
    text = "".join(piece for piece in pieces if has_every_byte or piece in ("a", "Bee", " ", "é", "</s>"))
    encoded = own(text)
    assert {place for span in encoded["offset_mapping"] for place in range(*span)} == set(range(len(text)))
    if has_every_byte:
        theirs = tokenizer()(text, return_offsets_mapping=True)
        assert (encoded["input_ids"], encoded["offset_mapping"]) == (theirs.input_ids, theirs.offset_mapping)


def test_the_sampler_s_statistics_equal_those_from_eager(load):
    llama, seen = load(**F32), []
    sampler = hfa.EntropySampler(llama, lambda scores, statistics: seen.append(statistics) or -scores, layers=[5, -1])
    llama.create_completion(tokens(20), max_tokens=3, temperature=0, repeat_penalty=1, logits_processor=[sampler])
    ids = llama.input_ids[:22].tolist()
    logits, attentions = eager_model(SMOLLM)(torch.tensor([ids])).logits[0, 19:], eager(SMOLLM, ids)
    assert ids[20:] == logits[:2].argmin(1).tolist()
    rows = torch.cat([attentions[layer][0, :, 19:] for layer in (5, 29)])
    assert_close(torch.cat([each.attention_entropy for each in seen]), oracle.entropy(rows).mean(0), 1e-4)
    assert_close(torch.cat([each.attention_varentropy for each in seen]), oracle.varentropy(rows).mean(0), 1e-4)
    assert_close(torch.cat([each.logit_entropy for each in seen]), oracle.entropy(logits.softmax(1)), 1e-4)


def test_no_policy_talks_past_the_end(load):
    llama = load()
    sampler = hfa.EntropySampler(llama, lambda scores, _: scores.index_fill(1, torch.tensor([2]), -torch.inf))
    chat = [{"role": "user", "content": "What is 2 + 2? Be brief."}]
    reply = llama.create_chat_completion(chat, max_tokens=100, temperature=0, logits_processor=[sampler])
    assert reply["choices"][0]["finish_reason"] == "stop"


def test_an_error_in_a_policy_is_raised(load):
    llama = load("gpt_oss")
    sampler = hfa.EntropySampler(llama, lambda scores, _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        llama.create_completion(tokens(5), logits_processor=[sampler])
    del sampler
    assert llama.create_completion(tokens(5), max_tokens=2)["usage"]["completion_tokens"] > 0


@pytest.mark.parametrize("owner", [hfa.llama_cpp.capture, Attentions])
def test_the_example_in_a_docstring(load, owner):
    assert_example_runs(owner, llama=load())


def test_the_code_in_the_docs_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "smollm2.gguf").symlink_to(gguf(SMOLLM))
    run_code_of("docs/llama-cpp.md")

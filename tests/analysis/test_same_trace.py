"""A trace depends on the model and the text alone: not on other threads, the generation config or earlier traces."""

import concurrent.futures
import threading

import peft
import pytest
import torch
from transformers import GenerationConfig

import hf_attn_scores as hfa
from hf_attn_scores.analysis.tracing import conversations, induction_heads, prompts, ranking

from ..support.models import build, config_of, pair, small

pytestmark = pytest.mark.filterwarnings("ignore:Position ids are not supported")
CONTEXT, QUESTION = "The museum opens at nine. The key is in the greenhouse. Dogs must be on a lead.", "Where is it?"
OTHER = "Rent is 940 euros. The tenant is Ada Byrne. The deposit is two months. No pets are allowed."
HEADS = [(0, 1), (1, 2)]


@pytest.fixture(autouse=True)
def every_source_counts(monkeypatch):
    monkeypatch.setattr(ranking, "CLEAR_SHARE", 0)


def traced(model, tokenizer, context=CONTEXT, **options):
    result = hfa.trace(model, tokenizer, context, QUESTION, **{"heads": HEADS, "max_new_tokens": 6, **options})
    assert result.tokens[0].sources
    return result.answer, result.tokens, result.statements, result.heads


def test_threads_get_their_serial_results(tokenizer):
    model = small(vocab_size=len(tokenizer), attention_dropout=0.5).train()
    serial = [traced(model, tokenizer, text, verify=True) for text in (CONTEXT, OTHER)]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda text: traced(model, tokenizer, text, verify=True), [CONTEXT, OTHER] * 3))
    assert results == serial * 3 and all(module.training for module in model.modules())


@pytest.mark.parametrize("analysis", ["trace", "profile_heads"])
def test_an_analysis_and_another_thread_s_generate_leave_each_other_alone(tokenizer, analysis):
    model, prompt, main = (
        small(vocab_size=len(tokenizer)),
        tokenizer(OTHER * 3, return_tensors="pt"),
        threading.get_ident(),
    )

    def logits():
        return torch.stack(
            model.generate(**prompt, max_new_tokens=2, output_logits=True, return_dict_in_generate=True).logits
        )

    def analyse():
        if analysis == "trace":
            return traced(model, tokenizer, verify=True, max_new_tokens=2)
        return list(hfa.profile_heads(model, tokenizer, [CONTEXT], progress=False))

    def interrupt(*_):
        if threading.get_ident() == main:
            meanwhile.append(pool.submit(logits).result())

    alone, expected, meanwhile = logits(), analyse(), []
    with concurrent.futures.ThreadPoolExecutor(1) as pool, model.model.layers[1].register_forward_pre_hook(interrupt):
        assert str(analyse()) == str(expected)
    assert meanwhile and all(torch.equal(each, alone) for each in meanwhile)


@pytest.mark.parametrize(
    "options",
    [
        {"prefill_chunk_size": 16},
        {"prompt_lookup_num_tokens": 3},
        {"guidance_scale": 3.0},
        {"stop_strings": ["e"]},
        {"do_sample": True, "temperature": 5.0, "num_return_sequences": 2},
        {"num_beams": 3, "length_penalty": 2.0},
        {"repetition_penalty": 0.1, "no_repeat_ngram_size": 1, "forced_eos_token_id": 7},
        {"cache_implementation": "static"},
        {"use_cache": False, "max_length": 20, "max_new_tokens": 2, "max_time": 1e-9},
        {"return_dict_in_generate": True, "output_attentions": True, "output_scores": True},
    ],
    ids=str,
)
def test_the_generation_config_changes_nothing(tokenizer, options):
    model = small(vocab_size=len(tokenizer))
    expected = traced(model, tokenizer)
    model.generation_config = config = GenerationConfig(**options)
    assert traced(model, tokenizer) == expected and config == GenerationConfig(**options)


@pytest.mark.filterwarnings("ignore:.*reads it again", "ignore:flash_scores agrees with SDPA")
@pytest.mark.parametrize("kind", ["moshi", "llama"])
def test_a_window_that_only_the_cache_keeps_holds_under_verify(tokenizer, kind):
    model = build(config_of(kind, vocab_size=len(tokenizer), sliding_window=16, ffn_dim=32))
    answer = traced(model, tokenizer)[0]
    assert traced(model, tokenizer, verify=True)[0] == answer
    assert hfa.trace(model, tokenizer, CONTEXT, [QUESTION] * 2, heads=HEADS, max_new_tokens=6)[1].answer == answer


@pytest.mark.parametrize("change", ["load_state_dict", "through data", "adapter"])
def test_the_heads_follow_the_weights(tokenizer, monkeypatch, change):
    model = small(vocab_size=len(tokenizer), num_hidden_layers=4)
    lora = peft.LoraConfig(target_modules=["q_proj", "k_proj"], init_lora_weights=False, lora_alpha=64)
    model = peft.get_peft_model(model, lora) if change == "adapter" else model
    search, searches = induction_heads._search, []
    monkeypatch.setattr(induction_heads, "_search", lambda *args: searches.append(1) or search(*args))

    def heads():
        return traced(model, tokenizer, heads=None, answer="shed")[-1]

    before = heads()
    assert heads() == before and len(searches) == 1
    if change == "adapter":
        model.base_model.disable_adapter_layers()
    elif change == "through data":
        for layer in model.model.layers:
            layer.self_attn.q_proj.weight.data.neg_()
    else:
        model.load_state_dict({name: weight.flip(0) for name, weight in model.state_dict().items()})
    after = heads()
    induction_heads._found.clear()
    assert before != after == heads()


@torch.no_grad()
@pytest.mark.parametrize(
    "options", [{"max_new_tokens": 1}, {"answer": "shed"}, {"answer": "shed", "verify": True}], ids=str
)
@pytest.mark.parametrize("method", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_virtual_tokens_shift_no_source(tokenizer, method, options):
    def tuned(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, method(task_type="CAUSAL_LM", num_virtual_tokens=8)).eval()

    model, eager = map(tuned, pair(vocab_size=len(tokenizer)))
    sources = traced(model, tokenizer, **options)[1][0].sources
    prompt = prompts.build_prompt(tokenizer, *conversations.chats_about(CONTEXT, QUESTION, None, None))
    ids, start = torch.tensor([prompt.ids]), prompt.text.index(CONTEXT)
    maps = eager(input_ids=ids, attention_mask=torch.ones_like(ids), output_attentions=True).attentions
    row = sum(maps[layer][0, head, -1, 8:] for layer, head in HEADS) / 2
    for source in sources:
        own = [n for n, (_, end) in enumerate(prompt.offsets) if source.start < end - start <= source.end]
        assert source.score == pytest.approx(float(row[own].sum()), abs=1e-5)


def test_an_encoder_decoder_with_virtual_tokens_is_refused(tokenizer):
    tuning = peft.PromptTuningConfig(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=4)
    model = peft.get_peft_model(small("t5", vocab_size=len(tokenizer)), tuning)
    with pytest.raises(ValueError, match="virtual tokens"):
        traced(model, tokenizer)
    with pytest.raises(ValueError, match="virtual tokens"):
        traced(model, tokenizer, answer="shed")


def test_a_model_that_prunes_its_cache_is_refused(tokenizer):
    model = small(vocab_size=len(tokenizer))
    model.register_forward_hook(lambda _, args, output: output.past_key_values.crop(-5))
    with pytest.raises(ValueError, match="prunes its cache"):
        traced(model, tokenizer)


@pytest.mark.parametrize("heads", [[(True, 0)], [(0, 1.5)], [("0", "1")]], ids=str)
def test_heads_are_whole_numbers(tokenizer, heads):
    with pytest.raises(TypeError, match="pairs of numbers"):
        traced(small(vocab_size=len(tokenizer)), tokenizer, heads=heads)


def test_the_heads_are_the_model_s_own_inside_an_edit_and_after_it(tokenizer):
    model, fresh = (small("gpt_oss", vocab_size=len(tokenizer), num_hidden_layers=6) for _ in range(2))
    expected = traced(fresh, tokenizer, heads=None, answer="shed")
    with hfa.edit(model, keys=slice(12, 110), queries=slice(100, None)), hfa.edit(model, keys=[-20]):
        assert traced(model, tokenizer, heads=None, answer="shed", verify=True)[-1] == expected[-1]
    assert traced(model, tokenizer, heads=None, answer="shed") == expected

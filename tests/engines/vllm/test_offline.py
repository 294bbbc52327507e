"""With one rank, in this process. `make test-engines` runs this file with each model runner."""

import pytest
from vllm import SamplingParams

import hf_attn_scores as hfa
from hf_attn_scores.vllm import generate, sequence, transfer

from ...support.texts import SMOLLM
from .. import tracing
from ..checkpoints import assert_like_eager, folder, tokens
from ..docstrings import assert_example_runs
from . import checks
from .checks import GREEDY, assert_all_like_eager, prompts
from .launch import IS_V2, engine

only_v1 = pytest.mark.skipif(IS_V2, reason="the runner plays no part")


def capturer(llm):
    return llm.collective_rpc(lambda worker: worker._hfa_capturer)[0]


class TestSmolLM2:
    @pytest.fixture(scope="class")
    @staticmethod
    def llm():
        with engine(SMOLLM, max_num_batched_tokens=64, max_num_seqs=8) as llm:
            yield llm

    def test_batches_with_chunked_prefill_and_a_repeated_prefix(self, llm):
        batch = prompts(tokens(100), tokens(70) + tokens(9, skip=200), tokens(1), tokens(100))
        llm.generate(batch[0], GREEDY)
        assert llm.generate(batch[0], GREEDY)[0].num_cached_tokens == 96
        assert_all_like_eager(generate(llm, batch, GREEDY), SMOLLM)

    @only_v1
    def test_chosen_heads_rows_and_readouts(self, llm):
        checks.assert_choices_work(llm, SMOLLM, [(20, 7), (3, 0), (20, 1), (20, 8)])

    @only_v1
    @pytest.mark.parametrize("options", tracing.CASES)
    def test_trace(self, llm, options):
        tracing.assert_traces_as_transformers_does(llm, options)

    @only_v1
    def test_verify(self, llm):
        tracing.assert_verifies_by_deleting_and_takes_any_prompt(llm)

    @only_v1
    @pytest.mark.parametrize("owner", [generate, hfa.vllm.Worker])
    def test_the_example_in_a_docstring(self, llm, owner):
        assert_example_runs(owner, llm=llm)

    @only_v1
    def test_a_stop_string(self, llm):
        params = SamplingParams(temperature=0, max_tokens=20, stop=" 7")
        (output,) = generate(llm, "1, 2, 3, 4, 5,", params)
        assert output.outputs[0].text == " 6,"
        assert_all_like_eager([output], SMOLLM)


class TestGptOss:
    @pytest.fixture(scope="class")
    @staticmethod
    def llm():
        options = {"max_model_len": 160, "max_num_batched_tokens": 48, "max_num_seqs": 8, "num_gpu_blocks_override": 14}
        with engine(folder("gpt_oss"), skip_tokenizer_init=True, **options) as llm:
            yield llm

    def test_sinks_windows_and_end_tokens(self, llm):
        checks.assert_gpt_oss_works(llm)

    def test_each_of_several_samples_has_its_own(self, llm):
        params = [SamplingParams(n=3, max_tokens=4), SamplingParams(n=2, max_tokens=2)]
        outputs = generate(llm, prompts(tokens(40), tokens(7)), params)
        assert len({tuple(each.token_ids) for each in outputs[0].outputs}) == 3 and params[0].extra_args is None
        assert_all_like_eager(outputs, "gpt_oss")

    def test_preempted_requests(self, llm, monkeypatch):
        scheduler, preempted = llm.llm_engine.engine_core.engine_core.scheduler, []
        preempt = scheduler._preempt_request
        monkeypatch.setattr(scheduler, "_preempt_request", lambda *a, **k: preempted.append(a) or preempt(*a, **k))
        batch = prompts(*(tokens(28, skip=30 * number) for number in range(6)))
        outputs = generate(llm, batch, SamplingParams(temperature=0, max_tokens=12, ignore_eos=True))
        assert preempted
        assert_all_like_eager(outputs, "gpt_oss")
        assert (capturer(llm)._held, capturer(llm)._sequences) == (0, {})

    def test_other_requests_are_left_alone(self, llm, monkeypatch):
        monkeypatch.setattr(capturer(llm), "_entries", calls := checks.Counted(capturer(llm)._entries))
        plain = llm.generate(prompts(tokens(9)), GREEDY)
        assert calls.count == 0 and not hasattr(plain[0].outputs[0], "attentions")
        llm.enqueue(prompts(tokens(50, skip=9)), GREEDY)
        other, ours = generate(llm, prompts(tokens(20)), GREEDY)
        assert calls.count and len(other.outputs[0].token_ids) == 3
        assert_all_like_eager([ours], "gpt_oss")
        assert not any("forward" in vars(layer.module.impl) for layer in capturer(llm).layers.values())

    @pytest.mark.parametrize("cause", ["the limit", "a fault"])
    def test_a_failure_costs_one_request_its_attentions_and_no_more(self, llm, monkeypatch, cause):
        batch, add = prompts(tokens(3), tokens(100)), sequence.CapturedSequence.add
        plain = llm.generate(batch, GREEDY)
        if cause == "the limit":
            monkeypatch.setattr(capturer(llm), "_limit", 150_000)
        else:
            monkeypatch.setattr(sequence.CapturedSequence, "add", lambda *a: add(*a) if a[2] < 40 else 1 / 0)
        message = "HF_ATTN_SCORES_CAPTURE_BYTES" if cause == "the limit" else "ZeroDivisionError"
        with pytest.warns(UserWarning, match=f"1 of the completions.*{message}"):
            short, long = generate(llm, batch, GREEDY)
        assert long.outputs[0].token_ids == plain[1].outputs[0].token_ids and capturer(llm)._held == 0
        assert_all_like_eager([short], "gpt_oss")
        with pytest.raises(RuntimeError, match=message):
            long.outputs[0].attentions[0]

    @pytest.mark.parametrize("stage", ["_entries", "__init__", "begin", "send", "deliver"])
    def test_a_fault_at_any_stage_of_a_step_costs_only_the_capture(self, llm, monkeypatch, stage):
        batch = prompts(tokens(20))
        (plain,) = llm.generate(batch, GREEDY)
        with monkeypatch.context() as patch, pytest.warns(UserWarning, match="ZeroDivisionError"):
            patch.setattr(
                capturer(llm) if stage == "_entries" else transfer.StepTransfer, stage, lambda *_, **__: 1 / 0
            )
            (output,) = generate(llm, batch, GREEDY)
        assert output.outputs[0].token_ids == plain.outputs[0].token_ids
        assert_all_like_eager(generate(llm, batch, GREEDY), "gpt_oss")

    @pytest.mark.parametrize(
        "order", [7, {"ticket": 1}, {"ticket": "", "heads": [[0, [1]]], "rows": "ab", "readout": 1}]
    )
    def test_a_malformed_order_does_not_reach_the_engine(self, llm, order):
        params = SamplingParams(max_tokens=2, ignore_eos=True, extra_args={"hf_attn_scores": order})
        assert len(llm.generate(prompts(tokens(5)), params)[0].outputs[0].token_ids) == 2


@only_v1
@pytest.mark.parametrize("name", ["gemma2", "bloom"])
def test_softcap_and_alibi(name):
    with engine(folder(name), skip_tokenizer_init=True) as llm:
        assert_all_like_eager(generate(llm, prompts(tokens(70), tokens(5)), GREEDY), name)


@only_v1
def test_half_precision(tmp_path):
    with engine(folder("gemma2"), skip_tokenizer_init=True, dtype="bfloat16") as llm:
        (output,) = generate(llm, prompts(tokens(40)), SamplingParams(max_tokens=1))
    hfa.save(output.outputs[0].attentions, tmp_path / "maps.safetensors")
    assert_like_eager(hfa.load(tmp_path / "maps.safetensors"), "gemma2", tokens(40), 2e-2)

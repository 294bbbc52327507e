"""A pickle names the modules of its classes, so results that version 0.1.0 made must still find theirs."""

import pickle
from pathlib import Path

import pytest
import torch

from hf_attn_scores.analysis.heads import HeadProfile, HeadScores
from hf_attn_scores.analysis.sampling import StepStatistics
from hf_attn_scores.analysis.tracing import AnswerToken, Source, Trace


@pytest.fixture(scope="module")
def released():
    return pickle.loads((Path(__file__).parent / "fixtures/results_0.1.0.pickle").read_bytes())


def test_a_trace(released):
    result = released["trace"]
    assert (type(result), type(result.sources[0]), type(result.tokens[0])) == (Trace, Source, AnswerToken)
    assert result.sources[0][:3] == ("One fish.", 0, 9) and '"pooled":' in result.to_html()
    assert result.statements[0].sources == result.sources and result.fields == {} and "One fish." in repr(result)
    assert (result.sources[0].document, result.sources[0].effect) == (None, None)


def test_a_profile_and_a_step_s_statistics(released):
    assert (type(released["profile"]), type(released["profile"][0])) == (HeadProfile, HeadScores)
    assert type(released["statistics"]) is StepStatistics


def test_a_llama_cpp_capture_that_has_not_been_read(released):
    assert torch.allclose(released["llama_cpp"][-1], torch.tensor([1.0, 2, 3]).log().expand(1, 2, 3), atol=1e-6)


def test_a_vllm_capture_that_failed(released):
    with pytest.raises(RuntimeError, match="not captured"):
        released["vllm"][0]

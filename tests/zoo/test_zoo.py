import pytest

from . import table
from .kinds import CASES
from .verdicts import Verdict, outcome

# One for each mechanism: latent attention, sparse indices, chunks, sinks, hybrids, windows both ways, compressed keys,
# attention in a model's own code, and each way to join towers.
REPRESENTATIVE = {
    **{
        ("causal", name): Verdict.EXACT for name in ("deepseek_v3", "deepseek_v32", "llama4_text", "granite_swa", "opt")
    },
    **{("causal", name): Verdict.EXACT for name in ("gemma4_text", "qwen3_next", "diffllama", "doge", "deepseek_v4")},
    **{("causal", name): Verdict.EXACT for name in ("bloom", "mpt", "gpt_neo", "git")},
    ("causal", "recurrent_gemma"): Verdict.AS_SDPA,
    ("masked", "modernbert"): Verdict.EXACT,
    ("masked", "deberta-v2"): Verdict.EXACT,
    ("masked", "longformer"): Verdict.AS_EAGER,
    ("seq2seq", "bart"): Verdict.EXACT,
    ("seq2seq", "t5gemma"): Verdict.EXACT,
    **{("image-text", name): Verdict.EXACT for name in ("qwen2_5_vl", "mllama", "idefics", "florence2")},
    ("CLIP-like", "siglip"): Verdict.EXACT,
    ("vision", "detr"): Verdict.EXACT,
    ("audio", "whisper"): Verdict.EXACT,
}
EXPECTED = table.expected()


@pytest.mark.parametrize(("kind", "model_type"), REPRESENTATIVE)
def test_a_representative_type(kind, model_type):
    result = outcome(kind, model_type)
    assert result.verdict is REPRESENTATIVE[kind, model_type]
    if EXPECTED:
        assert result.refusals == EXPECTED[kind, model_type].refusals


def test_the_docs_show_the_recorded_outcomes():
    assert table.PAGE.read_text().endswith(table.markdown())


def _is_checked(case):
    """A type that is recorded as unchecked would run nothing of ours."""
    return case not in EXPECTED or EXPECTED[case].verdict is not Verdict.UNCHECKED


@pytest.mark.zoo
@pytest.mark.parametrize(("kind", "model_type"), [case for case in CASES if _is_checked(case)])
def test_a_type_is_right_or_says_why_not(kind, model_type):
    result = outcome(kind, model_type)
    if EXPECTED:
        assert result == EXPECTED.get((kind, model_type)), f"If that is right, run python -m tests.zoo {model_type}"

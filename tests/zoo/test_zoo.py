import pytest

from . import table
from .verdicts import CASES, Verdict, verdict

# One for each mechanism: latent attention, sparse indices, chunks, sinks, hybrids, windows both ways.
REPRESENTATIVE = {
    **{
        ("causal", name): Verdict.EXACT for name in ("deepseek_v3", "deepseek_v32", "llama4_text", "granite_swa", "opt")
    },
    **{("causal", name): Verdict.EXACT for name in ("gemma4_text", "qwen3_next", "diffllama", "doge")},
    **{("causal", name): Verdict.AS_EAGER for name in ("bloom", "mpt", "gpt_neo", "git")},
    ("causal", "recurrent_gemma"): Verdict.AS_SDPA,
    ("masked", "modernbert"): Verdict.EXACT,
    ("masked", "deberta-v2"): Verdict.AS_EAGER,
    ("seq2seq", "bart"): Verdict.EXACT,
    ("seq2seq", "t5gemma"): Verdict.EXACT,
}
EXPECTED = table.expected()


@pytest.mark.parametrize(("kind", "model_type"), REPRESENTATIVE)
def test_a_representative_type(kind, model_type):
    assert verdict(kind, model_type) is REPRESENTATIVE[kind, model_type]


def test_the_docs_show_the_recorded_verdicts():
    assert table.PAGE.read_text().endswith(table.markdown())


# A type that is recorded as unchecked would run nothing of ours.
@pytest.mark.zoo
@pytest.mark.parametrize(("kind", "model_type"), [each for each in CASES if EXPECTED.get(each) != Verdict.UNCHECKED])
def test_a_type_is_right_or_says_why_not(kind, model_type):
    result = verdict(kind, model_type)
    if EXPECTED:
        assert result is EXPECTED[kind, model_type]

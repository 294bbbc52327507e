import pytest

from . import table
from .verdicts import KINDS, Verdict, verdict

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
DOCUMENTED = table.read()


@pytest.mark.parametrize(("kind", "model_type"), REPRESENTATIVE)
def test_a_representative_type(kind, model_type):
    assert verdict(kind, model_type) is REPRESENTATIVE[kind, model_type]


@pytest.mark.zoo
@pytest.mark.parametrize(("kind", "model_type"), [(kind, name) for kind in KINDS for name in KINDS[kind][1]])
def test_a_type_is_right_or_says_why_not(kind, model_type):
    result = verdict(kind, model_type)
    if DOCUMENTED:
        assert result is DOCUMENTED[kind, model_type]
    if result is Verdict.UNCHECKED:
        pytest.skip(result.value)

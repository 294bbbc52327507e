"""How one model type fares under flash_scores. Anything that differs from eager in silence raises."""

import contextlib
import enum
import warnings

import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM
from transformers.models.auto import modeling_auto

import hf_attn_scores as hfa
from hf_attn_scores import errors

from ..models import batch, build
from ..oracle import assert_close
from .shrinking import small_config

KINDS = {
    "causal": (AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": (AutoModelForMaskedLM, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "seq2seq": (AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
}
_TOKENS, _MOST_PARAMETERS = 19, 50e6


class Verdict(enum.Enum):
    EXACT = "Exact, with lazy maps"
    PARTLY_LAZY = "Exact; layers of another kind keep their own dense output"
    AS_EAGER = "Runs as eager, and warns"
    AS_SDPA = "Agrees with SDPA where eager sees the future, and warns"
    REFUSED = "Refused, with the reason"
    NO_ATTENTION = "Returns no attentions under eager either"
    UNCHECKED = "Not checked: this test cannot shrink it"


def _batches(kind):
    padded = batch(_TOKENS, side="left" if kind == "causal" else "right")
    extra = {"decoder_input_ids": padded["input_ids"].clamp(min=2)} if kind == "seq2seq" else {}
    return [{"input_ids": padded["input_ids"].clamp(min=2), **extra}, {**padded, **extra}]


def _run(model, inputs):
    torch.manual_seed(0)
    output = model(**inputs, output_attentions=True)
    maps = [a for name in output if name.endswith("attentions") for a in output[name] if isinstance(a, torch.Tensor)]
    return output.logits, maps


def _generated_logits(model, inputs):
    options = {"do_sample": False, "num_beams": 1, "pad_token_id": 0, "output_logits": True, "output_attentions": True}
    prompt = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    torch.manual_seed(0)
    return torch.stack(model.generate(**prompt, max_new_tokens=3, return_dict_in_generate=True, **options).logits)


def _working_eager(kind, model_type):
    found = None
    for depth in (4, None):
        with contextlib.suppress(Exception):  # the config is at fault: nothing of ours runs here
            config = small_config(model_type, depth, **({"is_decoder": True} if kind == "causal" else {}))
            with torch.device("meta"):
                if build(config, "eager", KINDS[kind][0]).num_parameters() > _MOST_PARAMETERS:
                    continue
            eager = build(config, "eager", KINDS[kind][0])
            results = [_run(eager, inputs) for inputs in _batches(kind)]
            found = (config, eager, results) if results[0][0].isfinite().all() else found
        if found and found[2][0][1]:
            break
    return found


def _compare(kind, model, eager, expected):
    for inputs, (eager_logits, eager_maps) in zip(_batches(kind), expected):
        logits, maps = _run(model, inputs)
        real = inputs.get("attention_mask", torch.ones(2, _TOKENS)).bool()
        rows = real if logits.shape[:2] == real.shape else ...
        assert_close(logits[rows], eager_logits[rows], 1e-4)
        for ours, theirs in zip(maps, eager_maps, strict=True):
            rows = real if theirs.dim() == 4 and theirs.shape[::2] == real.shape else ...
            assert_close(ours.transpose(1, 2)[rows], theirs.transpose(1, 2)[rows], 1e-4)
    generated = None
    with contextlib.suppress(Exception):
        generated = _generated_logits(eager, inputs)
    if generated is not None:
        assert_close(_generated_logits(model, inputs), generated, 1e-4)
    return [isinstance(each, hfa.AttentionMap) for each in maps]


@torch.no_grad()
def verdict(kind, model_type):
    errors._already_said.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")

        def warned(words):
            return any(words in str(warning.message) for warning in caught)

        if (found := _working_eager(kind, model_type)) is None:
            return Verdict.UNCHECKED
        config, eager, expected = found
        try:
            lazy = _compare(kind, build(config, auto=KINDS[kind][0]), eager, expected)
        except NotImplementedError as error:
            if "flash_scores" not in str(error):
                raise
            return Verdict.REFUSED
        except AssertionError:
            if not warned("agrees with SDPA"):
                raise
            sdpa = build(config, "sdpa", KINDS[kind][0])
            for inputs in _batches(kind):
                assert_close(_run(build(config, auto=KINDS[kind][0]), inputs)[0], sdpa(**inputs).logits, 1e-4)
            return Verdict.AS_SDPA
    if any(lazy):
        return Verdict.EXACT if all(lazy) else Verdict.PARTLY_LAZY
    assert not lazy or warned("nothing from flash_scores"), "it returned dense maps without a warning"
    return Verdict.AS_EAGER if lazy else Verdict.NO_ATTENTION

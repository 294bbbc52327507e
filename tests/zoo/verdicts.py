"""How one model type fares under flash_scores. Anything that differs from eager in silence raises."""

import enum
import re
import warnings
from typing import NamedTuple
from unittest import mock

import torch

import hf_attn_scores as hfa
from hf_attn_scores import errors
from hf_attn_scores.hf.compat import class_routes_attention

from . import features
from .comparing import assert_same_predictions
from .outputs import compare_forward, compare_generate
from .reference import empty_rows
from .refusals import reason_refused
from .stacks import stacks_of
from .subjects import find_subject


class Verdict(enum.Enum):
    EXACT = "Exact, with lazy maps"
    PARTLY_LAZY = "Exact; layers of another kind keep their own dense output"
    AS_EAGER = "Runs as it was written, and warns"
    AS_SDPA = "Agrees with SDPA where eager sees the future, and warns"
    MASKS_AS_SDPA = "Agrees with SDPA on boolean masks and fully masked rows"
    REFUSED = "Refused, with the reason"
    NO_ATTENTION = "Returns no attentions under eager either"
    UNCHECKED = "Not checked: this test cannot shrink it or make its inputs"


class Outcome(NamedTuple):
    verdict: Verdict
    refusals: dict  # the reason, for each feature that does not apply


def _has_mask_that_eager_misreads(calls):
    masks = (call.mask for call in calls if call.mask is not None)
    return any(mask.dtype == torch.bool or empty_rows(mask).any() for mask in masks)


def _has_own_code(model, results):
    return any(results[path] and not class_routes_attention(type(model.get_submodule(path))) for path in results)


def _is_unsorted(subject, model, stacks, results):
    """Whether layers with code of their own have kept this test from telling the stacks apart."""
    if not stacks.main or not _has_own_code(model, {path: results[path] for path in stacks.main.values()}):
        return not stacks.main and _has_own_code(model, results)
    kinds = {re.sub(r"\d+", "", path) for path in stacks.main.values()}
    return len(kinds) > 1 or (subject.has_decoder and not stacks.cross)


def _refusals(subject, model, as_sdpa, stacks, results):
    generated = compare_generate(subject, model, as_sdpa) if subject.generates else None
    editing = (subject, model, as_sdpa, stacks, generated is not None)
    if _is_unsorted(subject, model, stacks, results):
        reasons = dict.fromkeys(("record", "edit"), "Not checked: this test cannot tell which layers read the input")
    else:
        reasons = {
            "record": reason_refused(features.check_numbers, subject, model, results, stacks),
            "edit": reason_refused(features.check_edit, *editing),
            "decoder edit": subject.has_decoder and reason_refused(features.check_decoder_edit, *editing),
        }
    if generated:
        reasons["stitch"] = reason_refused(features.check_stitch, subject, stacks, *generated)
    elif subject.generates:
        reasons["generate"] = "Not checked: eager cannot generate from this test's inputs"
    return {feature: reason for feature, reason in reasons.items() if reason}


def _outcome(subject, output, calls, warned):
    model, departure = subject.twin("flash_scores"), None
    try:
        maps, results = compare_forward(subject, model, False, bool(calls))
    except AssertionError:
        if not (warned("agrees with SDPA") or _has_mask_that_eager_misreads(calls)):
            raise
        departure = Verdict.AS_SDPA if warned("agrees with SDPA") else Verdict.MASKS_AS_SDPA
        if subject.eager._supports_sdpa:
            sdpa = subject.twin("sdpa")
            for inputs in (subject.inputs, subject.padded_inputs):
                assert_same_predictions(subject.run(model, inputs), sdpa(**inputs), {})
        maps, results = compare_forward(subject, model, True, bool(calls))
    stacks = stacks_of(subject, output, calls, _has_own_code(model, results))
    refusals = _refusals(subject, model, departure is not None, stacks, results)
    # Qwen2-VL's vision tower lists its hidden states [N, D] as attentions.
    are_lazy = [isinstance(a, hfa.AttentionMap) for each in (maps, *results.values()) for a in each if a.dim() > 2]
    if any(are_lazy):
        return Outcome(departure or (Verdict.EXACT if all(are_lazy) else Verdict.PARTLY_LAZY), refusals)
    assert not maps or warned("gives no lazy maps"), "it returned dense maps without a warning"
    return Outcome(Verdict.AS_EAGER if maps else Verdict.NO_ATTENTION, refusals)


@torch.no_grad()
@mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # some default configs name a backbone on the Hub
def outcome(kind, model_type):
    errors._already_said.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if (found := find_subject(kind, model_type)) is None:
            return Outcome(Verdict.UNCHECKED, {})
        try:
            return _outcome(*found, lambda words: any(words in str(warning.message) for warning in caught))
        except NotImplementedError as error:
            if "flash_scores" not in str(error):
                raise
            return Outcome(Verdict.REFUSED, {})

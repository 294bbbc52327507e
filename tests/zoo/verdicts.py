"""How one model type fares under flash_scores. Anything that differs from eager in silence raises."""

import contextlib
import copy
import enum
import itertools
import warnings
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM, PreTrainedModel
from transformers.initialization import no_init_weights
from transformers.models.auto import modeling_auto

import hf_attn_scores as hfa
from hf_attn_scores import errors
from hf_attn_scores.hf.edits.targets import head_count
from hf_attn_scores.hf.layers import AttentionLayers

from ..models import batch, build
from ..oracle import assert_close
from .shrinking import small_config

KINDS = {
    "causal": (AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": (AutoModelForMaskedLM, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "seq2seq": (AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
}
CASES = [(kind, name) for kind in KINDS for name in KINDS[kind][1]]
_TOKENS, _MOST_PARAMETERS = 19, 50e6


class Verdict(enum.Enum):
    EXACT = "Exact, with lazy maps"
    PARTLY_LAZY = "Exact; layers of another kind keep their own dense output"
    AS_EAGER = "Runs as eager, and warns"
    AS_SDPA = "Agrees with SDPA where eager sees the future, and warns"
    REFUSED = "Refused, with the reason"
    NO_ATTENTION = "Returns no attentions under eager either"
    UNCHECKED = "Not checked: this test cannot shrink it"


class Trial(NamedTuple):
    inputs: dict
    asks_in_config: bool  # for hidden states too, which must not disturb the order of the outputs


def _trials(kind):
    padded = batch(_TOKENS, side="left" if kind == "causal" else "right")
    extra = {"decoder_input_ids": padded["input_ids"].clamp(min=2)} if kind == "seq2seq" else {}
    return [Trial({"input_ids": padded["input_ids"].clamp(min=2), **extra}, True), Trial({**padded, **extra}, False)]


def _run(model, trial):
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            part.config.output_attentions = part.config.output_hidden_states = trial.asks_in_config
    torch.manual_seed(0)
    return model(**trial.inputs, **({} if trial.asks_in_config else {"output_attentions": True}))


def _maps(output):
    return [a for name in output if name.endswith("attentions") for a in output[name] if isinstance(a, torch.Tensor)]


def _outline(output):
    """The names of the outputs in order, with each layer's shape and dtype for the attentions."""
    return [
        (name, [(a.shape, a.dtype) if isinstance(a, torch.Tensor) else type(a) for a in value])
        if name.endswith("attentions")
        else name
        for name, value in output.items()
    ]


def _generated_logits(model, inputs):
    options = {"do_sample": False, "num_beams": 1, "pad_token_id": 0, "output_logits": True, "output_attentions": True}
    prompt = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    torch.manual_seed(0)
    return torch.stack(model.generate(**prompt, max_new_tokens=3, return_dict_in_generate=True, **options).logits)


def _build_if_small(config, auto):
    sizes = {}

    def count(module, name, parameter):
        sizes[id(module), name] = parameter.numel()
        if parameter.numel() > 1e4 and sum(sizes.values()) > _MOST_PARAMETERS:
            raise MemoryError

    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        return build(config, "eager", auto)


def _working_eager(kind, model_type):
    found = None
    for depth in (4, None):
        with contextlib.suppress(Exception):  # the config is at fault: nothing of ours runs here
            config = small_config(model_type, depth, **({"is_decoder": True} if kind == "causal" else {}))
            eager = _build_if_small(config, KINDS[kind][0])
            outputs = [_run(eager, trial) for trial in _trials(kind)]
            found = (config, eager, outputs) if outputs[0].logits.isfinite().all() else found
        if found and _maps(found[2][1]):
            break
    return found


def _twin(kind, config, eager, implementation):
    """It takes eager's tensors, since drawing its own would be most of the time that a type takes."""
    with no_init_weights():
        model = KINDS[kind][0].from_config(
            copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32
        )
    for name, tensor in (*eager.named_parameters(remove_duplicate=False), *eager.named_buffers(remove_duplicate=False)):
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, tensor)
    return model.eval()


def _assert_same(ours, eager, trial):
    assert _outline(ours) == _outline(eager)
    real = trial.inputs.get("attention_mask", torch.ones(2, _TOKENS)).bool()
    rows = real if ours.logits.shape[:2] == real.shape else ...
    assert_close(ours.logits[rows], eager.logits[rows], 1e-4)
    for lazy, dense in zip(_maps(ours), _maps(eager), strict=True):
        rows = real if dense.dim() == 4 and dense.shape[::2] == real.shape else ...
        values = lazy.dense() if isinstance(lazy, hfa.AttentionMap) else lazy
        assert_close(values.transpose(1, 2)[rows], dense.transpose(1, 2)[rows], 1e-4)


def _map_gradients(model, trial, without=()):
    """As Transformers' own test_retain_grad_hidden_states_attentions asks, but of every map."""
    with torch.enable_grad():
        output = _run(model, trial)
        maps = [a for a in _maps(output) if a.requires_grad]
        for number, tensor in enumerate(maps):
            if number not in without:
                tensor.retain_grad()
        states = [output[name][0] for name in output if name.endswith("hidden_states")]
        for tensor in states:
            tensor.retain_grad()
        output.logits.sin().sum().backward()
    return [each.grad for each in (*maps, *states)]


def _compare_map_gradients(kind, model, eager):
    trial = _trials(kind)[0]
    try:
        expected = _map_gradients(eager, trial)
    except RuntimeError:  # it has no backward pass under eager
        return
    # T5Gemma 2 returns slices of its weights. Under eager they get no gradient, and to ask for ours raises.
    without = [number for number, gradient in enumerate(expected) if gradient is None]
    for ours, theirs in zip(_map_gradients(model, trial, without), expected, strict=True):
        assert ours is not None or theirs is None
        if theirs is not None:
            assert_close(ours, theirs, 1e-4 * max(1, float(theirs.abs().max())))


def _check_edits(kind, model, trial):
    """A key is hidden at its own position, with a cache as without one, and no real head would be refused."""
    layers = AttentionLayers(model)
    with hfa.record(model, lambda a: a.shape[1]) as heads:
        _run(model, trial)
    assert all((head_count(layers.modules[path]) or count) >= count for path in heads for count in heads[path])
    if kind == "causal":
        with hfa.edit(model, keys=[-2], queries=slice(-1, None)), hfa.record(model, lambda a: a[1, :, -1]) as rows:
            _generated_logits(model, trial.inputs)
        steps = [row for path in layers.numbered.values() for row in rows[path] if row.shape[1] >= _TOKENS]
        assert all(not row[:, _TOKENS - 2].any() for row in steps)


def _compare(kind, model, eager, expected):
    """Returns whether each map is lazy."""
    # With gradients, attention takes the general path. Without them, a call this small takes the short one.
    for (trial, theirs), with_gradients in itertools.product(zip(_trials(kind), expected), (True, False)):
        with torch.set_grad_enabled(with_gradients):
            ours = _run(model, trial)
        lazy = [a for a in _maps(ours) if isinstance(a, hfa.AttentionMap)]
        assert not lazy or any(a.requires_grad for a in lazy) == with_gradients
        _assert_same(ours, theirs, trial)
    generated = None
    with contextlib.suppress(Exception):
        generated = _generated_logits(eager, trial.inputs)
    if generated is not None:
        assert_close(_generated_logits(model, trial.inputs), generated, 1e-4)
    if lazy:
        _compare_map_gradients(kind, model, eager)
    if lazy and (generated is not None or kind != "causal"):
        _check_edits(kind, model, trial)
    return [isinstance(each, hfa.AttentionMap) for each in _maps(ours)]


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
            model = _twin(kind, config, eager, "flash_scores")
            lazy = _compare(kind, model, eager, expected)
        except NotImplementedError as error:
            if "flash_scores" not in str(error):
                raise
            return Verdict.REFUSED
        except AssertionError:
            if not warned("agrees with SDPA"):
                raise
            sdpa = _twin(kind, config, eager, "sdpa")
            for trial in _trials(kind):
                assert_close(_run(model, trial).logits, sdpa(**trial.inputs).logits, 1e-4)
            return Verdict.AS_SDPA
    if any(lazy):
        return Verdict.EXACT if all(lazy) else Verdict.PARTLY_LAZY
    assert not lazy or warned("nothing from flash_scores"), "it returned dense maps without a warning"
    return Verdict.AS_EAGER if lazy else Verdict.NO_ATTENTION

"""Each case runs on the CPU and on the strict device, which has MPS's limits too, and must give the same there."""

import contextlib
import copy
import io
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import masking_utils as masks
from transformers.trainer_callback import CallbackHandler, TrainerControl, TrainerState

import hf_attn_scores as hfa
from hf_attn_scores.cli.view import explorer_of_text
from hf_attn_scores.hf.forward import flash_scores_attention
from hf_attn_scores.hf.masks.builder import build_mask

from ..support import expressions
from ..support.masks import BLOCKS, LENGTH, PACKED, UNKNOWN, mask_arguments
from ..support.models import batch, generate, small
from ..support.operations import LAZY, PLAIN, cases
from ..support.oracle import Problem, assert_close
from ..support.spellings import Spelling, WrittenOut
from .device import DEVICE

pytestmark = [pytest.mark.usefixtures("as_mps"), pytest.mark.filterwarnings("ignore:Attention is running in plain")]
HOST = torch.device("cpu")


def moved(value, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)


def assert_same_on_both(case, tolerance=1e-5, ends_on=DEVICE):
    """`case` takes a device. Its tensors must be on `ends_on` when that is the strict one."""
    results = []
    for device in (HOST, DEVICE):
        torch.manual_seed(0)
        results.append(tree_leaves(case(device)))
    assert results[0]
    for expected, actual in zip(*results, strict=True):
        assert type(actual) is type(expected)
        if isinstance(expected, torch.Tensor):
            assert (actual.device, actual.dtype) == (ends_on, expected.dtype)
            assert_close(
                (actual.dense() if isinstance(actual, hfa.AttentionMap) else actual).cpu(), expected, tolerance
            )
        else:
            assert actual == (
                pytest.approx(expected, abs=tolerance, nan_ok=True) if type(actual) is float else expected
            )


def attend(device, requires_grad=False, **sizes):
    """The output, the map, and the inputs that take a gradient."""
    inputs = moved(Problem(**sizes).inputs(), device)
    floats = [each for each in inputs.values() if isinstance(each, torch.Tensor) and each.is_floating_point()]
    for each in floats:
        each.requires_grad_(requires_grad)
    return *hfa.attention(**inputs), floats


@pytest.mark.parametrize(
    "sizes",
    [
        {"causal": False, "queries": 5},
        {"queries": 1, "sinks": True},
        {"window": 7, "softcap": 1.5, "layout": "tokens first"},
        *({"mask": mask} for mask in ("left padding", "dense", "rows", "bias", "additive")),
    ],
    ids=str,
)
def test_attention_and_its_gradients(sizes):
    def case(device):
        out, attention, inputs = attend(device, requires_grad=True, **sizes)
        return out, attention, torch.autograd.grad(out.square().sum() + hfa.entropy(attention).sum(), inputs)

    assert_same_on_both(case)


def test_dropout_drops_the_same_weights():
    def case(device):
        inputs = moved(Problem().inputs(), device)
        out, _ = hfa.attention(**{**inputs, "q": inputs["q"].requires_grad_()}, dropout=0.3)
        return out, torch.autograd.grad(out.square().sum(), inputs["q"])

    assert_same_on_both(case)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_narrows_the_inputs_and_not_the_readouts(dtype):
    def case(device):
        with torch.autocast(device.type, dtype):
            out, attention, _ = attend(device, sinks=True)
            return out.dtype, attention.dtype, attention.float(), hfa.entropy(attention), hfa.pool(attention, 5)

    assert_same_on_both(case)


MASKS = {
    "dilated": lambda device: UNKNOWN["dilated"],
    "prefix": lambda device: UNKNOWN["prefix"],
    "packed": lambda device: masks.packed_sequence_mask_function(PACKED.to(device)),
    "scattered": lambda device: masks.blockwise_overlay(BLOCKS.to(device) % 2),
    "chunks": lambda device: masks.chunked_causal_mask_function(6, torch.tensor([4, 0], device=device)),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_function_holds_on_the_device_and_after_leaving_it(small_blocks, name, tmp_path):
    def case(device):
        q = torch.randn(2, 2, LENGTH, 8).to(device).requires_grad_()
        mask = build_mask(**mask_arguments(MASKS[name](device), device=device))
        out, attention = flash_scores_attention(torch.nn.Module(), q, q, q, mask)
        gradient = torch.autograd.grad(out.sum() + attention.square().sum(), q)
        on_host = [attention.cpu()[:, :, [7, 3]], through_a_file(attention, tmp_path)]
        return out, gradient, with_readouts([attention]), moved(with_readouts(on_host), device)

    assert_same_on_both(case)


READOUTS = """
hfa.entropy(a); hfa.varentropy(a[:, 1:]); hfa.sink_mass(a); hfa.max_logit(a); hfa.span_mass(a, [(2, 9), (0, 4)])
hfa.pool(a, (4, 6)); hfa.pool(a.mT, 5, "max"); hfa.rollout([a, a]); hfa.entropy(a.dense()); hfa.pool(a.dense(), 5)
a.sum(-2); a.mean(1)[:, [3, 1]].dense(); a.diagonal(-1, -2, -1); a[..., -1, :].topk(3).values; (a * a.flip(-1)).std(-1)
"""


@pytest.mark.parametrize("expression", cases(READOUTS))
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_readout_and_its_gradients(expression, requires_grad):
    def case(device):
        _, attention, (q, k, *_) = attend(device, requires_grad, sinks=True)
        result = eval(expression, {"a": attention, "hfa": hfa})
        return result, torch.autograd.grad(result.square().sum(), (q, k)) if requires_grad else ()

    assert_same_on_both(case)


# These name a device, or ask for what MPS lacks or for an array in host memory. A plain tensor would refuse them too.
NOT_FOR_THE_DEVICE = ("float64", '"cpu"', ".cpu()", "numpy()", "np.asarray", "a.type()", "torch.tensor([])")


def for_the_device(table):
    return [case for case in table if not any(word in case for word in NOT_FOR_THE_DEVICE)]


@pytest.mark.parametrize("expression", for_the_device(cases(LAZY + PLAIN.lstrip())))
def test_an_operation_on_a_map(expression):
    def case(device):
        attention = attend(device, queries=20, keys=30)[1]
        names = moved({"plain": torch.randn(attention.shape), "rows": torch.tensor([4, 19, 0, 4])}, device)
        return eval(expression, {"torch": torch, "np": np, "F": F, "a": attention, **names})

    assert_same_on_both(case)


@pytest.mark.parametrize("expression", for_the_device(expressions.SMALL_RESULTS))
def test_what_people_write(expression):
    def case(device):
        layers = tuple(attend(device, batch=1, queries=64, keys=64, seed=seed)[1] for seed in range(2))
        return expressions.evaluate(expression, layers)

    assert_same_on_both(case)


def model_and_inputs(kind, device):
    inputs = batch(side="right" if kind in ("bert", "t5") else "left")
    if kind == "t5":
        inputs["decoder_input_ids"] = inputs["input_ids"][:, :5]
    model = small(kind).to(device)
    model.tie_weights()
    return model, moved(inputs, device)


@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "gemma2", "gpt2", "bert", "t5"])
def test_a_model_s_maps_and_gradients(kind):
    def case(device):
        model, inputs = model_and_inputs(kind, device)
        output = model(**inputs, output_attentions=True)
        maps = [layer for name, layers in output.items() if name.endswith("attentions") for layer in layers]
        (output.logits.square().mean() + sum(hfa.entropy(layer).mean() for layer in maps)).backward()
        return output.logits, maps, [parameter.grad for parameter in model.parameters()]

    assert_same_on_both(case)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {}), ("llama", {"num_beams": 2}), ("llama", {"cache_implementation": "static"}), ("mistral", {})],
    ids=str,
)
def test_generate_record_and_stitch(kind, options):
    def case(device):
        model, inputs = model_and_inputs(kind, device)
        with hfa.record(model, hfa.entropy) as entropies:
            output = generate(model, inputs, steps=3, disable_compile=True, **options)
        layers = hfa.stitch(output)
        return output.sequences, output.attentions, dict(entropies), layers, hfa.rollout(layers)

    assert_same_on_both(case)


def test_record_keeps_maps_that_the_model_does_not_return():
    def case(device):
        model, inputs = model_and_inputs("gpt_oss", device)
        with torch.no_grad(), hfa.record(model, lambda a: (a[:, :2], hfa.sink_mass(a), hfa.max_logit(a))) as results:
            model(**inputs)
        return dict(results)

    assert_same_on_both(case)


def maps_of_every_kind(device):
    model, inputs = model_and_inputs("llama", device)
    output = generate(model, inputs, steps=3)
    biased = attend(device, mask="bias", sinks=True)[1]
    hfa.entropy(biased)  # leaves its moments in the map
    return [*output.attentions[-1], *hfa.stitch(output), biased, (biased[:, [2, 0]].tril() * 2).mean(1)]


def with_readouts(maps):
    return [(each, hfa.entropy(each), each.sum(-2)) for each in maps]


def through_a_file(maps, folder):
    hfa.save(maps, folder / "maps.safetensors")
    return hfa.load(folder / "maps.safetensors")


def through_torch_save(maps, **options):
    torch.save(maps, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize(
    ("duplicate", "ends_on"),
    [
        pytest.param(lambda maps, _: [each.cpu() for each in maps], HOST, id="cpu"),
        pytest.param(lambda maps, _: [each.to(HOST, non_blocking=True) for each in maps], HOST, id="non-blocking"),
        pytest.param(through_a_file, HOST, id="save"),
        pytest.param(lambda maps, folder: moved(through_a_file(maps, folder), maps[0].device), DEVICE, id="and back"),
        pytest.param(lambda maps, _: pickle.loads(pickle.dumps(maps)), DEVICE, id="pickle"),
        pytest.param(lambda maps, _: copy.deepcopy(maps), DEVICE, id="deepcopy"),
        pytest.param(lambda maps, _: through_torch_save(maps), DEVICE, id="torch.save"),
        pytest.param(lambda maps, _: through_torch_save(maps, map_location=HOST), HOST, id="map_location"),
    ],
)
def test_maps_are_moved_saved_and_copied(duplicate, ends_on, tmp_path):
    assert_same_on_both(lambda device: with_readouts(duplicate(maps_of_every_kind(device), tmp_path)), ends_on=ends_on)


def test_gradients_come_back_from_a_map_on_the_host():
    def case(device):
        _, attention, (q, k, _) = attend(device, requires_grad=True)
        return torch.autograd.grad(hfa.entropy(attention.cpu()).sum(), (q, k))

    assert_same_on_both(case)


TEXT = "The key is in the shed. The dog is in the van. The key is in the shed."


@pytest.mark.parametrize(
    "options", [{"max_new_tokens": 3, "overview": True}, {"answer": "The shed.", "verify": True}], ids=str
)
def test_trace(letters, options):
    def case(device):
        result = hfa.trace(small(vocab_size=len(letters)).to(device), letters, TEXT, "Where is the key?", **options)
        assert result.sources and "The dog" in result.to_html().replace('","', "")
        return (
            result.answer,
            result.sources,
            result.tokens,
            result.heads,
            [each.weights for each in result._evidence.heads],
        )

    assert_same_on_both(case, ends_on=HOST)


def test_the_page_of_a_text(letters):
    def case(device):
        explorer = explorer_of_text(small(vocab_size=len(letters)).to(device), letters, TEXT * 3, "A text")
        bins = {"row": 3, "rows": 9, "row_step": 4, "first": 0, "last": 4, "key": 0, "keys": 9, "key_step": 2}
        assert '"factors"' in explorer.to_html() and explorer._answer({"item": 0, "layer": 1})
        return torch.frombuffer(
            bytearray(explorer._answer({"item": 0, "layer": 1, "head": 2, **bins})), dtype=torch.float32
        )

    assert_same_on_both(case, ends_on=HOST)


def test_profile_heads(letters):
    texts = [TEXT, TEXT[:20]]
    assert_same_on_both(lambda device: list(hfa.profile_heads(small().to(device), letters, texts, progress=False)))


def test_the_callback_s_logs(tmp_path):
    def case(device):
        (model, inputs), logs = model_and_inputs("gpt_oss", device), {"loss": 0.0}
        handler = CallbackHandler([hfa.AttentionStatsCallback(probe=batch())], model, None, None, None)
        arguments = SimpleNamespace(device=device, output_dir=tmp_path, logging_first_step=True)
        given = arguments, TrainerState(log_history=[{}]), TrainerControl()
        handler.on_train_begin(*given)
        handler.on_step_begin(*given)
        model(**inputs)
        handler.on_step_end(*given)
        handler.on_log(*given, logs)
        assert "attention/sink_mass/layer_1" in logs and "attention/probe/entropy/layer_0" in logs
        return logs

    assert_same_on_both(case)


def test_the_sampler_s_statistics_and_scores():
    def case(device):
        (model, inputs), seen = model_and_inputs("llama", device), []
        watcher = hfa.EntropySampler(model, lambda scores, statistics: seen.append(statistics) or scores)
        samplers = [watcher, hfa.EntropySampler(model)]
        return generate(model, inputs, steps=2, logits_processor=samplers, output_scores=True).scores, seen

    assert_same_on_both(case)


@pytest.mark.parametrize("seed", range(40))
def test_written_out_attention(seed, monkeypatch):
    monkeypatch.setattr("hf_attn_scores.modules.unbuilt._SHORTEST_SIDE", 20 if seed % 2 else 512)
    monkeypatch.setattr("hf_attn_scores.modules.unbuilt._FEWEST_CELLS", 0)

    def case(device):
        layer, x = (
            WrittenOut(spelling := Spelling.drawn(seed)).to(device),
            torch.randn(2, 23, 16).to(device).requires_grad_(),
        )
        edit = contextlib.nullcontext() if spelling.softmax == "of the top keys" else hfa.edit(layer, keys=[7])
        with device, edit, hfa.patch(layer, lambda a: a[:, [1, 0]]), hfa.record(layer) as maps:
            out, weights = layer(x)
        return out, weights, maps[""], torch.autograd.grad(out.sin().sum(), x)

    assert_same_on_both(case, 1e-4)


def test_sdpa_and_multi_head_attention():
    def case(device):
        layer, x = torch.nn.TransformerDecoderLayer(16, 2, 16, 0.0).to(device), torch.randn(12, 2, 16).to(device)
        padding = (torch.arange(12) >= torch.tensor([[12], [9]])).to(device)
        with hfa.record(layer) as maps:
            out = layer(x, x, torch.ones(12, 12, dtype=torch.bool, device=device).triu(1), None, None, padding)
        return out, list(maps.values())

    assert_same_on_both(case, 1e-4)

"""A model that is spread over devices, by DataParallel or layer by layer, gives the results of one device.

torch's own scatter, replicate, parallel_apply and gather run here. Only their copies between GPUs are replaced.
"""

import contextlib
import functools
import pickle
import random

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from torch.nn.parallel import comm
from transformers import TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import CallbackHandler

import hf_attn_scores as hfa
from hf_attn_scores import backends

from ..support.models import assert_same_maps, batch, generate, held_bytes, pair, small
from ..support.networks import GPT, tokens
from ..support.oracle import assert_close
from ..support.training import collate, sequences
from .device import DEVICE, watching

pytestmark = pytest.mark.filterwarnings("ignore:Attention is running in plain torch", "ignore:Was asked to gather")
HOST = torch.device("cpu")


@pytest.fixture(autouse=True)
def _on_the_reference(monkeypatch):
    monkeypatch.setattr(backends.BACKENDS["triton"], "declines", lambda *_: "it is switched off for this test.")
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)


def _gather(tensors, dim, destination):
    """As torch's does, it allocates the result and then copies into it, with no call of __torch_function__."""
    with torch._C.DisableTorchFunction():
        sizes, shape = [each.shape[dim] for each in tensors], list(tensors[0].shape)
        shape[dim] = sum(sizes)
        result = torch.empty(shape, dtype=tensors[0].dtype, device=DEVICE)
        for part, each in zip(result.split(sizes, dim), tensors):
            part.copy_(each)
    return result


def _scatter(tensor, devices, sizes, dim, streams):
    with torch._C.DisableTorchFunction():
        return [each.to(DEVICE) for each in (tensor.split(sizes, dim) if sizes else tensor.chunk(len(devices), dim))]


@pytest.fixture
def parallel(monkeypatch):
    """Wraps a model in a DataParallel whose replicas all lie on the one device."""
    stand_ins = {
        (torch._C, "_gather"): _gather,
        (torch._C, "_scatter"): _scatter,
        (torch._C, "_broadcast_coalesced"): lambda tensors, devices, _: [
            [t.detach() for t in tensors] for _ in devices
        ],
        (comm, "reduce_add_coalesced"): lambda grads, _: tuple(sum(each) for each in zip(*grads)),
        (torch.accelerator, "current_stream"): lambda index=None: contextlib.nullcontext(),
        (torch.accelerator, "device_index"): lambda index: contextlib.nullcontext(),
        (torch.accelerator, "current_accelerator"): lambda check_available=False: DEVICE,
        (torch.accelerator, "is_available"): lambda: True,
    }
    for (owner, name), stand_in in stand_ins.items():
        monkeypatch.setattr(owner, name, stand_in, raising=False)

    def wrap(model, replicas=2):
        model.to(DEVICE).tie_weights()
        return nn.DataParallel(model, device_ids=[0] * replicas)

    return wrap


def rows(count=5):
    """They do not divide evenly, and only some replicas get padding."""
    inputs = collate(sequences(7)[7 - count :], "left")
    return {**inputs, "use_cache": False}


def there(inputs):
    return {name: each.to(DEVICE) if isinstance(each, torch.Tensor) else each for name, each in inputs.items()}


def here(maps):
    return [a.cpu() for a in maps]


def assert_same_gradients(model, other):
    """DataParallel gives zeros to the parameters that would have no gradient."""
    gradients = ([(p * 0 if p.grad is None else p.grad).cpu() for p in each.parameters()] for each in (model, other))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_gathered_maps_stay_lazy_and_give_eager_s_gradient(parallel):
    (model, eager), inputs = pair(), rows()
    real, weights = inputs["attention_mask"], torch.arange(5.0).view(5, 1, 1)
    model(**inputs, output_attentions=True)  # Transformers would otherwise put its hooks on once for each replica
    ours = here(parallel(model)(**there(inputs), output_attentions=True).attentions)
    expected = eager(**inputs, output_attentions=True).attentions
    assert_same_maps(ours, expected, real)
    for maps in (ours, expected):
        (hfa.entropy(maps[1]) * real[:, None] * weights).mean().backward()
    assert_same_gradients(model, eager)


def test_a_map_that_is_scattered_and_gathered_stays_lazy_and_keeps_its_gradient(parallel):
    q = torch.randn(3, 2, 9, 8, requires_grad=True)
    a = hfa.attention(*[q.to(DEVICE)] * 3)[1]
    passed = nn.DataParallel(nn.Identity(), device_ids=[0, 0])(a)
    assert isinstance(passed, hfa.AttentionMap)
    assert_close(*(torch.autograd.grad(each[1:].square().sum(), q, retain_graph=True)[0] for each in (passed, a)))


@pytest.mark.parametrize(("count", "replicas"), [(5, 2), (4, 3), (1, 2)])
@pytest.mark.parametrize("is_given_the_wrapper", [False, True])
def test_record_gives_one_result_a_pass_for_the_whole_batch(parallel, count, replicas, is_given_the_wrapper):
    (model, eager), inputs = pair(), rows(count)
    wrapper = parallel(model, replicas)
    with torch.no_grad(), hfa.record(wrapper if is_given_the_wrapper else model, lambda a: a.cpu()) as maps:
        wrapper(**there(inputs))
        wrapper(**there(inputs))
    wrapper(**there(inputs))
    assert [len(each) for each in maps.values()] == [2, 2]
    expected = eager(**inputs, output_attentions=True).attentions
    assert_same_maps([maps[0][1], maps[1][0]], expected, inputs["attention_mask"])


@pytest.mark.parametrize(("count", "replicas"), [(5, 2), (4, 3), (2, 2)])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_each_item_gets_its_own_edit_and_a_recorded_loss_has_its_gradient(parallel, count, replicas, checkpointed):
    inputs, results = rows(count), []
    keys, queries = torch.rand(2, count, 12) < 0.6
    for is_parallel in (True, False):
        model, bias = small().train(), torch.linspace(-2, 2, count * 12).view(count, 12).requires_grad_()
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        run, given = (parallel(model, replicas), there(inputs)) if is_parallel else (model, inputs)
        with hfa.edit(model, keys, queries, bias=bias), hfa.edit(run, [8]), hfa.record(model, hfa.entropy) as seen:
            logits = run(**given).logits.cpu()
        (logits.square().mean() + seen[1][0].cpu().mean()).backward()
        results.append((model, logits, bias.grad, len(seen[1])))
    assert_same_gradients(results[0][0], results[1][0])
    torch.testing.assert_close(results[0][1:], results[1][1:], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sequences_edited", [2, 3, 8])
def test_an_edit_for_another_number_of_sequences_raises(parallel, sequences_edited):
    model = small()
    with hfa.edit(model, torch.ones(sequences_edited, 12, dtype=torch.bool)), pytest.raises(ValueError, match="`keys`"):
        parallel(model)(**there(rows(4)))


@pytest.mark.parametrize("kind", ["gpt_oss", "t5"])
def test_the_callback_measures_every_replica_s_rows(parallel, kind):
    inputs, reports = {**collate(sequences(5)), "use_cache": False}, []
    arguments = TrainingArguments(use_cpu=True, logging_steps=1, report_to="none")
    for is_parallel in (True, False):
        model, state, logs = small(kind), TrainerState(logging_steps=1, log_history=[{}]), {"loss": 0.0}
        handler = CallbackHandler([hfa.AttentionStatsCallback(per_head=True)], model, None, None, None)
        for event in (handler.on_train_begin, handler.on_step_begin):
            event(arguments, state, TrainerControl())
        parallel(model)(**there(inputs)) if is_parallel else model(**inputs)
        handler.on_step_end(arguments, state, TrainerControl())
        handler.on_log(arguments, state, TrainerControl(), logs)
        reports.append(logs)
    assert len(reports[1]) > 30 and reports[0] == pytest.approx(reports[1], abs=1e-5)


@pytest.mark.parametrize("block", [lambda model: hfa.edit(model, [0]), lambda model: hfa.record(model, hfa.entropy)])
def test_replicas_that_run_outside_data_parallel_are_refused(parallel, block):
    model, inputs = parallel(small()).module, there(rows())
    run = functools.partial(nn.parallel.data_parallel, model, None, [0, 0], module_kwargs=inputs)
    run()
    with block(model), pytest.raises(RuntimeError, match=r"nn\.DataParallel"):
        run()


def test_inputs_that_are_not_divided_by_batch_item_are_refused(parallel):
    model = parallel(small()).module
    with hfa.record(model, hfa.entropy), pytest.raises(RuntimeError, match="dimension 1"):
        nn.DataParallel(model, device_ids=[0, 0], dim=1)(**there(rows()))


def test_replicas_that_run_different_layers_are_refused(parallel):
    class Skipping(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = small().to(DEVICE)

        def forward(self, ids):
            return self.model(ids, use_cache=False).logits if len(ids) == 3 else ids.new_zeros(2, 12, 64).float()

    model = Skipping()
    with hfa.record(model, hfa.entropy), pytest.raises(RuntimeError, match="DistributedDataParallel"):
        nn.DataParallel(model, device_ids=[0, 0])(rows()["input_ids"].to(DEVICE))


def split(model):
    """Puts the second layer on the device, with the hooks that `device_map` gives a model."""
    for module, device in ((model.model.layers[1], DEVICE), (model.model.norm, HOST)):
        add_hook_to_module(module.to(device), AlignDevicesHook(device, skip_keys="past_key_values"))
    return add_hook_to_module(model, AlignDevicesHook(HOST, io_same_device=True, skip_keys="past_key_values"))


def dense_bytes(maps):
    return sum(a.numel() * a.element_size() for a in maps)


STATIC = {"cache_implementation": "static", "disable_compile": True}
WAYS = ["device_map", "cpu", "cpu as each is made", "cpu from a static cache", "cpu but the prompt", "to the device"]


def moved_steps(way, model, prompt, steps):
    """The second layer's maps, each moved by itself."""
    if way == "device_map":
        return [step[1] for step in generate(split(model), prompt, steps).attentions]
    if way == "to the device":
        return [step[1].to(DEVICE) for step in generate(model, prompt, steps).attentions]
    if way == "cpu as each is made":
        with hfa.record(model.to(DEVICE), lambda a: a.cpu(), layers=[1]) as seen:
            generate(model, there(prompt), steps, output_attentions=False)
        return seen[1]
    output = generate(model.to(DEVICE), there(prompt), steps, **(STATIC if "static" in way else {}))
    return here(step[1] for step in output.attentions[way == "cpu but the prompt" :])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("dtype", "tokens", "steps"), [(torch.float32, 2048, 41), (torch.bfloat16, 16, 250)], ids=str)
def test_moved_steps_take_no_more_memory_than_eager_s(way, dtype, tokens, steps):
    (model, eager), prompt = pair(head_dim=64), {"input_ids": batch(tokens)["input_ids"][1:]}
    maps = moved_steps(way, model.to(dtype), prompt, steps)
    expected = generate(eager.to(dtype), prompt, steps, **(STATIC if "static" in way else {})).attentions
    expected = [step[1] for step in expected]
    assert {a.device for a in maps} == {DEVICE if way == "to the device" else HOST}
    assert held_bytes(maps) <= dense_bytes(expected[-len(maps) :])
    assert held_bytes(maps[1 - steps :]) <= dense_bytes(expected[1:])
    if dtype == torch.float32:  # in bf16 the two models may choose different tokens
        assert_same_maps(here(maps[1 - steps :]), expected[1:])


@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {}), ("llama", STATIC), ("llama", {"num_beams": 2}), ("gpt_oss", {}), ("t5", {})],
    ids=str,
)
@pytest.mark.parametrize("seed", range(3))
def test_steps_of_two_sequences_that_move_in_any_order_keep_their_values(kind, options, seed):
    model, order, maps = small(kind).to(DEVICE), random.Random(seed), []
    for _ in range(2):  # they start alike, and then part
        output = generate(model, there(batch(20)), 10, do_sample=True, **options)
        steps = output.decoder_attentions + output.cross_attentions if kind == "t5" else output.attentions
        maps += [step[0] for step in steps]
    places = sorted(range(len(maps)), key=lambda place: place % 10 + order.uniform(0, 2 * seed))
    chosen = [maps[place] for place in places + places[::3]]
    for a, moved in zip(chosen, here(chosen)):
        assert_close(moved.dense(), a.dense().cpu())


@pytest.mark.parametrize("options", [{}, STATIC], ids=str)
def test_a_saved_map_holds_no_key_that_another_call_added(tmp_path, options):
    model, prompt = small().to(DEVICE), there(batch(20, padding=0))
    a = generate(model, prompt, 30, **options).attentions[0][0].cpu()
    other = generate(model, prompt, 30, do_sample=True, **options)
    steps = here(step[0] for step in other.attentions)
    assert held_bytes([a, *steps]) < held_bytes([a]) + held_bytes(steps)
    secret = other.past_key_values.layers[0].keys.cpu()[0, 0, 25].numpy().tobytes()
    hfa.save(a, tmp_path / "alone")
    hfa.save(steps, tmp_path / "steps")
    assert secret in (tmp_path / "steps").read_bytes()
    assert secret not in (tmp_path / "alone").read_bytes() + pickle.dumps(a)
    assert_same_maps([hfa.load(tmp_path / "alone"), pickle.loads(pickle.dumps(a))], [a.dense()] * 2)
    assert_same_maps(hfa.load(tmp_path / "steps"), [each.dense() for each in steps])


def test_a_repeated_generate_holds_none_of_the_earlier_one_s_keys():
    model, sizes = split(small()), set()
    for _ in range(3):
        maps = [step[1] for step in generate(model, batch(20, padding=0), 6).attentions]
        sizes.add(held_bytes(maps))
    assert len(sizes) == 1


def test_a_step_that_follows_the_prompt_sends_one_key_and_their_checksums():
    steps = generate(small(head_dim=64).to(DEVICE), there(batch(300, padding=0)), 6).attentions
    earlier = here(step[0] for step in steps[:2])
    weights = torch.ones(301, requires_grad=True)
    loss = (earlier[1] * weights).sum()
    with watching() as seen:
        later = steps[2][0].cpu()
    assert sum(each.bytes for each in seen.transfers) < dense_bytes([later])
    loss.backward()
    assert_close(weights.grad, steps[1][0].sum((0, 1, 2)).cpu())


@pytest.mark.parametrize("kind", ["gpt_oss", "gemma2"])
def test_a_moved_step_keeps_its_readouts_and_only_its_rows_travel(kind):
    steps = generate(small(kind, head_dim=64).to(DEVICE), there(batch(300)), 4).attentions
    for a in steps[1]:
        with watching() as seen:
            moved = a.cpu()
        assert sum(each.bytes for each in seen.transfers) <= dense_bytes([a]) + 8 * a.shape[3] + 100  # and checksums
        for readout in (hfa.entropy, hfa.max_logit, hfa.sink_mass, hfa.AttentionMap.dense):
            assert_close(readout(moved), readout(a).cpu())


def test_steps_that_move_together_share_their_keys_and_leave_the_spare_room_behind():
    output = generate(small(head_dim=64).to(DEVICE), there(batch(100, padding=0)), 60)
    stitched, prompt = hfa.stitch(output)[0], output.attentions[0][0]
    assert held_bytes([stitched.cpu()]) <= held_bytes([stitched])
    assert prompt.cpu()._held.node.held()[1].tensor.shape[2] == 100
    assert_close(stitched.cpu().dense(), stitched.dense().cpu())


@pytest.mark.parametrize(
    "view", [lambda a: a[3], lambda a: a[:, :, -4:], lambda a: a[:, 1, :50] * 2, lambda a: a[[0, 5], [1, 2]].mT]
)
def test_a_moved_slice_leaves_the_rest_of_its_pass_behind(view):
    q, k = torch.randn(2, 8, 4, 200, 16).to(DEVICE)
    whole = hfa.attention(q, k, k, causal=True)[1]
    with watching() as seen:
        moved = view(whole).cpu()
    assert max(held_bytes([moved]), sum(each.bytes for each in seen.transfers)) < held_bytes([whole]) / 5
    assert_close(moved.dense(), view(whole).dense().cpu())


@pytest.mark.parametrize("is_fused", [False, True])
def test_the_replicas_of_an_enabled_model_are_edited_and_recorded(parallel, is_fused):
    found, model = [], GPT(is_fused).to(DEVICE)
    for runner in (model, nn.DataParallel(model, device_ids=[0, 0])):
        with hfa.enable(runner), hfa.edit(runner, keys=[3]), hfa.record(runner, values=True) as results:
            logits = runner(tokens(batch=3).to(DEVICE))
        found.append([each.cpu() + 0 for each in (logits, *results[1][0])])
    for ours, expected in zip(*found, strict=True):
        assert_close(ours, expected, 1e-4)

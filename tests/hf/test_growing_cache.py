"""A cache that grows in place cannot be told from Transformers' own, and nothing done to it reaches a map."""

import concurrent.futures
import contextlib
import copy
import io
import pickle
import random
import time

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers import DynamicCache, DynamicLayer

import hf_attn_scores as hfa
from hf_attn_scores.attention.keys import rooms
from hf_attn_scores.hf import compat, forward, steps
from hf_attn_scores.hf.growing_cache import cache_with_prefix, growing
from hf_attn_scores.maps.expression import trees

from ..support.models import assert_same_maps, batch, build, generate, held_bytes, pair, small
from ..support.oracle import assert_close
from ..support.shares import examples
from ..zoo.shrinking import small_config


@pytest.fixture(autouse=True)
def _no_room_stays_open():
    yield
    assert not rooms._lenders


@pytest.fixture
def grown(monkeypatch):
    """For each time that a room was given tokens, whether it took them."""
    results, append = [], rooms.Room.append
    monkeypatch.setattr(rooms.Room, "append", lambda *args: results.append(append(*args)) or results[-1])
    return results


def cache_in(output):
    return next(each for each in output.values() if isinstance(each, transformers.Cache))


def tensors_of(cache):
    layers = getattr(cache, "self_attention_cache", cache).layers
    return [each for layer in layers if getattr(layer, "keys", None) is not None for each in (layer.keys, layer.values)]


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def is_compact(tensor):
    return tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes


def reassign(layer, change):
    layer.keys, layer.values = change(layer.keys), change(layer.values)


def set_data(layer, change):
    layer.keys.data, layer.values.data = change(layer.keys), change(layer.values)


# Each is given a layer that holds at least two tokens. What it returns is kept, and compared from then on.
LOOKS = {
    "take": lambda layer: [layer.keys, layer.values],
    "take views": lambda layer: [layer.keys[0], layer.values[:, :, -1]],
    "deepcopy": lambda layer: [copy.deepcopy(layer).keys],
    "pickle": lambda layer: [pickle.loads(pickle.dumps(layer)).values],
    "crop nothing": lambda layer: layer.crop(0),
}
CHANGES = {
    "crop": lambda layer: layer.crop(-1),
    "reset": lambda layer: layer.reset(),
    "mark as empty": lambda layer: setattr(layer, "is_initialized", False),
    "reorder": lambda layer: layer.reorder_cache(torch.arange(len(layer.keys)).flip(0)),
    "repeat": lambda layer: layer.batch_repeat_interleave(2),
    "select": lambda layer: layer.batch_select_indices(torch.tensor([0])),
    "offload": lambda layer: (layer.offload(), layer.prefetch())[0],
    "prune": lambda layer: reassign(layer, lambda each: each[:, :, 1:]),
    "prune through data": lambda layer: set_data(layer, lambda each: each[:, :, 1:]),
    "widen": lambda layer: reassign(layer, torch.Tensor.double),
    "write keys": lambda layer: [layer.keys.mul_(2)],
    "write a view of values": lambda layer: [layer.values[:, :, 0].zero_()],
    "write through data": lambda layer: [layer.keys.data[:, :, 1].neg_()],
    "write through numpy": lambda layer: layer.keys.detach().numpy()[:, :, 0].fill(3),
    "swap data": lambda layer: set_data(layer, lambda each: each.flip(2)),
    "swap in another cache's data": lambda layer: set_data(layer, lambda each: rooms.lazy_clone(each.flip(2))),
    "transpose in place": lambda layer: [
        each.transpose_(0, 1) for each in (layer.keys, layer.values) if len(each) == 2
    ],
}


@pytest.mark.filterwarnings("ignore:Attention is running in plain torch")  # once it is widened
@examples(150)
@given(st.integers(0, 2**32))
def test_any_operations_give_what_they_give_on_transformers_own_cache(seed):
    draw, module = random.Random(seed), torch.nn.Identity()
    torch.manual_seed(seed)
    caches, kept, maps = [cache_with_prefix(1, None, 0) for _ in range(2)], ([], []), []
    layers = ours, theirs = [cache.layers[0] for cache in caches]

    def step(tokens):
        items = len(theirs.keys) if theirs.get_seq_length() else 2
        k, v, q = torch.randn(items, 2, tokens, 4), torch.randn(items, tokens, 2, 6), torch.randn(items, 4, tokens, 4)
        given, expected = (cache.update(k, v.transpose(1, 2), 0) for cache in caches)
        if draw.random() < 0.02:  # as a wrapper of the attention function might
            for tensors, states in zip(kept, (given, expected)):
                tensors += states
        if draw.random() < 0.02:
            ours.keys.neg_(), theirs.keys.neg_()
        out, weights = forward.flash_scores_attention(module, q, *given, is_causal=False, output_attentions=True)
        assert all(map(torch.equal, given, expected))
        keys, values = (each.double().repeat_interleave(2, 1) for each in expected)
        maps.append((weights, (q.double() @ keys.mT / 2).softmax(-1)))
        assert_close(out.transpose(1, 2), maps[-1][1] @ values, 1e-4)

    with draw.choice([torch.no_grad, torch.inference_mode])(), contextlib.ExitStack() as block:
        block.enter_context(growing(caches[0]))
        for _ in range(12):
            kind = draw.choices(["steps", "look", "write to the past", "change", "start again"], [8, 2, 1, 2, 5])[0]
            if kind == "steps" or theirs.get_seq_length() < 2:
                for tokens in draw.choice([[1], [1], [2], [40], [1] * 18]):
                    step(tokens)
            elif kind == "start again":
                block.close()
                for tensors in kept:  # these no longer share memory with the cache
                    tensors[:] = map(torch.clone, tensors)
                block.enter_context(growing(caches[0]))
            elif kind == "write to the past":
                step(1)
                for tensors in kept:
                    tensors and tensors[-1].add_(1)
            else:
                operation = draw.choice(list((LOOKS if kind == "look" else CHANGES).values()))
                for layer, tensors in zip(layers, kept):
                    tensors += operation(layer) or []
            assert ours.get_seq_length() == theirs.get_seq_length()
            assert all(map(torch.equal, *kept))
    for mine, reference in zip(*map(tensors_of, caches), strict=True):
        assert mine.dtype == reference.dtype and torch.equal(mine, reference)
    assert vars(ours).keys() == vars(theirs).keys()
    for weights, expected in maps:
        assert_close(weights.dense(), expected)


@torch.no_grad()
def test_a_branch_leaves_its_source():
    source, states = cache_with_prefix(1, None, 0), torch.randn(2, 1, 2, 9, 4)
    with growing(source):
        source.update(*states, 0)
        with growing(branch := cache_with_prefix(1, source, 5)):
            keys, _ = branch.update(*states[..., :1, :], 0)
        assert torch.equal(keys, states[0][:, :, [0, 1, 2, 3, 4, 0]])
        assert all(map(torch.equal, tensors_of(source), states))


@torch.no_grad()
def test_a_layer_whose_class_has_keys_of_its_own_is_left_as_it_is(grown):
    cache, states = DynamicCache(), torch.randn(2, 1, 2, 3, 4)
    cache.layers.append(type("Layer", (DynamicLayer,), {"keys": None})())
    with growing(cache):
        cache.update(*states, 0)
        assert torch.equal(cache.layers[0].keys, states[0]) and not grown


def test_gradients_pass_through_a_cache_that_had_been_growing():
    cache, (k, v) = cache_with_prefix(1, None, 0), torch.randn(2, 1, 2, 3, 4, requires_grad=True).unbind()
    with growing(cache):
        with torch.no_grad():
            cache.update(k, v, 0)
        keys, _ = cache.update(k, v, 0)
        loss = keys.square().sum() + cache.update(k, v, 0)[0].sum()
    assert_close(torch.autograd.grad(loss, k)[0], 2 * k + 2)


def test_a_map_that_autograd_saved_outlasts_later_steps():
    model, weight, losses = small(), torch.ones((), requires_grad=True), []

    def weigh(_, args, output):
        with torch.enable_grad():
            losses.append((output[1] * weight).sum())

    with model.model.layers[0].self_attn.register_forward_hook(weigh):
        generate(model, batch(5, padding=0), 3)
    assert_close(torch.autograd.grad(sum(losses), weight)[0], torch.tensor(2.0 * 4 * 7), 1e-4)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "gpt_oss", "t5", "falcon_h1", "qwen3_next"])
def test_generate_grows_its_cache_at_every_step_and_returns_an_ordinary_one(grown, kind, mode):
    if kind in ("falcon_h1", "qwen3_next"):
        models = [build(small_config(kind, 4), name) for name in ("flash_scores", "eager")]
    else:
        models = pair(kind)
    with mode():
        ours, expected = (generate(each, batch(padding=0), 40, min_new_tokens=40) for each in models)
    assert torch.equal(ours.sequences, expected.sequences)
    name = "decoder_attentions" if kind == "t5" else "attentions"
    for step, eager_step in zip(ours[name], expected[name], strict=True):
        assert_same_maps(step, eager_step, tolerance=1e-4)
    mine, theirs = (getattr(cache_in(each), "self_attention_cache", cache_in(each)) for each in (ours, expected))
    full = [layer for layer in theirs.layers if isinstance(layer, DynamicLayer) and not layer.is_sliding]
    assert grown == [True] * 40 * len(full) != []
    for layer, reference in zip(mine.layers, theirs.layers, strict=True):
        assert type(layer) is type(reference) and vars(layer).keys() == vars(reference).keys()
    for tensor, reference in zip(tensors_of(mine), tensors_of(theirs), strict=True):
        assert (is_compact(tensor), tensor.is_inference()) == (is_compact(reference), reference.is_inference())
        assert_close(tensor, reference, 1e-4)


def test_the_cache_grows_under_autocast_where_keys_and_values_differ_in_dtype(grown):
    model, inputs = small(), batch(padding=0)
    with torch.autocast("cpu"):
        ours = generate(model, inputs, 5, min_new_tokens=5)
        expected = generate(model, inputs, 5, min_new_tokens=5, past_key_values=DynamicCache(config=model.config))
    assert grown == [True] * 10
    for step, copied_step in zip(ours.attentions, expected.attentions, strict=True):
        assert all(map(torch.equal, step, copied_step))
    torch.testing.assert_close(tensors_of(cache_in(ours)), tensors_of(cache_in(expected)), atol=0, rtol=0)


@pytest.mark.parametrize("first", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("later", [torch.float32, torch.bfloat16, torch.float16])
def test_tokens_of_another_dtype_are_joined_as_the_plain_cache_joins_them(first, later):
    ours, plain = (cache_with_prefix(1, None, 0) for _ in range(2))
    with torch.no_grad(), growing(ours):
        for dtypes in ((first, later), (later, later), (later, first)):
            states = [torch.randn(2, 2, 3, 4).to(dtype) for dtype in dtypes]
            torch.testing.assert_close(ours.update(*states, 0), plain.update(*states, 0), atol=0, rtol=0)
    torch.testing.assert_close(tensors_of(ours), tensors_of(plain), atol=0, rtol=0)


@pytest.mark.parametrize("way", ["passed in", "sdpa", "beams", "prompt lookup", "patched"])
def test_other_caches_are_left_as_they_are(grown, monkeypatch, way):
    model, inputs = small("llama", "sdpa" if way == "sdpa" else "flash_scores"), {"input_ids": batch()["input_ids"][1:]}
    options = {
        "passed in": {"past_key_values": DynamicCache(config=model.config)},
        "beams": {"num_beams": 2},
        "prompt lookup": {"prompt_lookup_num_tokens": 2},
    }.get(way, {})
    if way == "patched":
        update = DynamicLayer.update
        monkeypatch.setattr(DynamicLayer, "update", lambda *args, **kwargs: update(*args, **kwargs))
    assert generate(model, inputs, 4, output_attentions=False, **options).sequences.shape == (1, 16)
    assert not grown


def test_an_assistant_s_cache_is_cropped_as_under_eager():
    inputs = {"input_ids": batch()["input_ids"][1:]}
    ours, expected = (
        generate(small("llama", name), inputs, 12, assistant_model=small("llama", name, num_hidden_layers=1))
        for name in ("flash_scores", "eager")
    )
    assert torch.equal(ours.sequences, expected.sequences)
    for step, eager_step in zip(ours.attentions, expected.attentions, strict=True):
        assert_same_maps(step, eager_step)


@pytest.mark.parametrize("implementation", ["flash_scores", "sdpa"])
def test_a_returned_cache_goes_on_and_can_be_overwritten(implementation):
    (model, eager), inputs = pair(), {"input_ids": batch()["input_ids"][1:]}
    first, expected = generate(model, inputs, 4), generate(eager, inputs, 8)
    cache, taken = cache_in(first), tensors_of(cache_in(first))
    cache.crop(-2)
    rest = {"input_ids": first.sequences[:, :-2]}
    second = generate(small("llama", implementation), rest, 6, past_key_values=cache, output_attentions=False)
    assert torch.equal(second.sequences, expected.sequences)
    for tensor, reference in zip(taken, tensors_of(cache_in(expected))):
        assert_close(tensor, reference[:, :, :15])
        tensor.zero_()
    for step, eager_step in zip(first.attentions, expected.attentions):
        assert_same_maps(step, eager_step)


@pytest.mark.parametrize("place", ["between passes", "before attention", "after attention"])
def test_keys_that_are_steered_in_place_give_eager_s_maps(monkeypatch, place):
    def steer(keys):
        if keys.shape[2] in (14, 17):
            keys[:, 0, 3:6] *= -2

    def steering(attend):
        def run(module, q, k, *args, **kwargs):
            place == "before attention" and steer(k)
            result = attend(module, q, k, *args, **kwargs)
            place == "after attention" and steer(k)
            return result

        return run

    llama, outputs = transformers.models.llama.modeling_llama, []
    look_up = llama.ALL_ATTENTION_FUNCTIONS.get_interface
    monkeypatch.setattr(llama.ALL_ATTENTION_FUNCTIONS, "get_interface", lambda *args: steering(look_up(*args)))
    for model in pair():
        if place == "between passes":
            model.register_forward_hook(lambda _, args, out: steer(cache_in(out).layers[1].keys))
        outputs.append(generate(model, batch(padding=0), 8))
    for step, eager_step in zip(*(each.attentions for each in outputs), strict=True):
        assert_same_maps(step, eager_step)


TAKEN = {
    "keys": lambda cache: cache.layers[0].keys,
    "the newest key": lambda cache: cache.layers[0].keys[:, :, -1],
    "dlpack": lambda cache: torch.from_dlpack(cache.layers[0].values),
    "shared memory": lambda cache: cache.layers[0].keys.share_memory_(),
    "a write through reshape": lambda cache: cache.layers[0].keys.reshape(-1)[:16].zero_(),
    "a file": lambda cache: torch.load(io.BytesIO(saved(cache)), weights_only=False).layers[0].keys,
}


@pytest.mark.parametrize("first", [0, 2, 5])
@pytest.mark.parametrize("take", TAKEN.values(), ids=TAKEN)
def test_a_hook_gets_the_very_tensors_that_it_gets_under_eager(take, first):
    results = []
    for model in pair():
        taken, passes = [], iter(range(6))

        def keep(_, args, out, taken=taken, passes=passes):
            if next(passes) >= first:
                taken.append((tensor := take(cache_in(out)), tensor.data_ptr()))

        model.register_forward_hook(keep)
        cache = cache_in(generate(model, batch(padding=0), 6, min_new_tokens=6))
        assert all(tensor.data_ptr() == address for tensor, address in taken) and b"hf_attn" not in saved(cache)
        results.append([tensor for tensor, _ in taken] + tensors_of(cache))
    for mine, reference in zip(*results, strict=True):
        assert (mine.stride(), len(saved(mine))) == (reference.stride(), len(saved(reference)))
        assert_close(mine, reference)


@torch.no_grad()
@pytest.mark.parametrize("part", [lambda keys: keys, lambda keys: keys[0, 0, -1]], ids=["whole", "view"])
def test_no_later_token_enters_the_storage_of_keys_that_are_still_held(part):
    cache = cache_with_prefix(1, None, 0)
    with growing(cache):
        held = part(cache.update(*torch.ones(2, 1, 2, 3, 4), 0)[0])
        before = saved(held)
        cache.update(*torch.full((2, 1, 2, 1, 4), 7.0), 0)
    assert saved(held) == before and cache.layers[0].keys[0, 0, :, 0].tolist() == [1, 1, 1, 7]


def test_another_thread_may_read_the_cache_at_any_time():
    (model, eager), inputs, seen = pair(), batch(padding=0), []
    expected = generate(eager, inputs, 30)

    def watch(cache):
        for layer in cache.layers:
            time.sleep(0.003)
            seen.append(layer.keys)

    def start_watching(_, args, out):
        hook.remove()
        pool.submit(watch, cache_in(out))

    hook = model.register_forward_hook(start_watching)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        ours = generate(model, inputs, 30)
    for keys, layer in zip(seen, cache_in(expected).layers, strict=True):
        assert_close(keys, layer.keys[:, :, : keys.shape[2]])
    for step, eager_step in zip(ours.attentions, expected.attentions, strict=True):
        assert_same_maps(step, eager_step)


@pytest.mark.parametrize("way", ["hfa.save", "torch.save"])
def test_a_saved_step_holds_no_later_key(tmp_path, way):
    output = generate(small(), {"input_ids": batch(100)["input_ids"][1:]}, 5)
    first = output.attentions[0][0]
    hfa.save(first, tmp_path / "a") if way == "hfa.save" else torch.save(first, tmp_path / "a")
    content, keys = (tmp_path / "a").read_bytes(), cache_in(output).layers[0].keys[0, 0].clone()
    assert [key.numpy().tobytes() in content for key in keys] == [True] * 100 + [False] * 4


def test_the_maps_of_a_long_generation_add_only_their_queries_and_totals():
    model, added = small(head_dim=64), []

    output = generate(model, {"input_ids": batch(300)["input_ids"][1:]}, 150)  # the cache moves four times
    for number, layer in enumerate(cache_in(output).layers):
        maps = [step[number] for step in output.attentions]
        (keys,) = {a._held.node.held()[1].tensor for a in maps}
        assert keys.untyped_storage().nbytes() == layer.keys.nbytes
        keys[0, 0, 0, 0] = 77  # behind the copy-on-write, so the cache sees it only if they are one memory
        assert layer.keys[0, 0, 0, 0] == 77
        added.append(held_bytes(maps) - layer.keys.nbytes)
    rows = 4 * 449
    assert all(rows * 64 * 4 < each < rows * (64 + 12) * 4 for each in added)


def test_recorded_maps_that_are_kept_share_the_cache_too():
    (model, eager), inputs, kept = pair(), batch(padding=0), []
    with hfa.record(model, lambda a: kept.append(a), layers=[1]):
        generate(model, inputs, 40, output_attentions=False)
    assert_same_maps(kept, [step[1] for step in generate(eager, inputs, 40).attentions])
    assert len({node.held()[1] for a in kept for node in trees.walk(a._held.node)}) == 1


def test_an_error_in_generate_leaves_an_ordinary_cache():
    model, caches = small(), []

    def fail(_, args, out):
        caches.append(cache_in(out))
        if len(caches) == 3:
            raise KeyboardInterrupt

    with model.register_forward_hook(fail), pytest.raises(KeyboardInterrupt):
        generate(model, batch(), 5)
    assert all(map(compat.only_appends, caches[0].layers)) and all(map(is_compact, tensors_of(caches[0])))


@pytest.mark.parametrize("first_compiled", [0, 2])
def test_a_compiled_forward_pass_takes_the_cache_in_one_graph(first_compiled):
    (model, eager), inputs, passes = pair(), batch(7, padding=2), iter(range(9))
    torch.compiler.reset()
    plain, compiled = model.model.forward, torch.compile(model.model.forward, fullgraph=True, backend="aot_eager")
    model.model.forward = lambda *args, **kwargs: (plain if next(passes) < first_compiled else compiled)(
        *args, **kwargs
    )
    ours, expected = (generate(each, inputs, output_attentions=False, output_logits=True) for each in (model, eager))
    assert_close(torch.stack(ours.logits), torch.stack(expected.logits))


def test_a_layer_repeats_the_step_of_the_one_before_only_if_it_asks_for_the_same(monkeypatch):
    repeats, run = [], steps.RepeatedStep.run
    monkeypatch.setattr(steps.RepeatedStep, "run", lambda *args: repeats.append(args[1].layer_idx) or run(*args))
    outputs = []
    for model in pair(num_hidden_layers=5):
        model.model.layers[2].self_attn.scaling = 1.0
        outputs.append(generate(model, batch(padding=0), 3))
    assert repeats == [1, 4] * 3
    for step, eager_step in zip(*(each.attentions for each in outputs), strict=True):
        assert_same_maps(step, eager_step)

"""A saved or pickled map holds only what it shows."""

import contextlib
import copy
import io
import pickle
import random

import numpy as np
import pytest
import torch

import hf_attn_scores as hfa
from hf_attn_scores.hf.forward import flash_scores_attention
from hf_attn_scores.hf.masks.builder import build_mask
from hf_attn_scores.maps import storage
from hf_attn_scores.maps.expression import nodes
from hf_attn_scores.maps.expression.cells import Cells
from hf_attn_scores.maps.expression.origins import Origin
from hf_attn_scores.maps.saving import compacting
from hf_attn_scores.maps.saving.shown import Roots
from hf_attn_scores.maps.saving.trimming import trimmed

from ..support import oracle
from ..support.masks import LENGTH, mask_arguments
from ..support.models import batch, generate, small
from ..support.oracle import Problem
from ..support.programs import basic_index, random_index, run_program
from ..support.shares import share_of
from ..support.twins import assert_same, twins

pytestmark = pytest.mark.filterwarnings("ignore:Attention is running in plain torch", "ignore:A map that was sorted")


def torch_saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def torch_loaded(content):
    return torch.load(io.BytesIO(content))


WAYS = {
    "save": (storage.to_bytes, storage.from_bytes),
    "pickle": (pickle.dumps, pickle.loads),
    "torch.save": (torch_saved, torch_loaded),
    "deepcopy": (lambda value: torch_saved(copy.deepcopy(value)), torch_loaded),
}


def found_in(content, vectors):
    """Marks the vectors, along the last axis, whose bytes are in `content`."""
    rows = vectors.detach().contiguous().flatten(0, -2).numpy()
    return torch.tensor([row.tobytes() in content for row in rows]).view(vectors.shape[:-1])


@pytest.fixture
def never_as_values(monkeypatch):
    """Makes small maps be saved as large ones are."""
    monkeypatch.setattr(compacting, "_smaller_as_values", lambda roots: set())


@pytest.mark.parametrize("way", WAYS)
def test_one_item_of_eight_is_saved_without_the_others(way):
    (save, load), (lazy, dense, inputs) = WAYS[way], twins(batch=8, queries=150, keys=150, mask="left padding")
    item = int(inputs["mask"].sum(-1).argmax())
    content = save(lazy[item])
    assert len(content) < len(save(lazy)) / 5
    for name in "qk":
        assert found_in(content, inputs[name][:, :, ::7]).any((1, 2)).nonzero().tolist() == [[item]]
    assert torch.equal(load(content), lazy[item])
    assert_same(load(content), dense[item])


def random_line(rng, shape):
    """Source code that changes `a`, and shows some of its cells, or all, each through a gradient that is not zero."""
    dim, other = (rng.randrange(len(shape)) for _ in range(2))
    line = [1] * len(shape)
    line[dim] = shape[dim]
    return rng.choice(
        [
            *["a = a[basic]", "a = a[index]"] * 2,
            f"a = a.transpose({dim}, {other})",
            f"a = a.index_select({dim}, torch.tensor({rng.choices(range(shape[dim]), k=3)}))",
            f"a = torch.cat([a, a.flip({other})], {dim})",
            f"a = torch.stack([a[basic], a.roll(1, {dim})[basic]])",
            f"a = a.mean({dim}, keepdim=True)",
            "a = a * 2 + 1",
            f"a = a.masked_fill(keep.view({line}), 3)",
            f"a = torch.where(keep.view({line}), a, 3)",
            f"a = a.clone(); a[keep.view({line}).expand(a.shape)] = 3",
            f"a = a.clone(); a.index_fill_({dim}, torch.tensor({rng.choices(range(shape[dim]), k=2)}), 3)",
            f"a = a.clone(); a.select({dim}, {rng.randrange(shape[dim])}).zero_()",
            "a = a.clone(); a[basic] = 3",
        ]
    ), torch.rand(shape[dim]) < 0.5


@pytest.mark.usefixtures("never_as_values", "nothing_is_small")
def test_no_query_key_or_bias_outside_the_shown_cells_is_saved(capsys):
    for seed in range(share_of(250)):
        capsys.readouterr()
        rng = random.Random(seed)
        masks = [None, "left padding", "holes", "dense", "rows", "bias", "key bias", "additive"]
        options = {"causal": rng.random() < 0.7, "window": rng.choice([None, 4]), "mask": rng.choice(masks)}
        problem = Problem(batch=3, queries=rng.choice([9, 14]), keys=14, size=1, seed=seed, **options)
        inputs = problem.inputs(torch.float64)
        for name in "qk":  # so that no two are equal
            inputs[name] += 1e-9 * torch.rand(inputs[name].shape)
        whole = oracle.attention(**inputs)[1].contiguous().requires_grad_()
        scopes, lines = [{"a": hfa.attention(**inputs)[1]}, {"a": whole}], []
        for _ in range(rng.randint(1, 3)):
            shape, before = scopes[1]["a"].shape, [dict(each) for each in scopes]
            line, keep = random_line(rng, shape)
            lines.append(line)
            names = {"torch": torch, "keep": keep, "basic": basic_index(rng, shape), "index": random_index(rng, shape)}
            print(seed, options, line, *(names[name] for name in ("keep", "basic", "index") if name in line))
            for scope in scopes:
                exec(line, dict(names), scope)
            if not isinstance(scopes[0]["a"], hfa.AttentionMap) or not scopes[0]["a"].numel():
                scopes = before
        (lazy, dense), (save, load) = (each["a"] for each in scopes), WAYS[rng.choice(list(WAYS))]
        content = save(lazy)
        assert_same(load(content), dense.detach(), 1e-9)
        is_shown = torch.autograd.grad(dense.sum(), whole)[0] != 0
        is_used = is_shown & (whole > 0)
        assert not (found_in(content, inputs["q"]) & ~is_used.any(3)).any()
        assert not (found_in(content, inputs["k"]) & ~is_used.any(2).unflatten(1, (2, 2)).any(2)).any()
        if options["mask"] == "bias" and not any("zero_" in each for each in lines):  # it passes over masked cells
            is_near = is_shown.any((0, 3))[..., None] & is_shown.any((0, 2))[:, None]
            assert not found_in(content, inputs["mask"][0][~is_near][:, None]).any()


@pytest.mark.usefixtures("never_as_values", "nothing_is_small")
def test_slices_of_any_program_s_variables_keep_their_values(capsys):
    for seed in range(share_of(80)):
        capsys.readouterr()
        rng, lazy = random.Random(seed), twins(torch.float64, queries=6, keys=8, size=1, sinks=True, seed=seed)
        pairs = [pair for pair in run_program(seed, *lazy[:2]) if pair[1].numel() and rng.random() < 0.5]
        indices = [basic_index(rng, twin.shape) for _, twin in pairs]
        ours, expected = ([pair[side][index] for pair, index in zip(pairs, indices)] for side in range(2))
        assert_same(storage.from_bytes(storage.to_bytes(ours)), expected, 1e-9)


def written(a, index):
    a = a.clone()
    a[index] = 0
    return a


@pytest.mark.parametrize(
    ("expression", "queries", "keys"),
    [
        ("a[[0, 2], [1, 3]]", "[0, 2], [1, 3]", "[0, 2], [0, 1]"),
        ("a[:, :, :30]", ":, :, :30", ":, :, :30"),
        ("a[:, :, :80]", ":, :, :80", ":, :, :80"),
        ("a[..., 70:]", ":, :, 70:", ":, :, 70:"),
        ("written(a, 1)", "::2", "::2"),
        ("written(a, (..., 0))", ":, :, 1:", ":, :, 1:"),
        ("written(written(a, (..., slice(50), slice(9))), (..., slice(50, None), slice(9)))", ":, :, 9:", ":, :, 9:"),
        ("a * torch.tensor([1, 0, 1]).view(3, 1, 1, 1)", "::2", "::2"),
        ("a[1:].softmax(-1)[:1, 2:, 50:, 50:]", "1, 2:, 50:", "1, 1"),
        ("(a @ a)[2, 0]", "2, 0", "2, 0"),
        ("a.mean(1)[0]", "0", "0"),
        ("a.unflatten(2, (2, 50))[1, 0]", "1, 0", "1, 0"),
    ],
)
@pytest.mark.usefixtures("nothing_is_small")
def test_just_the_queries_and_keys_that_are_shown_are_saved(expression, queries, keys):
    lazy, dense, inputs = twins(batch=3, queries=100, keys=100, size=4)
    content = storage.to_bytes(eval(expression, globals(), {"a": lazy}))
    assert_same(storage.from_bytes(content), eval(expression, globals(), {"a": dense}))
    for name, index in (("q", queries), ("k", keys)):
        expected = torch.zeros(inputs[name].shape[:3], dtype=torch.bool)
        exec(f"expected[{index}] = True")
        assert torch.equal(found_in(content, inputs[name]), expected)


def test_a_masked_cell_stays_zero_when_its_logit_is_very_low():
    q, keep = torch.randn(1, 2, 60, 2), torch.rand(1, 2, 1, 60) < 0.5
    a = hfa.attention(torch.full_like(q, -30), q + 30, q)[1] * keep
    assert_same(storage.from_bytes(storage.to_bytes(a)), a.dense())


def test_what_a_write_hid_from_autograd_is_not_saved():
    lazy, _, inputs = twins(requires_grad=True, size=4)
    lazy = lazy.clone()
    lazy.data[1] = 0
    assert found_in(storage.to_bytes(lazy), inputs["q"]).any((1, 2)).tolist() == [True, False]


def test_an_item_s_gradient_is_saved_without_the_others():
    inputs = oracle.converted(Problem(queries=90, keys=90).inputs(), requires_grad=True)
    out, a = hfa.attention(**inputs)
    (gradient,) = torch.autograd.grad(out, a, upstream := torch.randn_like(out))
    content = pickle.dumps((a * gradient)[1, :2])
    assert_same(pickle.loads(content), (a * gradient)[1, :2].dense().detach())
    assert found_in(content, upstream).any(2).tolist() == [[False] * 4, [True, True, False, False]]
    assert found_in(content, inputs["v"]).any(2).tolist() == [[False, False], [True, False]]


@torch.no_grad()
def test_edits_of_other_items_and_heads_and_the_keys_that_an_edit_hides_are_not_saved():
    model, inputs, bias = small(), batch(120, padding=0), torch.randn(2, 120)
    with hfa.edit(model, torch.ones(120, dtype=torch.bool), bias=bias, heads=[1]), hfa.edit(model, [5]):
        output = model(**inputs, output_attentions=True, use_cache=True)
    a, keys = output.attentions[0], output.past_key_values.layers[0].keys
    for head, expected in ((1, [False, True]), (0, [False, False])):
        content = storage.to_bytes(a[1, head])
        assert torch.equal(storage.from_bytes(content), a[1, head])
        assert found_in(content, bias[:, 10:]).tolist() == expected
        assert (~found_in(content, keys[1, 0])).nonzero().tolist() == [[5]]


def test_a_mask_function_is_saved_for_the_shown_cells_alone(small_blocks, monkeypatch):
    q, k = torch.randn(2, 2, 1, LENGTH, 2)
    mask = build_mask(**mask_arguments(lambda b, h, q, kv: (q + b) % 2 == kv % 2))
    a = flash_scores_attention(torch.nn.Module(), q, k, k, mask)[1][1:, :, ::2]
    expected = a.dense()
    monkeypatch.setenv("HF_ATTN_SCORES_DENSE_LIMIT", str(LENGTH**2))
    content = storage.to_bytes(a)
    monkeypatch.undo()
    assert_same(storage.from_bytes(content), expected)
    assert found_in(content, k)[:, 0].tolist() == [[False] * LENGTH, [place % 2 == 1 for place in range(LENGTH)]]


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static", "disable_compile": True}], ids=str)
@pytest.mark.parametrize("way", ["save", "torch.save"])
def test_steps_are_saved_without_the_keys_of_later_ones(way, options):
    (save, load), output = WAYS[way], generate(small(), batch(60, padding=0), 30, do_sample=True, **options)
    steps, keys = [step[0] for step in output.attentions], output.past_key_values.layers[0].keys[:, :, :89]
    for count in (1, 20):
        content = save(steps[:count])
        is_saved = found_in(content, keys)
        assert is_saved[:, :, :60].all() and not is_saved[:, :, 59 + count :].any()
        assert_same(load(content), [each.dense() for each in steps[:count]])


def test_steps_share_their_keys_in_a_file_and_in_a_pickle():
    output = generate(small(head_dim=32, num_hidden_layers=1), batch(600, padding=0), 100, min_new_tokens=100)
    steps, stitched = [step[0] for step in output.attentions], hfa.stitch(output)[0]
    keys, dense_bytes = output.past_key_values.layers[0].keys, sum(4 * each.numel() for each in steps[1:])
    assert storage.to_bytes([steps, stitched, stitched[1, :, -50:]]).count(keys[1, 0, 7].numpy().tobytes()) == 1
    content = torch_saved(steps[1:])
    assert len(content) < 0.7 * dense_bytes
    for loaded, step in zip(torch_loaded(content)[::9], steps[1::9]):
        assert_same((loaded, hfa.max_logit(loaded)), (step.dense(), hfa.max_logit(step)))
    assert len(torch_saved(steps[-1])) < 1.2 * 4 * steps[-1].numel()


@pytest.mark.parametrize("way", ["save", "pickle"])
def test_slices_of_layers_still_share_their_bias(way):
    bias, (save, _) = torch.randn(2, 2, 150, 150), WAYS[way]
    layers = [hfa.attention(*torch.randn(3, 2, 2, 150, 4), mask=bias)[1][[0, 1], [1, 0]] for _ in range(6)]
    assert len(save(layers)) < bias.nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_few_cells_are_saved_as_values_of_full_precision(dtype):
    lazy = twins(dtype, queries=400, keys=400, size=64, sinks=True)[0]
    rows, mean = lazy[:1, :, -2:], lazy.float().mean(1)[:, -2:]
    for a in (rows, mean, rows * 2):
        content = storage.to_bytes(a)
        loaded = storage.from_bytes(content)
        assert len(content) < 4 * a.numel() + 1500 and loaded.dtype == a.dtype
        assert_same(loaded.float(), a.float().dense(), 1e-6)
    assert_same(hfa.max_logit(storage.from_bytes(storage.to_bytes(rows))), hfa.max_logit(rows))


def test_a_pickle_holds_no_more_of_a_tensor_than_the_map_borrowed():
    packed = torch.randn(3, 2, 2, 80, 4)
    assert found_in(torch_saved(hfa.attention(*packed[:, :1])[1]), packed).any((2, 3)).tolist() == [
        [True, False],
        [True, False],
        [False, False],
    ]


@pytest.mark.parametrize(
    "expression", ["a[1][0][5].clone()", "a[1, 0, -1].clone()", "a[1, :, -1:].dense()", "a[1].sum(-1)"]
)
def test_a_plain_copy_carries_nothing_else(expression):
    plain = eval(expression, {"a": twins()[0]})
    assert plain.untyped_storage().nbytes() == plain.nbytes


def test_a_trimmed_node_keeps_its_part_of_the_record():
    node = twins()[0]._held.node
    planes, positions = np.arange(8), np.arange(37)
    node.origin = lambda: Origin((None,) * 8, planes // 4, planes % 4, positions, positions, True, None)
    (smaller,) = trimmed(Roots([nodes.view(node, Cells(np.array([1, 4, 6]), range(30, 32), range(37)))])).children
    assert [each.tolist() for each in smaller.origin()[1:4]] == [[0, 1, 1], [1, 0, 2], [30, 31]]


@torch.no_grad()
@pytest.mark.parametrize("queries", [[slice(20, None)], [slice(None, 40), slice(40, None)]], ids=str)
def test_keys_that_edits_hide_from_every_row_that_could_see_them_are_left_out(queries):
    model, inputs = small(), batch(64, padding=0)
    keys = model(**inputs).past_key_values.layers[0].keys
    with contextlib.ExitStack() as stack:
        for each in queries:
            stack.enter_context(hfa.edit(model, keys=slice(20, 24), queries=each))
        a = model(**inputs, output_attentions=True).attentions[0]
    content = storage.to_bytes(a)
    assert [keys[0, 0, key].numpy().tobytes() in content for key in (19, 20, 23, 24)] == [True, False, False, True]
    assert torch.equal(storage.from_bytes(content), a)

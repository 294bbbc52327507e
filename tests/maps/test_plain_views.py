"""Rows, arrays and other things that share eager's memory see each other's writes, however those are made."""

import copy
import io
import pickle
import weakref

import numpy as np
import pytest
import torch

from hf_attn_scores.maps.expression import nodes, trees
from hf_attn_scores.maps.memory import snapshots

from ..support.sizes import huge
from ..support.twins import assert_same, twins

# Each leaves in `r` what it read before the map was used again.
PROGRAMS = """
np.fill_diagonal(a[0, 0].numpy(), 0)
x = a.numpy(); x /= x.max(); r = x.copy()
x = np.asarray(a[1]); x[:, 3] = 2; r = a[1, :, 3].clone()
a.__array__()[..., 1] *= -1
a.detach().cpu().numpy(force=True).sort(-1)
torch.from_numpy(a.mT.numpy())[0, 1, 2] = 5
np.from_dlpack(a[0]).sum(); torch.from_dlpack(a[1]).zero_()
np.asarray(a, dtype=np.float64)[:] = 0; a.numpy().copy()[:] = 0
x = a.numpy(); a[0, 0, 3] = 7; a[..., 2] += 1; r = x.copy()
x = a.numpy(); a *= 2; x[0] += 1; a[0, 1, 2, 3] = 9; r = x.copy()
x, y = a.numpy(), a[0, 1].numpy(); y[:] = 3; r = x.copy()
y, x = a[0, 1].numpy(), a.numpy(); x[0] += 1; y *= 2; r = y.copy(), x.copy()
x, row = a.numpy(), a[0, :, -1]; x[0] = 1; row += 1; r = row.clone(), x.copy()
row, x = a[0, :, -1], a.numpy(); x[0] = 1; row += 1; r = row.clone(), x.copy()
row, x = a[0, 0, -1], np.asarray(a); x[0] = 1; r = row.tolist()
x = a.numpy(); a[0, :, -1, 2:].numpy()[:] = 4; r = x.copy()
cell, x = a[0][0][5][2], a.numpy(); x.fill(3); r = float(cell)
row, column = a[0, 0, -1].numpy(), a[0, 0, :, 0].numpy(); row[:] = 2; column *= 3; r = row.copy(), column.tolist()
row, column = a[0, 0, -1], a[0, 0, :, 0]; row.zero_(); r = column[-1].item()
row, column = a[0, 0, -1], a[0, 0, :, 0]; column[1:].fill_(2); r = row.clone()
row, column = a[0, 0, 5], a[0, 0, :, 2]; row += 1; column *= 2; row -= 3; r = row + 0, column + 0
row, column = a[0, :, -1], a[..., 0]; row.data.zero_(); column.data += 1; r = row.clone()
row, column = a[0, :, -1], a[..., 0]; row.zero_(); r = (a * column[..., None]).sum(-1)
row, column = a[0, :, -1], a[..., 0]; row.zero_(); r = repr(column), f"{column[0, 0, -1]:.1f}"
row, column = a[0, :, -1], a[..., 0]; torch.add(column, 1, out=column); r = torch.cat([row, row])
b = a.clone(); row, column = b[0, :, -1], b[..., 0]; del b; row.fill_(2); r = column.clone()
one, other = a[0, :, 3], a.detach()[0, :, 3]; one += 1; other *= 2; r = one.clone()
float(a[0][0][1][1]); d = a.diagonal(0, -2, -1); d.numpy()[:] = 5; r = float(a[0][0][1][1])
rows = [a[0, :, i] for i in range(40)]; rows[3].data.zero_(); rows[30].numpy()[:] = 2
columns = [a[..., i] for i in range(40)]; a[0, :, 7].fill_(3); r = torch.stack(columns)
v = a.flatten()[1:]; v.data[5:900] = 2; r = a[0, 0].sum(-1)
v = a[0, 0].expand(3, -1, -1)[:, 4]; v[0].zero_(); r = v.clone()
v = a[0, 0].unfold(-1, 4, 2); v[:, 0, 2] = 8; r = v.clone()
v = a.view(torch.int32); a[0] = 0; r = v[0].clone()
copy.copy(a).zero_()
b = copy.copy(a[0]); a[0, 1] = 2; r = b.sum(-1)
torch.as_tensor(a).zero_()
torch.as_tensor(a[0], dtype=torch.float32, device="cpu")[1] = 2; torch.as_tensor(a, dtype=torch.float64).zero_()
torch.asarray(a)[0] = 1; torch.tensor(a[0, 0, 0].tolist()).zero_()
torch.ops.aten.alias(a)[0] = 1; torch.ops.aten.detach(a)[1, 1] = 2
torch.atleast_2d(a)[0] = 1; a.real[1, 0] = 2; a.type_as(a)[1, 1] = 3
torch.nn.Parameter(a, requires_grad=False)[0] = 1
"""


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("tokens", [41, 260], ids=["small", "over 256 KiB a head"])
@pytest.mark.parametrize("program", PROGRAMS.strip().splitlines())
def test_a_write_is_seen_as_under_eager(program, tokens, mode):
    with mode():
        maps = twins(queries=tokens, keys=tokens, group=1)[0], twins(queries=tokens, keys=tokens, group=1)[0].dense()
        scopes = [{"torch": torch, "np": np, "copy": copy, "r": None, "a": a} for a in maps]
        for scope in scopes:
            exec(program, scope)
        assert_same(*([scope["r"], scope["a"]] for scope in scopes))


def test_a_write_through_numpy_keeps_the_gradient_of_the_map():
    lazy, dense, inputs = twins(torch.float64, requires_grad=True)
    results = []
    for a in (lazy.clone(), dense.clone()):
        with pytest.raises(RuntimeError, match="requires grad"):
            a.numpy()
        a.detach().numpy()[0] = 2
        results.append(torch.autograd.grad(a.square().sum(), inputs["q"]))
    assert_same(*results, 1e-9)


def test_only_a_view_that_crosses_another_is_of_a_subclass_and_it_leaves_as_a_tensor():
    a = huge(300)
    rows = [a[0, :, i] for i in (1, 2, 2)]
    assert {type(each) for each in (*rows, a[0, 0, 3])} == {torch.Tensor} and type(a[0, 0, 9:].numpy()) is np.ndarray
    column = a[0, 0, :, 0]
    rows[0].fill_(3)
    torch.save(column, file := io.BytesIO())
    left = (
        column + 0,
        copy.deepcopy(column),
        pickle.loads(pickle.dumps(column)),
        torch.load(io.BytesIO(file.getvalue())),
    )
    assert all(type(each) is torch.Tensor and each[1] == 3 for each in left)
    rows[0].fill_(4)
    assert torch.compile(lambda x: x * 2, backend="eager")(column)[1] == 8


def test_an_array_that_overlaps_an_earlier_one_works_as_any_other(tmp_path):
    a = huge(20)
    row, array = a[0, 0, -1].numpy(), a[0, 0].numpy()
    row[:] = 2
    np.save(tmp_path / "array", array)
    results = (
        np.load(tmp_path / "array.npy"),
        pickle.loads(pickle.dumps(array)),
        array @ np.eye(20),
        np.stack(list(array)),
    )
    assert all(type(each) is np.ndarray and each[-1, 0] == 2 for each in results) and repr(array).startswith("array(")
    array.T[3].fill(5)
    assert row[3] == 5


def test_an_array_that_was_only_read_is_freed_at_once_and_no_row_keeps_it():
    a = huge(300)
    array = a.numpy()
    row, (held,) = a[0, 0, -1], (weakref.ref(each) for each in a._history.memory.copies if each.values.dim() == 4)
    part = array[0, 1]
    del array
    assert held() is not None
    del part
    assert held() is None and row.sum() > 0


def test_a_large_array_that_was_changed_everywhere_becomes_one_block():
    a = huge(300)
    array = a.numpy()
    array += 1
    assert a.min() == 1 and [type(each) for each in trees.walk(a._held.node)] == [nodes.Dense]


def test_a_read_compares_only_the_views_that_hold_its_cells(monkeypatch):
    a, compared = huge(300), []
    for kind, name in ((snapshots.Duplicate, "has_changed"), (snapshots.Checksums, "_sums_of")):
        original = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda self, part, f=original: (compared.append(part), f(self, part))[1])
    rows = [a.detach().float()[0, :, i] for i in range(200)]
    a[0, :, 7:9].sum()
    assert len(compared) == 2
    del rows
    array = a.numpy()
    compared.clear()
    a[0, 3, 7:9].sum()
    assert 0 < sum(run.stop - run.start for run in compared) * 16384 < array.nbytes / 50


def test_a_write_to_an_array_is_found_when_threads_share_its_checksums(monkeypatch):
    monkeypatch.setattr(snapshots, "_CHUNKS_FOR_A_THREAD", 2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    a = twins(batch=1, kv_heads=1, queries=300, keys=300)[0]
    a.numpy()[0, 1, -9, 4] = 7
    assert a.max() == 7 and a[0, 1].amax(-1).argmax() == 291

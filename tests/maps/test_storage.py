import collections
import concurrent.futures
import json
import multiprocessing
import os
import pickle
import signal
import threading
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
from transformers import BatchEncoding
from transformers.modeling_outputs import BaseModelOutput

import hf_attn_scores as hfa
from hf_attn_scores.maps.tensor import in_fp32

from ..support.oracle import assert_close
from ..support.twins import assert_same, twins

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def path(tmp_path):
    hfa.save(twins()[0], tmp_path / "a.safetensors")
    return tmp_path / "a.safetensors"


def rewrite(path, change):
    with safetensors.safe_open(path, "pt") as file:
        document = json.loads(file.metadata()["hf_attn_scores"])
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    change(document)
    safetensors.torch.save_file(tensors, path, {"hf_attn_scores": json.dumps(document)})


def test_a_version_1_file_opens_whole():
    """The file holds a map of every node kind beside its values. It must never be written again."""
    loaded = hfa.load(FIXTURES / "version_1.safetensors")
    assert list(loaded["maps"]) == ["model", "step", "stitched", "expression", "half"]
    for name, attention in loaded["maps"].items():
        assert isinstance(attention, hfa.AttentionMap)
        assert_same(in_fp32(attention), loaded["values"][name])


@pytest.mark.parametrize(("release", "count"), [("first_release", 4), ("second_release", 9)])
@pytest.mark.parametrize(
    ("suffix", "load"),
    [("safetensors", hfa.load), ("pt", torch.load), ("pickle", lambda path: pickle.loads(path.read_bytes()))],
)
def test_what_a_release_wrote_opens_and_can_be_saved_again(release, count, suffix, load):
    """Each file holds every kind of node that its release had. fixtures/write_released.py wrote them."""
    loaded = load(FIXTURES / f"{release}.{suffix}")
    assert [type(each) for each in loaded["maps"].values()] == [hfa.AttentionMap] * count
    for maps in (loaded["maps"], pickle.loads(pickle.dumps(loaded["maps"]))):
        assert_same(list(maps.values()), list(loaded["values"].values()))


def test_structure_and_dtype_come_back_and_shared_factors_are_stored_once(path):
    lazy, dense, inputs = twins(torch.bfloat16, queries=1000, keys=1000)
    hfa.save({"layers": (lazy, lazy[0, :, -9:]), 7: [None, "naïve", dense[0, 0, 0]]}, path)
    loaded = hfa.load(str(path))
    assert_same(loaded["layers"], (lazy.dense(), lazy.dense()[0, :, -9:]), 0)
    assert_same(loaded[7], [None, "naïve", dense[0, 0, 0]])
    assert path.stat().st_size < 1.3 * (inputs["q"].nbytes + inputs["k"].nbytes)


@pytest.mark.parametrize(
    ("contain", "kind", "key"),
    [
        (lambda item: BaseModelOutput(attentions=item), dict, "attentions"),
        (lambda item: BatchEncoding({"maps": item}), dict, "maps"),
        (lambda item: collections.OrderedDict(maps=item), dict, "maps"),
        (collections.namedtuple("Named", "maps"), tuple, 0),
        (lambda item: type("Layers", (list,), {})([item]), list, 0),
    ],
)
def test_any_container_comes_back_plain_with_lazy_maps(contain, kind, key, path):
    lazy, dense, _ = twins()
    hfa.save([contain(contain(lazy))], path)
    (loaded,) = hfa.load(path)
    assert type(loaded) is kind and type(loaded[key]) is kind and isinstance(loaded[key][key], hfa.AttentionMap)
    assert_same(loaded[key][key], dense)


def test_a_loaded_map_survives_its_file(path):
    loaded = hfa.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert_same(loaded, twins()[1])


def test_a_failed_save_leaves_the_earlier_file(path, monkeypatch):
    def fill_the_disk(tensors, filename, metadata):
        Path(filename).write_bytes(b"half")
        raise OSError("No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(safetensors.torch, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        hfa.save(twins(seed=1)[0], path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_the_next_save_clears_up_after_one_that_was_killed(path):
    def die_midway(tensors, filename, metadata):
        Path(filename).with_name(".part").write_bytes(b"half")
        os.kill(os.getpid(), signal.SIGKILL)

    def save():
        safetensors.torch.save_file = die_midway
        hfa.save([], path)

    before, process = path.read_bytes(), multiprocessing.get_context("fork").Process(target=save)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and len(list(path.parent.iterdir())) == 2
    hfa.save([], path.with_name("b"))
    assert path.read_bytes() == before and set(path.parent.iterdir()) == {path, path.with_name("b")}


def test_a_save_leaves_alone_one_that_is_running(path, monkeypatch):
    save_file, is_written, may_finish = safetensors.torch.save_file, threading.Event(), threading.Event()

    def save_slowly(*arguments, **options):
        save_file(*arguments, **options)
        if not is_written.is_set():
            is_written.set()
            may_finish.wait(30)

    monkeypatch.setattr(safetensors.torch, "save_file", save_slowly)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        slow = pool.submit(hfa.save, "slow", path)
        is_written.wait(30)
        hfa.save("quick", path)
        between = hfa.load(path)
        may_finish.set()
        slow.result()
    assert (between, hfa.load(path)) == ("quick", "slow") and list(path.parent.iterdir()) == [path]


def test_a_file_system_without_locks_can_be_saved_to(path, monkeypatch):
    def refuse(*arguments, **options):
        raise NotImplementedError

    path.chmod(0o640)
    monkeypatch.setattr("filelock.FileLock.acquire", refuse)
    hfa.save("new", path)
    assert hfa.load(path) == "new" and path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("name", ["pipe", "link"])
def test_a_pipe_is_refused_and_left_in_place(tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    with pytest.raises(ValueError, match=r"Cannot save .* pipe"):
        hfa.save([], tmp_path / name)
    with pytest.raises(ValueError, match=r"Cannot load .* pipe"):
        hfa.load(tmp_path / name)
    assert (tmp_path / name).is_fifo() and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: torch.save(torch.ones(3), path), "not a safetensors file"),
        (lambda path: safetensors.torch.save_file({"weight": torch.ones(3)}, path), "did not write it"),
        (lambda path: rewrite(path, lambda d: d.update(version=2)), "version 2.*Upgrade"),
        (lambda path: rewrite(path, lambda d: d["nodes"][0].update(kind="paged")), "'paged'.*Upgrade"),
        (lambda path: rewrite(path, lambda d: d["nodes"][0].update(key_count=10**6)), "damaged"),
        (lambda path: rewrite(path, lambda d: d["nodes"][0].update(lse=d["nodes"][0]["k"])), "damaged"),
        (lambda path: rewrite(path, lambda d: d.pop("root")), "damaged"),
    ],
)
def test_a_bad_file_gets_a_clear_error(path, damage, message):
    damage(path)
    with pytest.raises(ValueError, match=f"Cannot load {path}.*{message}"):
        hfa.load(path)


def test_a_file_can_name_only_listed_operators(path):
    hfa.save(twins()[0].log(), path)
    rewrite(path, lambda document: document["nodes"][-1].update(operator="torch.load"))
    with pytest.raises(ValueError, match="damaged"):
        hfa.load(path)


@pytest.mark.parametrize(
    ("value", "name", "error"),
    [
        (None, "a", ValueError),
        (object(), "a", TypeError),
        ([], ".", IsADirectoryError),
        ([], "no/a", FileNotFoundError),
    ],
)
def test_what_cannot_be_saved_is_refused(tmp_path, value, name, error):
    with pytest.raises(error):
        hfa.save(value, tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("release", ["first_release", "second_release"])
def test_a_released_file_of_widened_half_precision_keeps_its_values(release):
    for saved, values in hfa.load(FIXTURES / f"{release}_half_precision.safetensors"):
        assert_close(saved.dense().float(), values.float(), 1e-6)

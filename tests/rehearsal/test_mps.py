"""What Apple's MPS refuses, and the command's choice of a device."""

import json

import pytest
import torch
import torch.nn.functional as F

import hf_attn_scores as hfa
from hf_attn_scores.cli import devices
from hf_attn_scores_cli import main

from ..support.models import batch, small
from ..support.oracle import assert_close
from .device import DEVICE, watching

pytestmark = [pytest.mark.usefixtures("as_mps"), pytest.mark.filterwarnings("ignore:Attention is running in plain")]


def causal_map(q):
    return hfa.attention(q, q, q, causal=True)[1]


@pytest.mark.parametrize("size", [(4, 6), (36, 1), (1, 37), (50, 80)])
@pytest.mark.parametrize(("reduce", "formula"), [("mean", F.adaptive_avg_pool2d), ("max", F.adaptive_max_pool2d)])
def test_pool_takes_sizes_that_do_not_divide(size, reduce, formula):
    here = torch.randn(2, 2, 37, 8, requires_grad=True)
    there = here.detach().to(DEVICE).requires_grad_()
    expected, actual = formula(causal_map(here).dense(), size), hfa.pool(causal_map(there), size, reduce)
    for pooled in (expected, actual):
        pooled.square().sum().backward()
    assert_close(actual.cpu(), expected)
    assert_close(there.grad.cpu(), here.grad)


def test_a_float64_number_on_the_host_can_scale_a_map():
    attention = causal_map(torch.randn(1, 2, 9, 8, device=DEVICE))
    assert torch.equal((attention / torch.tensor(4.0, dtype=torch.float64)).dense(), attention.dense() / 4)


@pytest.mark.parametrize(("cuda", "mps", "expected"), [(2, 1, "cuda:0"), (0, 1, "mps:0"), (0, 0, "cpu")])
def test_the_command_prefers_cuda_then_mps_then_the_cpu(monkeypatch, cuda, mps, expected):
    for module, count in ((torch.cuda, cuda), (torch.mps, mps)):
        monkeypatch.setattr(module, "is_available", count.__bool__)
        monkeypatch.setattr(module, "device_count", count.__int__)
    assert str(devices.chosen_device(None)) == expected and str(devices.chosen_device(expected)) == expected
    with pytest.raises(ValueError, match=f"'cuda:2'.* It sees: .*{expected}"):
        devices.chosen_device("cuda:2")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, letters):
    folder = tmp_path_factory.mktemp("command")
    small(vocab_size=len(letters)).bfloat16().save_pretrained(folder / "model")
    letters.save_pretrained(folder / "model")
    (folder / "a.txt").write_text("The key is in the shed. The dog is in the van.")
    layers = small()(**batch(tokens=101), output_attentions=True).attentions
    hfa.save(layers, folder / "maps.safetensors")
    hfa.save([layer.double() for layer in layers], folder / "wide.safetensors")
    return folder


@pytest.fixture
def run(folder, monkeypatch, capsys):
    """Runs a command where `DEVICE` is the only accelerator. Gives what it printed, and whether it used that."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr(devices, "_ACCELERATORS", (DEVICE.type,))

    def run(command):
        with watching() as record:
            status = main(command.split())
        out, err = capsys.readouterr()
        assert status == 0, err
        return out, bool(record.operations)

    return run


@pytest.mark.parametrize(
    "command",
    [
        "trace a.txt -q Where? --model model --max-new-tokens 2 --html out.html",
        "view a.txt --model model",
        "view maps.safetensors",
        "heads a.txt --model model",
    ],
)
def test_a_command_uses_the_accelerator_unless_told_otherwise(run, command):
    assert run(command)[1] and not run(f"{command} --device cpu")[1]


def test_saved_float64_maps_are_read_on_the_host(run):
    assert not run("view wide.safetensors")[1]


def test_the_dtype_is_the_checkpoint_s_on_an_accelerator_and_float32_on_the_cpu(run):
    def entropies(options):
        return [row["entropy"] for row in json.loads(run(f"heads a.txt --model model --json {options}")[0])]

    half, full = entropies(""), entropies("--device cpu")
    assert half == entropies("--dtype bfloat16") != pytest.approx(full, abs=1e-5)
    assert full == entropies("--device cpu --dtype float32") == pytest.approx(entropies("--dtype float32"), abs=1e-5)


def test_doctor_reports_the_accelerator(run):
    report = run("doctor")[0].partition(f"On {DEVICE}:")[2]
    assert "Models will use reference." in report and f"Commands will use {DEVICE}" in report
    assert "no GPU" not in report

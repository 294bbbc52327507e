"""`make gpu-tune`, with a made-up clock in place of the GPU's."""

import json
import time

import pytest
import torch

from benchmarks import gpu_tune
from benchmarks.gpu_report import Report
from hf_attn_scores.backends.triton import tuning
from hf_attn_scores.backends.triton.tuning import Tiling, Work

from .device import DEVICE
from .driver import launches, recording

DECODING, H100 = Work(64, 2, True, "plain"), tuning.CHIPS["sm_90"]


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "TABLE", tmp_path / "tilings.json")
    tuning.TABLE.write_text("{}")
    monkeypatch.setattr(tuning, "measured", tuning.measured.__wrapped__)
    monkeypatch.setattr(tuning, "tiling_for", tuning.tiling_for.__wrapped__)
    return tuning.TABLE


def test_a_sweep_passes_over_a_tiling_that_fails_and_the_kernels_read_its_winner(as_cuda, table, tmp_path, monkeypatch):
    def seconds(run):
        with launches() as kernels:
            run()
        return 1 / kernels[0].metadata.num_warps

    monkeypatch.setattr(gpu_tune, "_FEW_ROWS", [(16, 48, 4, 2), (16, 32, 8, 2)])  # 48 is no power of two
    monkeypatch.setattr(gpu_tune, "seconds_on_gpu", seconds)
    monkeypatch.setattr(gpu_tune, "agree", lambda *_: True)
    monkeypatch.setattr(gpu_tune, "_TOKENS", 64)
    report = Report("gpu-tune", tmp_path / "report")
    with recording():
        results = gpu_tune.sweep("forward", DECODING, torch.device(DEVICE), tmp_path / "lock", time.time() + 600)
    gpu_tune.take_results(report, "sm_90", DECODING.name("forward"), results)
    assert report.finish() == 0 and "(16, 48, 4, 2, False): CompilationError" in report.path.read_text()
    assert tuning.tiling_for("forward", H100, DECODING) == Tiling(16, 32, 8, 2)
    assert tuning.tiling_for("keep", H100, DECODING) == tuning.by_rule("keep", H100, DECODING)


@pytest.mark.parametrize(("outcome", "status"), [(0.99, 0), ("WRONG RESULTS", 1)])
def test_a_tiling_that_is_wrong_or_hardly_faster_is_not_written(table, tmp_path, outcome, status):
    report = Report("gpu-tune", tmp_path / "report")
    gpu_tune.take_results(report, "sm_90", "name", {Tiling(16, 64, 4, 3): 1.0, Tiling(16, 32, 4, 3): outcome})
    assert report.finish() == status and not json.loads(table.read_text()).get("sm_90")

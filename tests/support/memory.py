"""Peak memory of a function, measured in a fresh process."""

import concurrent.futures
import multiprocessing
import sys
from pathlib import Path

import pytest

MIB, GIB = 1 << 20, 1 << 30
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")


def _status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024


def peak():
    """Of the whole process, Python and torch included."""
    return _status("VmHWM")


def working_memory(function, *arguments):
    """How far the process grew while `function` ran."""
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    function(*arguments)
    return peak() - before


def in_a_fresh_process(function, *arguments):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()

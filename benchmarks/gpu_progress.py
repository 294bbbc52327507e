"""A pytest plug-in that prints each outcome at once. pytest keeps its tracebacks for an end that may not come."""

import os

import pytest


def _say(text: str) -> None:
    if "PYTEST_XDIST_WORKER" not in os.environ:  # the controller hears of every worker's tests
        print(text, flush=True)


def pytest_runtest_logstart(nodeid: str) -> None:
    _say(f"started {nodeid}")  # names the test that hangs, or that takes the process down


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.failed:
        _say(f"FAILED {report.nodeid}\n{report.longreprtext}\n")
    elif report.skipped:
        _say(f"skipped {report.nodeid}: {report.longrepr[2].removeprefix('Skipped: ')}")
    elif report.when == "call":
        _say(f"passed {report.nodeid} in {report.duration:.0f} s")


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        _say(f"FAILED to import {report.nodeid}\n{report.longreprtext}\n")


def pytest_report_teststatus(report: pytest.TestReport) -> tuple[str, str, str]:
    """Leaves out pytest's dots."""
    return report.outcome if report.when == "call" or not report.passed else "", "", ""

"""The one file that `make gpu-check` and `make gpu-tune` add to, for a user to attach to a bug report."""

import contextlib
import importlib.metadata
import os
import platform
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

_PACKAGES = ("torch", "triton", "transformers", "accelerate", "flash-attn", "flash-attn-4")


class Report:
    """Writes each line to the terminal and to the file at once, so that a killed run leaves all that it found."""

    def __init__(self, title: str, path: Path) -> None:
        self.path, self.failures = path, []
        installed = {each.name.replace("_", "-"): each for each in reversed(list(importlib.metadata.distributions()))}
        versions = ", ".join(f"{name} {installed[name].version}" for name in _PACKAGES if name in installed)
        self.say(
            f"\n# {title}, {time.ctime()}\n\n{platform.platform()}, Python {platform.python_version()}, {versions}"
        )
        if shutil.which("nvidia-smi"):
            query = ["nvidia-smi", "--query-gpu=name,compute_cap,memory.total,driver_version", "--format=csv"]
            self.say(subprocess.run(query, capture_output=True, text=True).stdout.strip())

    def say(self, text: str) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            print(text, file=file)
        print(text, flush=True)

    def step(self, name: str, arguments: Sequence[str], budget: float, **settings: str) -> None:
        """Runs Python for at most `budget` seconds, in a new process: after a GPU fault, a process cannot go on.

        `settings` are defaults for its environment.
        """
        self.say(f"\n## {name}\n")
        start, output = time.monotonic(), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
        command = [sys.executable, "-u", *arguments]
        with subprocess.Popen(command, env=settings | os.environ, start_new_session=True, **output) as process:
            timer = threading.Timer(budget, _kill_with_its_workers, [process])
            timer.start()
            try:
                for line in process.stdout:
                    self.say(line.rstrip("\n"))
                process.wait()
            finally:
                timer.cancel()
                _kill_with_its_workers(process)
        seconds, outcome = time.monotonic() - start, "done"
        if process.returncode:
            self.failures.append(name)
            outcome = "OUT OF TIME" if seconds >= budget else f"FAILED with status {process.returncode}"
        self.say(f"\n{name}: {outcome} after {seconds:.0f} s of {budget:.0f}")

    def finish(self) -> int:
        """Sums up, and returns the exit status."""
        outcome = f"Failed: {'; '.join(self.failures)}" if self.failures else "Nothing failed"
        self.say(f"\n{outcome}. The report is in {self.path}.")
        return int(bool(self.failures))


def _kill_with_its_workers(process: subprocess.Popen) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)

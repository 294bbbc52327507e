"""The one file that `make gpu-check` and `make gpu-tune` add to, for a user to attach to a bug report."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

_PACKAGES = ("torch", "triton", "transformers", "accelerate", "flash-attn", "flash-attn-4")
_SECONDS_FOR_LAST_WORDS = 2
_INTERRUPTED = "INTERRUPTED"


class Report:
    """Writes each line to the terminal and to the file at once, so that a killed run leaves all that it found."""

    def __init__(self, title: str, path: Path) -> None:
        self.path, self.failures = path, []
        try:
            path.open("a").close()
        except OSError as error:
            sys.exit(f"The report cannot be written to {path}: {error.strerror}. Name another file with --report.")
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
        process = subprocess.Popen([sys.executable, "-u", *arguments], env=settings | os.environ, **output)
        copier = threading.Thread(target=self._copy_lines, args=[process.stdout], daemon=True)
        copier.start()
        try:
            outcome = f"FAILED with status {status}" if (status := process.wait(budget)) else "done"
        except subprocess.TimeoutExpired:
            outcome = "OUT OF TIME (--patience gives it more)"
        except KeyboardInterrupt:
            outcome = _INTERRUPTED
        finally:
            process.kill()
        copier.join(_SECONDS_FOR_LAST_WORDS)  # a killed step's workers hold the pipe until they notice
        if outcome != "done":
            self.failures.append(name)
        self.say(f"\n{name}: {outcome} after {time.monotonic() - start:.0f} s of {budget:.0f}")
        if outcome == _INTERRUPTED:
            sys.exit(self.finish())

    def _copy_lines(self, output: TextIO) -> None:
        with output:
            for line in output:
                self.say(line.rstrip("\n"))

    def finish(self) -> int:
        """Sums up, and returns the exit status."""
        outcome = f"Failed: {'; '.join(self.failures)}" if self.failures else "Nothing failed"
        self.say(f"\n{outcome}. The report is in {self.path}.")
        return int(bool(self.failures))

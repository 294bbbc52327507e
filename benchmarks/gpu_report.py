"""The one file that `make gpu-check` and `make gpu-tune` add to, for a user to attach to a bug report."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
import time
from pathlib import Path

_PACKAGES = ("torch", "triton", "transformers", "accelerate", "flash-attn", "flash-attn-4")


class Report:
    """All that it is told goes to the terminal and to the file at once, so that an interrupted run leaves it too."""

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
        print(text, flush=True)
        with self.path.open("a", encoding="utf-8") as file:
            print(text, file=file)

    def step(self, name: str, *arguments: str, **settings: str) -> None:
        """Runs Python in a process of its own: after a fault on the GPU, a process cannot use it again."""
        self.say(f"\n## {name}\n")
        start, output = time.monotonic(), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
        with subprocess.Popen([sys.executable, "-u", *arguments], env=settings | os.environ, **output) as process:
            for line in process.stdout:
                self.say(line.rstrip("\n"))
        if process.returncode:
            self.failures.append(name)
        outcome = f"FAILED with status {process.returncode}" if process.returncode else "done"
        self.say(f"\n{name}: {outcome} after {time.monotonic() - start:.0f} s")

    def finish(self) -> int:
        """The exit status."""
        outcome = f"Failed: {'; '.join(self.failures)}" if self.failures else "Nothing failed"
        self.say(f"\n{outcome}. The report is in {self.path}.")
        return int(bool(self.failures))

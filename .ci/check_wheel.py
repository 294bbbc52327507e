"""Fails unless the installed package has every native library. setup.py goes on without one, and a release must not."""

import importlib.util
import runpy
import sys
from pathlib import Path

from setuptools import Extension

site = Path(importlib.util.find_spec("hf_attn_scores").origin).parents[1]
setup = runpy.run_path(str(Path(__file__).parents[1] / "setup.py"))
defined = (each for value in setup.values() for each in (value if isinstance(value, list) else [value]))
libraries = {f"{each.name.replace('.', '/')}.so" for each in defined if isinstance(each, Extension)}
if missing := sorted(name for name in libraries if not (site / name).exists()):
    sys.exit(f"The wheel lacks {', '.join(missing)}. The build's log has the compiler's error.")

import torch  # noqa: E402

import hf_attn_scores as hfa  # noqa: E402

q, k, v = torch.randn(3, 1, 2, 100, 64)
out, weights = hfa.attention(q, k, v, backend="cpu")
expected = (q @ k.mT / 8).softmax(-1)
torch.testing.assert_close((out, weights.dense()), (expected @ v, expected))
print(f"{site} has {len(libraries)} native libraries, and attention is right on the {weights.backend} kernel.")

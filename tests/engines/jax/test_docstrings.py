"""The public names that need JAX: their docstrings, their examples and their promised signatures."""

import json
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import hf_attn_scores as hfa

from ...support import interface
from ...support.docstrings import assert_has_its_sections
from ...support.pages import PAGES, ROOT
from ..docstrings import assert_example_runs

MODULES = ("hf_attn_scores.jax", "hf_attn_scores.jax.maxtext")
PROMISE = Path(__file__).with_name("interface.json")
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (hfa.jax, hfa.jax.maxtext)
    for name in module.__all__
    if name != "maxtext"
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_name_is_documented(name):
    assert f"::: {name}\n" in PAGES["docs/api.md"]
    assert_has_its_sections(PUBLIC[name], is_built_by_users=PUBLIC[name] is not hfa.jax.Factors)
    if PUBLIC[name] is not hfa.jax.maxtext.capture:  # which needs a model
        assert_example_runs(PUBLIC[name], jax=jax, jnp=jnp)


def test_the_interface_is_as_promised():
    actual = {path: entry for path, entry in interface.describe_modules(MODULES) if not path.endswith(".Factors")}
    assert interface.breaks(json.loads(PROMISE.read_text()), actual) == []


def test_jax_sinks(capsys):
    runpy.run_path(str(ROOT / "examples/jax_sinks.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    masses = [float(line.split()[-1]) for line in lines[1:]]
    assert "4 devices" in lines[0] and len(masses) == 8 and masses == sorted(masses) and masses[-1] > 0.5 > masses[0]

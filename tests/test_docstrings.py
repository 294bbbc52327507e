"""Every public name says what it is for, what it takes, gives and raises, and shows an example that runs."""

import doctest
import inspect
import re

import pytest
import torch

import hf_attn_scores as hfa

from .support.docstrings import RESULTS, assert_has_its_sections

NAMES = {name: getattr(hfa, name) for name in hfa.__all__} | RESULTS
# Their examples need the engines, so tests/engines runs them.
ENGINE_NAMES = {
    f"{engine}.{name}": getattr(getattr(hfa, engine), name)
    for engine in ("vllm", "llama_cpp")
    for name in getattr(hfa, engine).__all__
}
MEMBERS = {
    f"{name}.{attribute}": member
    for name, owner in NAMES.items()
    if inspect.isclass(owner)
    for attribute, member in vars(owner).items()
    if not attribute.startswith("_") and not any(hasattr(base, attribute) for base in owner.__bases__)
    if inspect.isfunction(member) or isinstance(member, property)
}
PUBLIC = NAMES | MEMBERS | ENGINE_NAMES


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_has_its_sections(name):
    assert_has_its_sections(PUBLIC[name], is_built_by_users=name not in RESULTS)


@pytest.fixture
def lent_model(model):
    """The one model, put back as it was if an example trained it."""
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    use_cache = model.config.use_cache
    yield model
    model.load_state_dict(weights)
    model.eval().zero_grad()
    model.config.use_cache = use_cache


@pytest.mark.parametrize("name", NAMES | MEMBERS)
def test_an_example_runs(name, request, tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = PUBLIC[name].__doc__
    model = request.getfixturevalue("lent_model" if re.search(r"\.(train|backward)\(", text) else "model")
    names = {"torch": torch, "hfa": hfa, "model": model, "tokenizer": tokenizer}
    examples, report = doctest.DocTestParser().get_doctest(text, names, name, None, 0), []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(examples, out=report.append).failed, "".join(report)

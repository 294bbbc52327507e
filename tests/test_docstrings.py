"""Every public name says what it is for, what it takes, gives and raises, and shows an example that runs."""

import doctest
import inspect
import re

import pytest
import torch

import hf_attn_scores as hfa
from hf_attn_scores.analysis.heads import HeadProfile, HeadScores
from hf_attn_scores.analysis.sampling import StepStatistics
from hf_attn_scores.analysis.tracing import AnswerToken, Source, Statement, Trace
from hf_attn_scores.viewer.explorer import Explorer

KINDS = (Trace, Statement, Source, AnswerToken, Explorer, HeadProfile, HeadScores, StepStatistics)
RESULTS = {each.__name__: each for each in KINDS}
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


def sections_of(thing):
    purpose, *rest = re.split(r"^([A-Z]\w+):$", inspect.cleandoc(thing.__doc__ or ""), flags=re.MULTILINE)
    return {"purpose": purpose.strip(), **dict(zip(rest[::2], rest[1::2]))}


def function_of(thing):
    """What a call of it runs, if that is ours."""
    if isinstance(thing, property):
        return thing.fget
    return vars(thing).get("__init__") if inspect.isclass(thing) else inspect.unwrap(thing)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_has_its_sections(name):
    assert_has_its_sections(PUBLIC[name], is_built_by_users=name not in RESULTS)


def assert_has_its_sections(thing, is_built_by_users):
    sections, function = sections_of(thing), function_of(thing)
    summary = sections["purpose"].partition("\n\n")[0]
    assert len(summary.split()) >= 4 and summary.endswith("."), "it must open with a sentence"
    assert isinstance(thing, property) or ">>> " in sections.get("Example", "")
    if function is None or not is_built_by_users:
        return
    signature = inspect.signature(function)
    described = re.findall(r"^    \**(\w+): \S", sections.get("Args", ""), re.MULTILINE)
    assert described == [each for each in signature.parameters if each != "self"]
    if inspect.isfunction(thing) and signature.return_annotation not in (None, "None"):
        assert "Returns" in sections or "Yields" in sections
    errors = re.findall(r"^    ([\w.]+): \S", sections.get("Raises", ""), re.MULTILINE)
    assert errors or not described, "whatever takes arguments can refuse them"
    raised = set(re.findall(r"\braise (\w+Error)", inspect.getsource(function)))
    if "OSError" in errors:
        raised -= {each.__name__ for each in OSError.__subclasses__()}
    assert raised <= set(errors)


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

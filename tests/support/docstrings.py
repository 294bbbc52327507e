"""What a public docstring must hold, and the classes that are public only as results."""

import inspect
import re

from hf_attn_scores.analysis.head_examples import Excerpt, HeadExample
from hf_attn_scores.analysis.heads import HeadProfile, HeadScores
from hf_attn_scores.analysis.sampling import StepStatistics
from hf_attn_scores.analysis.tracing import AnswerToken, Source, Statement, Trace
from hf_attn_scores.documents.document import Document
from hf_attn_scores.documents.images.pages import Pages
from hf_attn_scores.documents.images.tokens import ImageTokens
from hf_attn_scores.viewer.explorer import Explorer

KINDS = (
    Trace,
    Statement,
    Source,
    AnswerToken,
    Document,
    Pages,
    ImageTokens,
    Explorer,
    HeadProfile,
    HeadScores,
    HeadExample,
    Excerpt,
    StepStatistics,
)
RESULTS = {each.__name__: each for each in KINDS}


def sections_of(thing):
    purpose, *rest = re.split(r"^([A-Z]\w+):$", inspect.cleandoc(thing.__doc__ or ""), flags=re.MULTILINE)
    return {"purpose": purpose.strip(), **dict(zip(rest[::2], rest[1::2]))}


def function_of(thing):
    """What a call of it runs, if that is ours."""
    if isinstance(thing, property):
        return thing.fget
    return vars(thing).get("__init__") if inspect.isclass(thing) else inspect.unwrap(thing)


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

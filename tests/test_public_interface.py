"""What has been public stays as it was. Additions pass, and support/interface.py pins them."""

import argparse
import inspect

import pytest

import hf_attn_scores as hfa

from .support.interface import breaks, describe, describe_function, describe_parser, promises, resolved


def test_every_promise_is_kept():
    actual, made = describe(), promises()
    assert "0.1.0" in made
    assert [f"{name}: {each}" for name, promised in made.items() for each in breaks(promised, actual)] == []


@pytest.mark.parametrize(
    ("function", "is_compatible"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a, b=1, d=0, *, c=2: None, True),
        (lambda a, b=1, *, d=0, c=2, **options: None, True),
        (lambda a=0, b=1, *, c=2: None, True),
        (lambda a, *, c=2: None, False),
        (lambda x, b=1, *, c=2: None, False),
        (lambda a, d=0, b=1, *, c=2: None, False),
        (lambda a, c=2, b=1: None, False),
        (lambda a, b=3, *, c=2: None, False),
        (lambda a, b, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
    ],
)
def test_which_changes_of_a_signature_pass(function, is_compatible):
    before, after = (dict(describe_function("f", each, [])) for each in (lambda a, b=1, *, c=2: None, function))
    assert (breaks(before, after) == []) == is_compatible


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda parser: parser.add_argument("--new"), None),
        (lambda parser: parser.add_argument("--new", required=True), "c --new is new, and required"),
        (lambda parser: parser.add_argument("file"), "c argument 1 is new, and required"),
        (lambda parser: parser.set_defaults(limit=3), "c --limit was"),
        (lambda parser: parser._actions.pop(), "c --limit is gone"),
    ],
)
def test_which_changes_of_a_command_pass(change, complaint):
    parser = argparse.ArgumentParser()
    parser.add_argument("--limit", default=2)
    before = dict(describe_parser("c", parser))
    change(parser)
    found = breaks(before, dict(describe_parser("c", parser)))
    assert found[0].startswith(complaint) if complaint else not found


def test_changes_to_the_real_package_are_noticed(monkeypatch):
    profile = resolved(inspect.unwrap(hfa.profile_heads).__annotations__["return"], hfa.profile_heads)
    monkeypatch.delattr(profile, "plot")
    monkeypatch.setattr(hfa, "__all__", [name for name in hfa.__all__ if name != "stitch"])
    monkeypatch.setitem(inspect.unwrap(hfa.attention).__kwdefaults__, "causal", True)
    assert {each.split()[0] for each in breaks(promises()["0.1.0"], describe())} == {
        "hf_attn_scores.profile_heads().plot",
        "hf_attn_scores.stitch",
        "hf_attn_scores.attention",
    }

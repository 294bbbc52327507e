"""The two rules of maps/ that import-linter cannot check."""

import ast
from pathlib import Path

import pytest
import torch

import hf_attn_scores as hfa
from hf_attn_scores.maps.operations import rules

from ..support.twins import twins

PACKAGE = Path(hfa.__file__).parent
STATE = {*hfa.AttentionMap.__annotations__, "_held", "_layout"}


def test_a_function_cannot_be_given_a_second_rule():
    with pytest.raises(ValueError, match=r"already has a rule, in .*operations\.reductions"):
        rules.composes(torch.sum)(lambda function, a: a)


def test_a_map_has_no_state_that_its_class_does_not_declare():
    a = twins(requires_grad=True)[0]
    maps = [a, a[0], a.detach(), a.clone().mul_(2), a[..., :4]]
    a[0][0][-1].sum().backward()
    maps[2].numpy()
    assert {name for each in maps for name in vars(each)} <= STATE


def test_only_the_class_s_own_module_touches_a_map_s_state():
    found = {
        (str(file.relative_to(PACKAGE)), node.attr)
        for file in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in STATE and ast.unparse(node.value) != "self"
        if node.attr != "_make"  # named tuples have it too, and a decoding step sets it to spare a call
    }
    assert {file for file, _ in found} == {"maps/tensor.py"}

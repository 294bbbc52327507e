"""What tests share lives in tests/support, or in a plain module beside them."""

import ast
from pathlib import Path

import pytest

from .support.twins import assert_same

TESTS = Path(__file__).parent


def imported_modules(path):
    """The last part of each module's name. In ``from . import x`` and ``from tests.hf import x``, `x` may be one."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in (getattr(node, "module", None) or "", *(alias.name for alias in node.names)):
                yield name.rpartition(".")[2]


def test_nothing_imports_a_test_file_or_a_conftest():
    forbidden = {"conftest", *(path.stem for path in TESTS.rglob("test_*.py"))}
    files = [*TESTS.rglob("*.py"), *TESTS.parent.glob("benchmarks/*.py")]
    assert [(path, name) for path in files for name in imported_modules(path) if name in forbidden] == []


def test_a_helper_s_failed_assert_shows_its_values():
    with pytest.raises(AssertionError, match="1 == 2"):
        assert_same(1, 2)

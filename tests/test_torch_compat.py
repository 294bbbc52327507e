"""torch's private names are in one module, which says so by name when a release lacks one."""

import ast
import importlib.util
import operator
import re
import sys
from pathlib import Path

import pytest
import torch

from hf_attn_scores import torch_compat

PACKAGE = Path(torch_compat.__file__).parent


def fresh_copy():
    spec = importlib.util.spec_from_file_location("fresh_torch_compat", torch_compat.__file__)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def message_about(name):
    return rf"torch {re.escape(torch.__version__)} has no .*{re.escape(name)}.* torch 2\.10 to 2\.16"


@pytest.mark.parametrize(
    "path",
    [
        "_C._is_alias_of",
        "_C._functorch.get_unwrapped",
        "utils._pytree.tree_map_only",
        "autograd.forward_ad._current_level",
        "nn.modules.module._global_forward_hooks",
        "nn.Module._call_impl",
        "_dynamo.variables.functions._spec_cache",
    ],
)
def test_a_removed_name_is_reported_with_the_tested_versions(path):
    owner, _, name = path.rpartition(".")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ImportError, match=message_about(name)):
        patch.delattr(operator.attrgetter(owner)(torch), name)
        fresh_copy()


def test_a_removed_attribute_is_reported_too(monkeypatch):
    monkeypatch.setattr(torch, "UntypedStorage", type("UntypedStorage", (), {}))
    with pytest.raises(ImportError, match=message_about("UntypedStorage._cdata")):
        fresh_copy()


def test_a_removed_module_is_reported_too(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils._pytree", None)
    with pytest.raises(ImportError, match=message_about("torch.utils._pytree.tree_leaves")):
        fresh_copy()


def test_a_name_that_only_some_hardware_needs_is_reported_when_it_is_called(monkeypatch):
    monkeypatch.delattr(torch.cpu, "_init_amx")
    module = fresh_copy()
    with pytest.raises(ImportError, match=message_about("torch.cpu._init_amx")):
        module.init_amx()


def test_this_release_has_the_names_that_only_some_hardware_needs():
    assert [name for name, value in vars(torch_compat).items() if getattr(value, "__name__", "") == "<lambda>"] == []


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


TORCH_S_OBJECTS = (torch.Tensor, torch.UntypedStorage, torch.nn.Module(), torch.ops.aten.add.Tensor)
PRIVATE_ATTRIBUTES = {name for each in TORCH_S_OBJECTS for name in dir(each) if is_private(name)} | {"_is_replica"}


def private_names_in(source):
    """Private names that are reached from an import of torch, or that torch's tensors, modules and operators have."""
    nodes, from_torch = list(ast.walk(ast.parse(source))), {"aten"}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            for alias in node.names:
                path = (f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name).split(".")
                if path[0] == "torch":
                    from_torch.add(alias.asname or alias.name.partition(".")[0])
                    yield from filter(is_private, path)
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            root = re.match(r"\w*", ast.unparse(node))[0]
            if root in from_torch or (root != "self" and node.attr in PRIVATE_ATTRIBUTES):
                yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            owner, name = ast.unparse(node.args[0]), getattr(node.args[1], "value", None)
            if isinstance(name, str) and is_private(name) and owner.partition(".")[0] in from_torch:
                yield name
        elif isinstance(node, ast.Constant) and node.value in PRIVATE_ATTRIBUTES:
            yield node.value


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch.nn.modules.module import _global_forward_hooks",
        "import torch\ntorch.ops.aten._to_copy.default",
        "from torch.autograd import forward_ad as ad\nad._current_level",
        "import torch\ngetattr(torch.cpu, '_init_amx', None)",
        "tensor._version",
        "function._schema.arguments",
        "vars(module)['_forward_hooks']",
    ],
)
def test_the_search_finds_each_way_to_a_private_name(source):
    assert list(private_names_in(source))


def test_no_other_module_reaches_for_a_private_name():
    files = [file for file in PACKAGE.rglob("*.py") if file.name != "torch_compat.py"]
    found = {
        str(file.relative_to(PACKAGE)): names for file in files if (names := {*private_names_in(file.read_text())})
    }
    assert files and found == {}

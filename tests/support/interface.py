"""Describes the public interface, and finds what breaks a promised one.

Each file in tests/fixtures/interface is a promise. To make one from the package that Python imports, with only what the
others lack: ``python tests/support/interface.py NAME``.
"""

import argparse
import ast
import builtins
import collections.abc
import dataclasses
import importlib
import inspect
import json
import re
import sys
import textwrap
import typing
from pathlib import Path
from unittest import mock

import pytest

import hf_attn_scores as hfa

PACKAGE = Path(hfa.__file__).parent
PROMISES = Path(__file__).parents[1] / "fixtures/interface"
MODULES = ("hf_attn_scores", "hf_attn_scores.vllm", "hf_attn_scores.llama_cpp")
SERVERS_OWN = ("cachetools", "fastapi", "fastapi.responses", "vllm", "vllm.sampling_params")


def is_ours(kind):
    return kind.__module__.partition(".")[0] == PACKAGE.name


def parameters(function):
    """Each is its name, its kind, and its default if it has one."""
    return [
        [each.name, each.kind.name.lower()]
        + ([] if each.default is each.empty else [getattr(each.default, "__name__", repr(each.default))])
        for each in inspect.signature(function).parameters.values()
    ]


def resolved(annotation, owner):
    """Names that only type checkers import count as `object`."""
    if not isinstance(annotation, str | typing.ForwardRef):
        return annotation
    names = collections.defaultdict(lambda: object, vars(builtins) | vars(sys.modules[owner.__module__]))
    return eval(getattr(annotation, "__forward_arg__", annotation), {}, names)


def parts(annotation):
    yield annotation
    for each in annotation if isinstance(annotation, list) else typing.get_args(annotation):
        yield from parts(each)


def describe_contents(path, annotation, known):
    """A class that is not exported goes by the way to reach it, so it is free to move and to change its name."""
    for kind in parts(annotation):
        if inspect.isclass(kind) and is_ours(kind) and kind not in known:
            yield from describe_class(path, kind, [*known, kind])


def describe_function(path, function, known):
    yield path, {"parameters": parameters(function)}
    for name, annotation in inspect.unwrap(function).__annotations__.items():
        annotation = resolved(annotation, function)
        if name == "return":
            yield from describe_contents(f"{path}()", annotation, known)
        for callback in (each for each in parts(annotation) if typing.get_origin(each) is collections.abc.Callable):
            yield from describe_contents(f"{path}({name} is given)", typing.get_args(callback)[0], known)


def assigned_to_self(kind):
    if "__init__" not in vars(kind) or dataclasses.is_dataclass(kind):
        return []
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind.__init__))))
    stores = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return [node.attr for node in stores if ast.unparse(node.value) == "self"]


def describe_class(path, kind, known):
    foreign = [base for base in kind.__mro__ if not is_ours(base)]
    for base in foreign[:-1]:
        if base is foreign[0] or base.__module__ in ("builtins", "collections.abc"):
            yield f"{path} is a {base.__name__}", {}
    if hasattr(kind, "_fields"):
        yield f"{path} unpacks", {"fields": list(kind._fields)}
    for base in vars(kind).get("__orig_bases__", ()):
        yield from describe_contents(f"{path}[]", list(typing.get_args(base)), known)
    for owner in filter(is_ours, reversed(kind.__mro__)):
        annotations = inspect.get_annotations(owner)
        for name in dict.fromkeys([*vars(owner), *annotations, *assigned_to_self(owner)]):
            is_public = not name.startswith("_") or name in ("__call__", "_repr_html_")
            if not is_public or any(name in vars(base) for base in foreign):
                continue
            if inspect.isroutine(member := getattr(kind, name, None)):
                yield from describe_function(f"{path}.{name}", member, known)
            else:
                yield f"{path}.{name}", {}
                yield from describe_contents(f"{path}.{name}", resolved(annotations.get(name), owner), known)


def describe_modules(names=MODULES):
    modules = map(importlib.import_module, names)
    exported = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    known = list(exported.values())
    for path, value in exported.items():
        if inspect.isclass(value):
            yield from describe_class(path, value, known)
            if inspect.isfunction(value.__init__):
                yield from describe_function(path, value.__init__, known)
        elif callable(value):
            yield from describe_function(path, value, known)
        else:
            yield path, {}


def entry_point(name):
    project = (PACKAGE.parent / "pyproject.toml").read_text()
    module, attribute = re.search(rf'^{name} = "([\w.]+):(\w+)"', project, re.MULTILINE).groups()
    return getattr(importlib.import_module(module), attribute)


def describe_parser(path, parser):
    yield path, {}
    for place, action in enumerate(parser._get_positional_actions(), 1):
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                yield from describe_parser(f"{path} {name}", command)
        else:
            yield f"{path} argument {place}", {"required": action.required, "default": repr(action.default)}
    for action in parser._get_optional_actions():
        for flag in action.option_strings:
            yield (
                f"{path} {flag}",
                {"required": action.required, "default": repr(action.default), "nargs": action.nargs},
            )
            yield from ((f"{path} {flag} {choice}", {}) for choice in action.choices or ())


def describe_command():
    stop = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with stop as parse_args, pytest.raises(SystemExit):
        entry_point("hf-attn-scores")([])
    return describe_parser("hf-attn-scores", parse_args.call_args.args[0])


def describe_server():
    app = mock.Mock()
    stand_ins = {name: mock.MagicMock() for name in SERVERS_OWN}
    with mock.patch.dict(vars(hfa.vllm)), mock.patch.dict(sys.modules, stand_ins):
        entry_point("hf_attn_scores")().attach_router(app)
        for route, registered in zip(app.get.call_args_list, app.get.return_value.call_args_list, strict=True):
            path, handler = f"GET {route.args[0]}", registered.args[0]
            yield path, {"parameters": parameters(handler)}
            for name in inspect.signature(handler).parameters:
                choices = typing.get_args(resolved(handler.__annotations__[name], handler))
                yield from ((f"{path} {name}={choice}", {}) for choice in choices if isinstance(choice, str))
        served = [module for name, module in sys.modules.items() if name.startswith("hf_attn_scores.vllm.")]
    for value in (value for module in served for name, value in vars(module).items() if name.isupper()):
        for text in value if isinstance(value, dict | tuple) else [value]:
            text = text.decode() if isinstance(text, bytes) else text
            if isinstance(text, str) and re.fullmatch(r"output_attentions|attention_\w+|x-attention-[\w-]+", text):
                yield f"vllm serve: {text}", {}


def describe_variables():
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Constant) and re.fullmatch(r"HF_ATTN_SCORES_[A-Z_]+", str(node.value)):
                yield f"${node.value}", {}


def describe():
    return dict([*describe_modules(), *describe_command(), *describe_server(), *describe_variables()])


def accepts_the_same_calls(old, new):
    def by_place(listed):
        return [each for each in listed if each[1].startswith("positional")]

    new = [each[:2] if each[:2] in old else each for each in new]  # what was required may gain a default
    added = [each for each in new if each not in old]
    return (
        [each for each in new if each in old] == old
        and by_place(new)[: len(by_place(old))] == by_place(old)
        and all(len(each) == 3 or each[1].startswith("var_") for each in added)
        and not (by_place(added) and any(each[1] == "var_positional" for each in old))
    )


def breaks(promised, actual):
    found = [f"{path} is gone" for path in promised if path not in actual]
    for path, new in actual.items():
        if (old := promised.get(path)) is None:
            command = re.sub(r" (-\S+|argument \d+)$", "", path)
            if new.get("required") and f"{command} --help" in promised:
                found.append(f"{path} is new, and required")
        elif old != new and not (
            "parameters" in old.keys() & new.keys() and accepts_the_same_calls(old["parameters"], new["parameters"])
        ):
            found.append(f"{path} was {old}, and is {new}")
    return found


def promises():
    return {path.stem: json.loads(path.read_text()) for path in sorted(PROMISES.glob("*.json"))}


if __name__ == "__main__":
    others = [promised for name, promised in promises().items() if name != sys.argv[1]]
    fresh = [item for item in sorted(describe().items()) if not any(item in each.items() for each in others)]
    lines = ",\n".join(f"{json.dumps(path)}: {json.dumps(entry)}" for path, entry in fresh)
    (PROMISES / f"{sys.argv[1]}.json").write_text(f"{{\n{lines}\n}}\n")

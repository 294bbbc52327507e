"""The only file that touches Transformers' private names. tests/hf/test_compat.py has a canary for each."""

from __future__ import annotations

import contextlib
import dis
import functools
import importlib
import inspect
import itertools
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import transformers

from ..torch_compat import traced_signatures

NAME = "flash_scores"
_PAGED_NAME = f"paged|{NAME}"  # what continuous batching asks for in older releases
# A model that does not know our name gets this. It equals "eager" but is another object, so that a stock model to which
# it is passed on can tell that the user asked for ours. A subclass of str would stop Dynamo.
STAND_IN = "EAGER".lower()
TESTED_VERSIONS = "5.17.0 to 5.27.1"

Function = Callable[..., Any]


def find(module: str, path: str) -> Any:
    try:
        return operator.attrgetter(path)(importlib.import_module(f"transformers.{module}"))
    except (ModuleNotFoundError, AttributeError) as error:
        if isinstance(error, ModuleNotFoundError) and not (error.name or "").startswith("transformers"):
            raise
        raise unsupported_release(f"has no {module}.{path}") from error


def unsupported_release(problem: str) -> ImportError:
    return ImportError(
        f"transformers {transformers.__version__} {problem}, which hf_attn_scores relies on. It is tested with "
        f"transformers {TESTED_VERSIONS}: install one of those, or upgrade hf_attn_scores."
    )


_COLLECTOR = find("utils.output_capturing", "_active_collector")
COLLECTING_CALL = find("utils.output_capturing", "capture_outputs")(lambda model: None).__code__
GENERATE = inspect.unwrap(find("generation.utils", "GenerationMixin.generate")).__code__
PREFILL = inspect.unwrap(find("generation.utils", "GenerationMixin._prefill")).__code__
DEFAULT_GENERATION_OPTIONS = find("generation.configuration_utils", "GenerationConfig._get_default_generation_params")()


def implementation_of(owner: Any) -> str | None:
    """The name of the attention that a model, or one of its modules, runs."""
    return getattr(getattr(owner, "config", None), "_attn_implementation", None)


def has_chosen_us(config: Any) -> bool:
    name = getattr(config, "_attn_implementation", None)
    return name is STAND_IN or name == NAME


def give_stand_in(config: Any) -> None:
    config._attn_implementation_internal = STAND_IN


def is_collecting_attentions() -> bool | None:
    """Whether the running model gathers attentions through Transformers' collector. None if it has no collector."""
    collected = _COLLECTOR.get()
    return None if collected is None else bool(collected) and any("attention" in key for key in collected)


class Generation(NamedTuple):
    """A running `generate`."""

    model: Any
    config: Any  # a copy that this run alone has
    prompts: int
    prompt_length: int | None  # in the decoder, with what a cache held at the start. None while the encoder runs
    reads_prompt_at_once: bool  # in one pass with no guessed tokens, and then a token at each pass


def generation_in(generate: types.FrameType) -> Generation | None:
    """None if this `generate` has handed its arguments to a `custom_generate` from a folder or the Hub."""
    names = generate.f_locals
    if "inputs_tensor" not in names:
        return None
    model, config, inputs = names["self"], names["generation_config"], names["inputs_tensor"]
    length, has_encoder = names.get("input_ids_length"), model.config.is_encoder_decoder
    if names["model_input_name"] == "inputs_embeds" and not has_encoder:
        length = inputs.shape[1]
    # After a cache, `generate` takes the new tokens alone if the mask covers all of them.
    mask = names["kwargs"].get("decoder_attention_mask" if has_encoder else "attention_mask")
    if length is not None and mask is not None:
        length = max(length, mask.shape[-1])
    is_plain = names["generation_mode"] != "assisted_generation" and names["custom_generate"] is None
    return Generation(model, config, len(inputs), length, is_plain and config.prefill_chunk_size is None)


def _redirect(function: Any, replacement: Function) -> None:
    """Makes `function` call ``replacement(original, ...)``, for every module and class that already holds it."""

    def trampoline(*args: Any, _replacement: Function, _original: Function, **kwargs: Any) -> Any:
        return _replacement(_original, *args, **kwargs)

    if not isinstance(function, types.FunctionType) or function.__closure__:
        raise unsupported_release(f"no longer has {getattr(function, '__name__', function)} as a plain function")
    original = types.FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    function.__dict__["__signature__"] = inspect.signature(function)
    function.__code__, function.__defaults__ = trampoline.__code__, None
    function.__kwdefaults__ = {"_replacement": replacement, "_original": original}
    # Dynamo remembers the signature of every function that it has traced.
    traced_signatures.pop(function, None)


def _is_flash_attention(
    original: Function, config: Any = None, requested_attention_implementation: Any = None, *args: Any, **kwargs: Any
) -> bool:
    name = requested_attention_implementation if config is None else config._attn_implementation
    return name not in (NAME, _PAGED_NAME) and original(config, requested_attention_implementation, *args, **kwargs)


def _set_output_attentions(original: Function, config: Any, value: bool) -> None:
    if getattr(config, "_attn_implementation", None) == NAME:
        config._output_attentions = value
    else:
        original(config, value)


def _validate_output_attentions(original: Function, config: Any) -> None:
    if config._attn_implementation != NAME:
        original(config)


def accept_our_name() -> None:
    """Stops Transformers from taking our name for flash-attn's, and from letting only eager return attentions."""
    _redirect(find("utils.generic", "is_flash_attention_requested"), _is_flash_attention)
    _redirect(find("configuration_utils", "PreTrainedConfig.output_attentions.fset"), _set_output_attentions)
    _redirect(find("configuration_utils", "PreTrainedConfig.validate_output_attentions"), _validate_output_attentions)


def intercept_choice(choose: Callable[[Any, str], str]) -> None:
    """Lets `choose(model, name)` decide what a model runs whenever it is given our name or `STAND_IN`."""

    def replacement(original: Function, model: Any, requested_attention: Any, *args: Any, **kwargs: Any) -> str:
        if requested_attention == _PAGED_NAME:
            raise ValueError(f"{NAME} is not supported for continuous batching. Use generate on a padded batch.")
        if requested_attention == NAME or requested_attention is STAND_IN:
            requested_attention = choose(model, requested_attention)
        return original(model, requested_attention, *args, **kwargs)

    _redirect(find("modeling_utils", "PreTrainedModel.get_correct_attn_implementation"), replacement)


def intercept_requests(requested: Callable[[Any, Any], Any], assigned: Callable[[Any, Any], Any]) -> None:
    """Lets ``requested(model, name)`` and ``assigned(config, name)`` replace an implementation's name."""

    def choose(original: Function, model: Any, requested_attention: Any, *args: Any, **kwargs: Any) -> str:
        return original(model, requested(model, requested_attention), *args, **kwargs)

    def assign(original: Function, config: Any, value: Any) -> None:
        original(config, assigned(config, value))

    _redirect(find("modeling_utils", "PreTrainedModel.get_correct_attn_implementation"), choose)
    _redirect(find("configuration_utils", "PreTrainedConfig._attn_implementation.fset"), assign)


def guard_changes_of_implementation(check: Callable[[], None]) -> None:
    """Undoes any change of attention after which `check()` raises a ValueError."""

    def change(original: Function, owner: Any, *args: Any, **kwargs: Any) -> None:
        parts = owner.modules() if isinstance(owner, torch.nn.Module) else ()
        configs = _with_sub_configs([owner, *(vars(part).get("config") for part in parts)])
        before = [(config, vars(config).get("_attn_implementation_internal")) for config in configs]
        try:
            original(owner, *args, **kwargs)
            check()
        except ValueError:
            for config, name in before:
                config._attn_implementation_internal = name
            raise

    _redirect(find("modeling_utils", "PreTrainedModel.set_attn_implementation"), change)
    _redirect(find("configuration_utils", "PreTrainedConfig._attn_implementation.fset"), change)


def _with_sub_configs(values: Iterable[Any]) -> list[Any]:
    configs = {id(value): value for value in values if isinstance(value, transformers.PreTrainedConfig)}.values()
    return [each for config in configs for each in (config, *_with_sub_configs(vars(config).values()))]


def intercept_decoding(decode: Function) -> None:
    """Has ``decode(original, model, ...)`` run the loop of greedy search and sampling. A keyword has the cache."""
    _redirect(find("generation.utils", "GenerationMixin._sample"), decode)


def runs_our_attention(model: Any) -> bool:
    """Whether this model, or one of its towers, runs flash_scores."""
    return any(config._attn_implementation == NAME for config in _with_sub_configs([model.config]))


def forget_positions_after_images(model: Any) -> None:
    """Qwen-VL keeps its last prompt's shift of positions, and would apply it to any later call that has a cache."""
    if getattr(model.base_model, "rope_deltas", None) is not None:
        model.base_model.rope_deltas = None


@contextlib.contextmanager
def keeping_positions_after_images(model: Any) -> Iterator[None]:
    """Puts that shift back after a block, for a cache that the user is still decoding from."""
    owner = model.base_model
    with contextlib.ExitStack() as stack:
        if hasattr(owner, "rope_deltas"):
            stack.callback(setattr, owner, "rope_deltas", owner.rope_deltas)
        yield


def was_passed_in(cache: Any) -> bool:
    """Whether the caller of `generate` passed this cache in."""
    return getattr(cache, "_is_user_defined", False)


def only_appends(cache_layer: Any) -> bool:
    """Whether this layer's `update` is DynamicLayer's, and neither that nor `get_seq_length` has been patched."""
    functions = [getattr(getattr(cache_layer, name, None), "__func__", None) for name in ("update", "get_seq_length")]
    are_stock = all(getattr(each, "__globals__", None) is vars(transformers.cache_utils) for each in functions)
    return are_stock and functions[0] is transformers.DynamicLayer.update


def ignore_changes_of_implementation(config_class: type, when: Callable[[], bool]) -> None:
    inherited = find("configuration_utils", "PreTrainedConfig._attn_implementation")

    def set_unless_pinned(config: Any, value: Any) -> None:
        if not (when() and getattr(config, "_attn_implementation", None) == NAME):
            inherited.fset(config, value)

    config_class._attn_implementation = property(inherited.fget, set_unless_pinned)  # type: ignore[attr-defined]


def calling_callback_handler() -> Any:
    """The Trainer's list of callbacks, which a callback is not given."""
    handler_class, frame = find("trainer_callback", "CallbackHandler"), inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), handler_class):
        frame = frame.f_back
    if frame is None:
        raise unsupported_release("did not call the callback from a CallbackHandler")
    return frame.f_locals["self"]


def intercept_joining_of_batches(join: Function) -> None:
    """Has `join(original, first, second, padding_index)` run when Trainer gathers the outputs of two batches."""
    _redirect(find("trainer_pt_utils", "torch_pad_and_concatenate"), join)


def routes_attention(function: Any) -> bool:
    """Whether this method looks its attention function up in AttentionInterface."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or "ALL_ATTENTION_FUNCTIONS" not in code.co_names:
        return False
    # The interface has no attribute for any name, so a layer that asks for one always runs eager.
    names = [each.argval for each in dis.get_instructions(code)]
    return ("getattr", "ALL_ATTENTION_FUNCTIONS") not in itertools.pairwise(names)


def is_stock(module_name: str) -> bool:
    """Whether the Python module of that name is part of transformers."""
    return module_name.startswith("transformers.")


@functools.cache
def _class_routes_attention(module_class: Any) -> bool:
    methods = (value for base in module_class.__mro__ for value in vars(base).values() if inspect.isfunction(value))
    return not issubclass(module_class, transformers.PreTrainedModel) and any(map(routes_attention, methods))


def class_routes_attention(module_class: type) -> bool:
    """Whether such a module looks its attention function up in AttentionInterface."""
    return _class_routes_attention(module_class)  # mypy does not take a module's class for a cache's key


def file_routes_attention(file: types.ModuleType) -> bool:
    return hasattr(file, "ALL_ATTENTION_FUNCTIONS")


def attention_class_tables(file: types.ModuleType) -> list[dict[str, type]]:
    """A model file's tables of a class for each implementation, which is the older way to choose one."""
    return [table for name, table in vars(file).items() if name.endswith("ATTENTION_CLASSES") and "eager" in table]


# The functions of masking_utils that make a mask closure, and what each captures. None marks a closure itself.
MASK_KINDS: dict[str, tuple[str, ...] | None] = {
    "causal_mask_function": None,
    "bidirectional_mask_function": None,
    "and_masks": ("mask_functions",),
    "or_masks": ("mask_functions",),
    "sliding_window_overlay": ("sliding_window",),
    "sliding_window_bidirectional_overlay": ("sliding_window",),
    "chunked_overlay": ("chunk_size", "left_padding"),
    "blockwise_overlay": ("block_sequence_ids",),
    "packed_sequence_mask_function": ("packed_sequence_mask",),
    "remap_positions_for_packed_sequence": ("mask_function", "position_ids"),
}


def mask_maker(kind: str) -> Function | None:
    return getattr(importlib.import_module("transformers.masking_utils"), kind, None)


def _closure_codes() -> list[tuple[types.CodeType, str]]:
    codes = []
    for kind, captured in MASK_KINDS.items():
        if (code := getattr(mask_maker(kind), "__code__", None)) is not None:
            inner = [code] if captured is None else [each for each in code.co_consts if inspect.iscode(each)]
            codes += [(each, kind) for each in inner if each.co_freevars == (captured or ())]
    return codes


_CLOSURE_CODES = _closure_codes()


def label_compiled_masks() -> None:
    """Has each maker of a mask closure note what it captured while Dynamo traces, since Dynamo cannot read that."""

    def labelling(names: tuple[str, ...]) -> Function:
        def make(original: Function, *args: Any, **kwargs: Any) -> Function:
            closure = original(*args, **kwargs)
            if torch.compiler.is_compiling():
                by_name = [kwargs[name] for name in names if name in kwargs]
                closure.captured = [args] if names == ("mask_functions",) else [*args, *by_name]
            return closure

        return make

    for _, kind in _CLOSURE_CODES:
        if names := MASK_KINDS[kind]:
            _redirect(mask_maker(kind), labelling(names))


def recognise_mask(function: Function) -> tuple[str | None, list[Any]]:
    """Which of MASK_KINDS made this closure, if any did, and the values that it captured."""
    if isinstance(function, types.FunctionType):
        for code, kind in _CLOSURE_CODES:
            if function.__code__ is not code:
                continue
            if MASK_KINDS[kind] is None:
                return kind, []
            # Under torch 2.10, hasattr does not see an attribute that was set within the graph.
            if torch.compiler.is_compiling() and (captured := getattr(function, "captured", None)) is not None:
                return kind, captured
            return kind, [cell.cell_contents for cell in function.__closure__ or ()]
    return None, []

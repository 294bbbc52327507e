"""The only file that touches torch's private names. Each is checked here, so that a rename is reported by name.

Most are torch's own objects under another name, so they cost nothing to use and torch.compile still recognises them.
"""

from __future__ import annotations

import importlib
import inspect
import operator
from collections.abc import Callable, Iterable
from types import FrameType, GeneratorType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

TESTED_VERSIONS = "2.10 to 2.16"


def _unsupported_release(name: str) -> ImportError:
    return ImportError(
        f"torch {torch.__version__} has no {name}, which hf_attn_scores relies on. It is tested with "
        f"torch {TESTED_VERSIONS}: install one of those, or upgrade hf_attn_scores."
    )


def _find(module: str, path: str) -> Any:
    try:
        return operator.attrgetter(path)(importlib.import_module(module))
    except (ModuleNotFoundError, AttributeError) as error:
        if isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] != "torch":
            raise
        raise _unsupported_release(f"{module}.{path}") from error


def _find_optional_function(module: str, path: str) -> Any:
    """A function that only some hardware needs. If it is missing, the error waits until it is called."""
    try:
        return _find(module, path)
    except ImportError:
        return lambda *args, **kwargs: _find(module, path)(*args, **kwargs)


def _reader(example: object, name: str) -> Callable[[Any], Any]:
    """Reads the attribute `name` of objects like `example`, which may be their class."""
    if not hasattr(example, name):
        raise _unsupported_release(f"{(example if isinstance(example, type) else type(example)).__name__}.{name}")
    return operator.attrgetter(name)


# Containers
tree_leaves = _find("torch.utils._pytree", "tree_leaves")
tree_map = _find("torch.utils._pytree", "tree_map")
tree_map_only = _find("torch.utils._pytree", "tree_map_only")

# Tensors and their memory
version_of = _reader(Tensor, "_version")
base_of = _reader(Tensor, "_base")
is_view = _find("torch", "Tensor._is_view")
share_memory = _find("torch", "_C._is_alias_of")
storage_handle = _reader(torch.UntypedStorage, "_cdata")
storage_use_count = _find("torch", "_C._storage_Use_Count")
lazy_clone = _find("torch", "_lazy_clone")
is_copy_on_write = _find("torch", "_C._is_cow_tensor")
assert_async = _find("torch", "_assert_async")

# Subclasses of Tensor
make_wrapper_subclass = _find("torch", "Tensor._make_wrapper_subclass")
forbid_data_pointer = _find("torch", "_C._set_throw_on_mutable_data_ptr")
disabled_torch_function = _find("torch", "_C._disabled_torch_function_impl")
DisableTorchFunction = _find("torch", "_C.DisableTorchFunction")
DisableTorchFunctionSubclass = _find("torch", "_C.DisableTorchFunctionSubclass")

# Torch function modes
function_modes = _find("torch.overrides", "_get_current_function_mode_stack")
without_innermost_mode = _find("torch.overrides", "_pop_mode_temporarily")

# Operators
schema_of = _reader(torch.ops.aten.add.Tensor, "_schema")
operator_name = _reader(torch.ops.aten.add.Tensor, "_opname")
to_copy = _find("torch", "ops.aten._to_copy.default")
has_compatible_shallow_copy_type = _find("torch", "ops.aten._has_compatible_shallow_copy_type.default")
has_kernel = _find("torch", "_C._dispatch_has_kernel_for_dispatch_key")
decomposition_table = _find("torch._decomp", "decomposition_table")
TorchDispatchMode = _find("torch.utils._python_dispatch", "TorchDispatchMode")
kernel_runner_of = _reader(torch.ops.aten.add.Tensor, "_op_dk")  # it takes a dispatch key, then the arguments

# Autograd
backward_hooks_of = _reader(Tensor, "_backward_hooks")
current_graph_task_id = _find("torch", "_C._current_graph_task_id")
is_keeping_graph = _find("torch", "_C._autograd._get_current_graph_task_keep_graph")
will_execute = _find("torch", "_C._will_engine_execute_node")
is_forward_grad_enabled = _find("torch", "_C._is_fwd_grad_enabled")
BackwardHookNode = _find("torch.nn.modules._functions", "BackwardHookFunction._backward_cls")

# Checkpoints of the kind that is not reentrant
_CheckpointFrame = _find("torch.utils.checkpoint", "_CheckpointFrame")
_CHECKPOINT_FILE = _CheckpointFrame.__init__.__code__.co_filename
_saved_tensors_hooks = _find("torch", "_C._autograd._top_saved_tensors_default_hooks")


def _checkpoint_among(values: Iterable[Any]) -> Any:
    return next((value for value in values if type(value) is _CheckpointFrame), None)


def checkpoint_in(frame: FrameType) -> tuple[Any, bool] | None:
    """The checkpoint that this frame runs, if any, and whether it is being recomputed."""
    if frame.f_code.co_filename != _CHECKPOINT_FILE:
        return None
    values = list(frame.f_locals.values())
    if (recomputed := _checkpoint_among(values)) is not None:
        return recomputed, True
    paused = (each.gi_frame for each in values if type(each) is GeneratorType)  # around the forward pass
    running = _checkpoint_among(value for each in paused if each for value in each.f_locals.values())
    return None if running is None else (running, False)


def checkpoint_that_is_saving() -> Any:
    """The checkpoint that takes the tensors which autograd saves at present, if any does."""
    pack = (_saved_tensors_hooks(True) or (None,))[0]
    is_torchs = getattr(getattr(pack, "__code__", None), "co_filename", None) == _CHECKPOINT_FILE
    return _checkpoint_among(cell.cell_contents for cell in pack.__closure__ or ()) if pack and is_torchs else None


# Transforms and tracers
is_tracing = _find("torch", "_C._is_tracing")
is_batched = _find("torch", "_C._functorch.is_batchedtensor")
is_legacy_batched = _find("torch", "_C._functorch.is_legacy_batchedtensor")
is_grad_tracking = _find("torch", "_C._functorch.is_gradtrackingtensor")
is_wrapped = _find("torch", "_C._functorch.is_functorch_wrapped_tensor")
get_unwrapped = _find("torch", "_C._functorch.get_unwrapped")
interpreter_stack = _find("torch", "_C._functorch.get_interpreter_stack")
GRAD_TRANSFORM = _find("torch", "_C._functorch.TransformType.Grad")
_are_transforms_active = _find("torch", "_C._are_functorch_transforms_active")
_find("torch.autograd.forward_ad", "_current_level")


def is_in_dual_level() -> bool:
    """Whether forward-mode differentiation is at work."""
    return forward_ad._current_level >= 0


def is_transforming() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return forward_ad._current_level >= 0 or _are_transforms_active()


# Dynamo
traced_signatures = _find("torch._dynamo.variables.functions", "_spec_cache")
_current_translator = _find("torch._dynamo.symbolic_convert", "InstructionTranslator.current_tx")


@torch.compiler.assume_constant_result
def must_stay_in_one_graph() -> bool:
    """Whether the function that Dynamo is tracing was compiled with fullgraph=True."""
    translator = _current_translator()
    return _reader(translator, "one_graph")(translator)


# Modules
global_forward_hooks = _find("torch.nn.modules.module", "_global_forward_hooks")
_reader(nn.Module(), "_forward_hooks")
_reader(nn.Module(), "_modules")
_reader(nn.Module(), "_backward_hooks")
_reader(nn.Module(), "_is_full_backward_hook")


def submodule_at(model: nn.Module | None, steps: Iterable[str]) -> nn.Module | None:
    """`get_submodule`, at a tenth of its cost, and None where there is none."""
    for step in steps:
        model = None if model is None else model._modules.get(step)
    return model


CALL_OVERRIDE = "_compiled_call_impl"  # what `module(...)` runs if it is set. Copies and pickles leave it out
_reader(nn.Module, "_call_impl")
_reader(nn.Module, CALL_OVERRIDE)
REPLICATE = _find("torch", "nn.Module._replicate_for_data_parallel").__name__
OptimizedModule = _find("torch._dynamo.eval_frame", "OptimizedModule")


def call_of(module: nn.Module) -> Callable[..., Any]:
    """What runs a module's hooks and its `forward`, past any override."""
    return module._call_impl


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside torch.compile's wrapper, or `module` itself."""
    return module._modules["_orig_mod"] if isinstance(module, OptimizedModule) else module


def has_legacy_backward_hooks(module: nn.Module) -> bool:
    """Whether a module has hooks from `register_backward_hook`, which torch puts on its output's last operation."""
    return bool(module._backward_hooks) and not module._is_full_backward_hook


def forward_hooks_of(module: nn.Module) -> dict[int, Any]:
    # Dynamo guards on the hooks only if they are reached through vars(). Unguarded, layers would share one graph.
    return vars(module)["_forward_hooks"]


def _call_with_hooks() -> Any:
    """The code of the part of Module.__call__ that runs only for a module that has hooks."""
    for constant in _find("torch", "nn.Module._call_impl.__code__").co_consts:
        if inspect.iscode(constant) and constant.co_name == "inner":
            return constant
    raise _unsupported_release("function `inner` in torch.nn.Module._call_impl")


CALL_WITH_HOOKS = _call_with_hooks()

# DataParallel
Gather = _find("torch.nn.parallel._functions", "Gather")
Scatter = _find("torch.nn.parallel._functions", "Scatter")


def is_replica(module: nn.Module) -> bool:
    """Whether DataParallel made this module, as a copy of another."""
    return "_is_replica" in vars(module)


def identity_of(module: nn.Module) -> int:
    """A number that a module has in common with its replicas, which are shallow copies."""
    return id(forward_hooks_of(module))


def _check_replicas() -> None:
    module = nn.Module()
    replica = _find("torch", "nn.Module._replicate_for_data_parallel")(module)
    _reader(replica, "_is_replica")
    if identity_of(replica) != identity_of(module):
        raise _unsupported_release("Module._forward_hooks that replicas share")


_check_replicas()

# The backends
EXTENSION_FILE = _find("torch", "_C.__file__")
fused_sdp_choice = _find_optional_function("torch", "_fused_sdp_choice")
efficient_attention_forward = _find_optional_function("torch", "ops.aten._efficient_attention_forward")
flash_attention = _find_optional_function("torch", "ops.aten._scaled_dot_product_flash_attention")
flash_attention_for_cpu = _find_optional_function("torch", "ops.aten._scaled_dot_product_flash_attention_for_cpu")
cudnn_attention = _find_optional_function("torch", "ops.aten._scaled_dot_product_cudnn_attention")
is_amx_tile_supported = _find_optional_function("torch", "cpu._is_amx_tile_supported")
is_amx_fp16_supported = _find_optional_function("torch", "cpu._is_amx_fp16_supported")
init_amx = _find_optional_function("torch", "cpu._init_amx")

"""Whatever can read a layer's weights under eager gets the map, though attentions were not asked for."""

import contextlib
import functools

import accelerate.hooks
import pytest
import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_attn_scores.attention.keys.holding import Holding
from hf_attn_scores.hf import forward

from ..support.models import assert_same_maps, batch, pair, small
from ..support.oracle import assert_close


def spying(function, seen):
    @functools.wraps(function)
    def spy(*args, **kwargs):
        output = function(*args, **kwargs)
        seen.append(output[1])
        return output

    return spy


def hook(layer, seen, patch):
    layer.self_attn.register_forward_hook(lambda module, args, output: seen.append(output[1]))


def global_hook(layer, seen, patch):
    attention = layer.self_attn
    return torch.nn.modules.module.register_module_forward_hook(
        lambda module, args, output: seen.append(output[1]) if module is attention else None
    )


def wrapped_forward(layer, seen, patch):
    layer.self_attn.forward = spying(layer.self_attn.forward, seen)


def wrapped_class(layer, seen, patch):
    patch.setattr(type(layer.self_attn), "forward", spying(type(layer.self_attn).forward, seen))


def subclass(layer, seen, patch):
    class Spy(type(layer.self_attn)):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            seen.append(output[1])
            return output

    layer.self_attn.__class__ = Spy


def enclosing_module(layer, seen, patch):
    outer = torch.nn.ModuleList([layer.self_attn])
    outer.forward = spying(layer.self_attn.__call__, seen)
    layer.self_attn = outer


def accelerate_hook(layer, seen, patch):
    class Spy(accelerate.hooks.ModelHook):
        def post_forward(self, module, output):
            seen.append(output[1])
            return output

    accelerate.hooks.add_hook_to_module(layer.self_attn, Spy())


@torch.no_grad()
def read_by(readers, in_one_graph=False):
    """What the readers see under flash_scores and under eager. Each has a layer of its own."""
    (model, eager), results = pair(num_hidden_layers=len(readers)), ([], [])
    torch.compiler.reset()
    for each, seen in zip((model, eager), results):
        with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
            for reader, layer in zip(readers, each.model.layers):
                stack.enter_context(reader(layer, seen, patch) or contextlib.nullcontext())
            is_compiled = in_one_graph and each is model
            run = torch.compile(each.model.forward, backend="eager", fullgraph=True) if is_compiled else each
            run(batch()["input_ids"], use_cache=False)
    return results


@pytest.mark.parametrize(
    "reader", [hook, global_hook, wrapped_forward, wrapped_class, subclass, enclosing_module, accelerate_hook]
)
def test_a_reader_gets_the_map(reader):
    assert_same_maps(*read_by([reader]))


def test_under_compile_a_layer_outside_transformers_collector_returns_the_map():
    q, layer = torch.randn(1, 2, 5, 8), torch.nn.Identity()
    torch.compiler.reset()
    _, weights = torch.compile(forward.flash_scores_attention, backend="eager")(layer, q, q, q, scaling=1.0)
    assert_same_maps([weights], [(q @ q.mT).softmax(-1)])


@pytest.mark.parametrize("readers", [[hook, wrapped_forward, subclass], [global_hook], [wrapped_class]])
def test_in_a_single_graph_a_reader_gets_a_plain_tensor(readers):
    ours, eager = read_by(readers, in_one_graph=True)
    assert {type(each) for each in ours} == {torch.Tensor}
    assert_close(torch.stack(ours), torch.stack(eager))


@torch.no_grad()
def test_with_no_reader_a_compiled_model_stays_one_graph():
    model, graphs = small(num_hidden_layers=1), []
    model(**batch(), output_attentions=True)  # installs Transformers' own hooks
    torch.compiler.reset()
    torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)(batch()["input_ids"])
    assert len(graphs) == 1 and "exp(" not in graphs[0].code


@torch.no_grad()
def test_a_hook_on_a_module_that_passes_the_weights_up_gets_the_map():
    seen = []
    for model in pair("bert"):
        model.bert.encoder.layer[1].attention.register_forward_hook(lambda _, args, output: seen.append(output[1]))
        model(**batch(padding=0))
    assert_same_maps(seen[:1], seen[1:])


@torch.no_grad()
def test_a_wrapper_of_the_attention_function_gets_the_map(monkeypatch):
    (model, eager), seen = pair(), []
    monkeypatch.setattr(
        ALL_ATTENTION_FUNCTIONS, "_local_mapping", {"flash_scores": spying(forward.flash_scores_attention, seen)}
    )
    model(**batch(padding=0))
    assert_same_maps(seen, eager(**batch(padding=0), output_attentions=True).attentions)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert"])
def test_no_map_is_made_unless_something_can_read_it(monkeypatch, kind, mode):
    model = small(kind)
    model(**batch(), output_attentions=True)  # installs Transformers' own hooks
    accelerate.hooks.attach_align_device_hook(model, execution_device="cpu")
    model.register_forward_hook(lambda *_: None)
    monkeypatch.delattr(Holding, "__init__")
    with mode():
        assert model(**batch(), output_hidden_states=True).attentions is None

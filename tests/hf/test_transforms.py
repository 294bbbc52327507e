"""A model under torch.func, forward-mode differentiation, export and tracing, against eager."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jvp, vmap

import hf_attn_scores as hfa

from ..support.models import batch, pair, small

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit.*` is deprecated")


class Embedded(torch.nn.Module):
    """The logits, and the last layer's map if asked, as a function of embeddings."""

    def __init__(self, model, with_map=True):
        super().__init__()
        self.model, self.with_map = model, with_map

    def forward(self, x, mask=None):
        output = self.model(inputs_embeds=x, attention_mask=mask, output_attentions=self.with_map, use_cache=False)
        return (output.logits, output.attentions[-1]) if self.with_map else (output.logits,)


def example(tokens=6):
    x = torch.randn(2, tokens, 32, generator=torch.Generator().manual_seed(tokens))
    return x, batch(tokens, padding=2, side="right")["attention_mask"]


def assert_agree(ours, eager):
    torch.testing.assert_close(ours, eager, atol=1e-4, rtol=1e-4)


def dual(f, x, mask):
    with forward_ad.dual_level():
        return [forward_ad.unpack_dual(each).tangent for each in f(forward_ad.make_dual(x, x.flip(1)), mask)]


def gradient_of(f):
    return grad(lambda x, mask: sum(each.square().sum() for each in f(x, mask)))


TRANSFORMS = {
    "jvp": lambda f, x, mask: jvp(lambda x: f(x, mask), (x,), (x.flip(1),)),
    "jacfwd": lambda f, x, mask: jacfwd(lambda scale: f(x * scale[:, None], mask))(torch.ones(6)),
    "dual": dual,
    "grad": lambda f, x, mask: gradient_of(f)(x, mask),
    "vmap": lambda f, x, mask: vmap(f)(x[:, None], mask[:, None]),
    "gradient for each sample": lambda f, x, mask: vmap(gradient_of(f))(x[:, None], mask[:, None]),
    "hessian times vector": lambda f, x, mask: jvp(lambda x: gradient_of(f)(x, mask), (x,), (x.flip(1),)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    ("kind", "is_frozen", "with_map"), [("llama", True, False), ("llama", False, True), ("gemma2", True, True)]
)
def test_a_transform_gives_eager_s_result(transform, kind, is_frozen, with_map):
    models = [Embedded(model.requires_grad_(not is_frozen), with_map) for model in pair(kind)]
    assert_agree(*(TRANSFORMS[transform](model, *example()) for model in models))


@pytest.mark.parametrize("transform", ["jvp", "vmap", "gradient for each sample"])
def test_a_model_that_computes_with_its_mask(transform):
    assert_agree(*(TRANSFORMS[transform](Embedded(model), *example()) for model in pair("doge")))


def test_record_sees_tangents():
    (model, eager), (x, mask) = pair(), example()

    def recorded(x):
        with hfa.record(model, lambda a: a.square().sum(-1)) as results:
            Embedded(model, False)(x, mask)
        return results[1][0]

    def expected(x):
        return Embedded(eager)(x, mask)[1].square().sum(-1)

    assert_agree(*(jvp(grad(lambda x, f=f: f(x).sum()), (x,), (x.flip(1),)) for f in (recorded, expected)))


def exported(model, inputs, **options):
    tokens = {1: torch.export.Dim.DYNAMIC}
    return torch.export.export(model, inputs, dynamic_shapes=(tokens, tokens), **options).module()


GRAPHS = {
    "export": exported,
    "trace": lambda model, inputs: torch.jit.trace(model, inputs, check_trace=False),
}


@pytest.mark.parametrize("way", GRAPHS)
@torch.no_grad()
def test_a_graph_returns_dense_attentions_at_any_length(way):
    if way == "trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this release of torch has no jit.trace")
    model, eager = map(Embedded, pair("mistral", num_hidden_layers=1))
    results = GRAPHS[way](model, example())(*example(9))
    assert type(results[1]) is torch.Tensor
    assert_agree(results, eager(*example(9)))


@pytest.mark.parametrize("is_onnx", [False, True])
@torch.no_grad()
def test_an_exported_graph_calls_the_kernel_unless_it_is_for_onnx(monkeypatch, is_onnx):
    model, eager = (Embedded(small("bert", name, num_hidden_layers=1), False) for name in ("flash_scores", "eager"))
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: is_onnx)
    graph = torch.export.export(model, example()).module()
    assert ("hf_attn_scores.attend" in graph.code) != is_onnx and ("aten.matmul" in graph.code) == is_onnx
    assert_agree(graph(*example()), eager(*example()))

"""Functions with no rule of their own, which run by torch's definition of them."""

import concurrent.futures

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils._pytree import tree_leaves

import hf_attn_scores as hfa

from ..support.sizes import LargestTensor
from ..support.twins import assert_same, twins

# `a` is [B,H,n,n], `m` one matrix of it, `x` is [n,3] and `w` is [n].
WITH_GRADIENT = """
    a.rot90(1,(2,3)) m.rot90(2) a.fliplr() torch.hstack([a,a]) torch.dstack([a,a]) torch.column_stack([m,m])
    a.hsplit(2) a.dsplit(2) m.vsplit(2) torch.atleast_3d(m) torch.fft.fftshift(a) torch.fft.ifftshift(a,-1)
    torch.addmm(x,m,x) torch.addmv(w,m,w,beta=0.5) torch.baddbmm(x,a[0],x.expand(len(a[0]),-1,-1)) torch.inner(m,x.T)
    torch.linalg.multi_dot([m,m,x]) torch.linalg.matrix_power(m,3) torch.trapezoid(a) torch.cumulative_trapezoid(a)
    torch.gradient(m) a.take(torch.tensor([0,5,77])) torch.diagonal_copy(m)
    F.glu(a) F.pixel_unshuffle(a,2) F.channel_shuffle(a,2) F.softmin(a,-1)
    F.normalize(a,1,-1) F.pairwise_distance(a,a*2) torch.linalg.vecdot(a,a) a.diff(2) a.count_nonzero(-1)
    a.take_along_dim(a.argmax(-1,keepdim=True),-1) a.flatten().dot(a.flatten()) torch.linalg.matrix_norm(a)
""".split()  # noqa: SIM905
WITHOUT_GRADIENT = ["F.layer_norm(a,w.shape)", "F.prelu(a-0.01,w[:1])", "m.renorm(1,0,0.5)", "a.narrow_copy(2,1,20)"]


def evaluate(expression, a):
    x, w = torch.arange(3 * a.shape[-1]).cos().view(-1, 3).to(a.dtype), torch.arange(a.shape[-1]).sin().to(a.dtype)
    return eval(expression, {"torch": torch, "F": F, "a": a, "m": a[0, 0], "x": x, "w": w})


def causal_twins(**options):
    return twins(batch=1, group=2, kv_heads=1, queries=24, keys=24, causal=True, **options)


@pytest.fixture
def nothing_goes_dense(nothing_is_small, monkeypatch):
    monkeypatch.delattr("hf_attn_scores.maps.operations.dispatch._call_dense")


def plain(results):
    return [each.dense() if isinstance(each, hfa.AttentionMap) else each for each in tree_leaves(results)]


@pytest.mark.usefixtures("nothing_goes_dense")
@pytest.mark.parametrize("expression", WITH_GRADIENT)
def test_values_and_gradients_equal_the_dense_twin_s_where_a_mask_leaves_zeros(expression):
    lazy, dense, inputs = causal_twins(dtype=torch.float64, requires_grad=True)
    outcomes = []
    for a in (lazy, dense):
        results = plain(evaluate(expression, a))
        loss = sum((each * torch.arange(each.numel()).cos().view(each.shape)).sum() for each in results)
        outcomes.append((results, torch.autograd.grad(loss + a.sum(), (inputs["q"], inputs["k"]))))
    assert_same(*outcomes, 1e-9)


@pytest.mark.usefixtures("nothing_goes_dense")
@pytest.mark.parametrize("expression", WITHOUT_GRADIENT)
def test_more_stay_lazy_with_no_gradient(expression):
    lazy, dense, _ = causal_twins(dtype=torch.float64)
    assert_same(evaluate(expression, lazy), evaluate(expression, dense), 1e-9)


@pytest.mark.parametrize("expression", WITH_GRADIENT + WITHOUT_GRADIENT)
def test_a_large_map_is_never_whole(monkeypatch, expression):
    monkeypatch.setenv("HF_ATTN_SCORES_DENSE_LIMIT", "16MiB")
    q = torch.randn(1, 2, 4100, 4)
    with LargestTensor() as largest:
        evaluate(expression, hfa.attention(q, q, q, causal=True, window=8)[1])
    assert largest.cells < 4100**2 // 2


@pytest.mark.usefixtures("nothing_is_small")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_autocast", [False, True])
def test_dtypes_are_eager_s(dtype, is_autocast):
    lazy = causal_twins(dtype=dtype)[0]
    dense = lazy.dense()
    for expression in WITH_GRADIENT + WITHOUT_GRADIENT:
        with torch.autocast("cpu", enabled=is_autocast):
            actual, expected = (plain(evaluate(expression, a)) for a in (lazy, dense))
        torch.testing.assert_close(actual, expected, atol=0.04, rtol=0.03, msg=expression)


@pytest.mark.usefixtures("nothing_goes_dense")
@pytest.mark.parametrize(
    "expression", ["a.hsplit(2)[1]", "torch.atleast_3d(m)", "torch.alias_copy(a)", "m.rot90(4)", "torch.t_copy(m)"]
)
def test_a_result_shares_writes_just_where_eager_s_does(expression):
    lazy, dense, _ = causal_twins()
    for a in (lazy, dense):
        evaluate(expression, a).mul_(2)
    assert_same(lazy, dense)


@pytest.mark.parametrize(
    "expression", ["torch.addr(m,w,w)", "torch.block_diag(m,m)", "F.unfold(a,3)", "torch.linalg.matrix_power(m,1000)"]
)
def test_a_decomposition_that_would_be_dense_or_slow_is_refused_under_the_user_s_own_name(monkeypatch, expression):
    monkeypatch.setenv("HF_ATTN_SCORES_DENSE_LIMIT", "16MiB")
    q, name = torch.randn(1, 1, 4200, 4), expression.partition("(")[0].rpartition(".")[2]
    with pytest.raises(MemoryError, match=f"{name}` needs dense values"):
        evaluate(expression, hfa.attention(q, q, q, causal=True)[1])


@pytest.mark.usefixtures("nothing_is_small")
def test_a_call_that_writes_or_draws_random_numbers_runs_once():
    outcomes = []
    for a in causal_twins()[:2]:
        torch.manual_seed(0)
        mean, variance = torch.zeros(2), torch.ones(2)
        results = F.batch_norm(a, mean, variance, training=True), F.alpha_dropout(a, 0.5, training=True)
        outcomes.append((results, mean, variance))
    assert_same(*outcomes, 1e-4)


# `a` is causal, so `m/m` holds NaNs. torch's decomposition of each of these differs from its kernel.
IMITATED_LOOSELY = """
    F.embedding(torch.tensor([5]),m,padding_idx=5) F.embedding(torch.tensor([5,5]),m,scale_grad_by_freq=True)
    m.bfloat16().select_scatter(w,1,0) (m>0.1).slice_scatter(m,1) (m>0.1).long().slice_scatter(m,1)
    torch.addmm(x,(m/m).detach(),x,alpha=0) torch.addmm((m/m).detach(),m,m,beta=0) torch.addmm(x[None],m,x)
    torch.addmv(w[None],m,w) torch.baddbmm(a,a[0],a[0]) torch.addmm(x.double(),m,x) a.take(torch.arange(3).int())
    F.layer_norm(a,w.shape,w.double()) F.multi_margin_loss(m.log().detach(),torch.arange(24))
    m.unsafe_chunk(2)[0].zero_() m.unsafe_split(5)[0].zero_() torch.dropout(m,0.1,False).zero_()
    F.one_hot((m*3).long(),2)
""".split()  # noqa: SIM905


@pytest.mark.usefixtures("nothing_is_small")
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("expression", IMITATED_LOOSELY)
def test_results_errors_and_writes_are_the_kernel_s_where_its_decomposition_differs(expression, requires_grad):
    lazy, dense, inputs = causal_twins(requires_grad=requires_grad)
    outcomes = []
    for a in (lazy.clone(), dense.clone()):
        try:
            (result,) = plain(evaluate(expression, a))
        except RuntimeError as error:
            outcomes.append(str(error))
            continue
        loss = result.float().square().sum() + a.sum()
        outcomes.append([result, *plain(a), *(torch.autograd.grad(loss, inputs["q"]) if requires_grad else ())])
    if isinstance(outcomes[1], str):
        assert outcomes[0] == outcomes[1]
    else:
        torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("nothing_is_small")
def test_a_callback_runs_once_on_values_and_may_use_maps_itself():
    lazy, dense, _ = causal_twins()
    devices = []

    def loss(a):
        def distance(first, second):
            devices.append(first.device.type)
            return (first - second).abs().sum(-1) * torch.trapezoid(a)

        return F.triplet_margin_with_distance_loss(a, a.flip(-1), a.flip(-2), distance_function=distance)

    assert_same(loss(lazy), loss(dense))
    assert devices == ["cpu"] * 4


@pytest.mark.usefixtures("nothing_goes_dense")
def test_threads_leave_no_dispatch_mode_behind():
    lazy, dense, _ = causal_twins()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda turns: lazy.rot90(turns, (2, 3)), range(64)))
    assert_same(results, [dense.rot90(turns, (2, 3)) for turns in range(64)])
    assert not is_in_torch_dispatch_mode()

"""Memory is linear in length."""

import contextlib
import platform

import pytest
import torch
import torch.nn.functional as F

import hf_attn_scores as hfa
from benchmarks import any_model

from .support import expressions
from .support.memory import GIB, MIB, in_a_fresh_process, needs_proc, peak, working_memory
from .support.models import batch, small
from .support.operations import cases, streamed_names
from .support.oracle import assert_close

pytestmark = needs_proc


@pytest.fixture
def exact_accounting(monkeypatch):
    """glibc then returns each freed tensor at once, so that one measurement cannot borrow from the one before."""
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")


@torch.no_grad()
def _growth():
    model = small()

    def run(tokens):
        return model(**batch(tokens, padding=1000), output_attentions=True)

    run(2000)
    return [working_memory(run, tokens) for tokens in (4096, 8192, 16384)]


def test_peak_memory_grows_linearly_with_the_mask_included(exact_accounting):
    at_4k, at_8k, at_16k = in_a_fresh_process(_growth)
    assert at_8k < 2.3 * at_4k and at_16k < 2.3 * at_8k and at_16k < 128 * MIB  # one boolean mask would be 512 MiB


def _growth_with_gradients_and_a_learned_edit():
    model = small()

    def run(tokens):
        bias = torch.zeros(tokens, requires_grad=True)
        with hfa.edit(model, queries=slice(100, None), heads=[1, 2], bias=bias):
            output = model(**batch(tokens), output_attentions=True)
        *gradients, _ = torch.autograd.grad(output.logits.square().mean(), [*output.attentions, bias])
        return [(a.detach() * gradient)[:, :, -1] for a, gradient in zip(output.attentions, gradients)]

    run(2000)
    return [working_memory(run, tokens) for tokens in (4096, 8192)]


def test_gradients_of_maps_and_of_an_edit_take_linear_memory(exact_accounting):
    at_4k, at_8k = in_a_fresh_process(_growth_with_gradients_and_a_learned_edit)
    assert at_8k < 2.3 * at_4k and at_8k < 200 * MIB  # one head's map would be 256 MiB


@torch.no_grad()
def _peak_of_a_deep_model():
    sizes = {"hidden_size": 256, "head_dim": 64, "num_attention_heads": 4, "num_key_value_heads": 4}
    model = small("mistral", num_hidden_layers=48, sliding_window=16, **sizes)
    ids = batch(8192)["input_ids"][1:]
    return working_memory(lambda: model(ids, output_attentions=True, use_cache=False))


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="is about glibc's heap")
def test_maps_do_not_strand_the_memory_of_freed_activations():
    queries_and_keys = 48 * 2 * 8192 * 256 * 4
    used = in_a_fresh_process(_peak_of_a_deep_model)
    print(f"{used / queries_and_keys:.2f} times the maps' own size")
    assert used < 1.6 * queries_and_keys  # a heap that is never trimmed makes it 2.4


@torch.no_grad()
def _last_rows_at_65536_tokens():
    model, inputs = small(), batch(65536, padding=20000)
    output = model(**inputs, output_attentions=True)
    rows = [a[:, :, -1] for a in output.attentions]
    used = peak()
    # Eager can give the last row alone, as a decoding step.
    (cache := output.past_key_values).crop(-1)
    model.set_attn_implementation("eager")
    step = model(inputs["input_ids"][:, -1:], inputs["attention_mask"], None, cache, output_attentions=True)
    return used, [row.numpy() for row in rows], [a[:, :, 0].numpy() for a in step.attentions]


def test_a_left_padded_batch_of_65536_tokens_runs_in_2_gib_and_its_last_row_is_right():
    used, rows, expected = in_a_fresh_process(_last_rows_at_65536_tokens)
    print(f"peak {used / GIB:.2f} GiB")
    assert used < 2 * GIB
    for row, eager_row in zip(rows, expected, strict=True):
        assert not row[0, :, :20000].any()
        assert_close(torch.tensor(row) * 65536, torch.tensor(eager_row) * 65536, 1e-4)  # in units of a uniform weight


@torch.no_grad()
def _working_memory_of_expressions():
    model = small(num_attention_heads=2, num_key_value_heads=1)
    att = model(batch(16384)["input_ids"][1:], output_attentions=True).attentions

    def read(expression):
        result = expressions.evaluate(expression, att)
        return result.dense() if isinstance(result, hfa.AttentionMap) else result

    return {expression: working_memory(read, expression) for expression in expressions.SMALL_RESULTS}


def test_what_people_write_runs_at_16384_tokens_within_512_mib():
    used = in_a_fresh_process(_working_memory_of_expressions)  # one head alone would be 1 GiB
    print(f"most {max(used.values()) / MIB:.0f} MiB")
    assert {expression: size for expression, size in used.items() if size > 512 * MIB} == {}


_ONCE_DENSE = """
F.mse_loss(a, b); F.kl_div((a + 1e-9).log(), b, reduction="batchmean"); torch.einsum("bhqk->bhk", a)
torch.where(a > 0.01, torch.zeros_like(a), a).sum(-2); a.softmax(-1)[..., -1, :]; a.argsort(-1)[..., :5]
F.max_pool2d(a, 64); a.unflatten(-1, (-1, 64)).sum(-1); (a @ b)[..., -1, :]; a.flatten().topk(10).values
sum([a] * 101)[0, 0, -1]; a.softmax(-1).sum(-2)
"""


@torch.no_grad()
def _working_memory_of_operations():
    model = small(num_attention_heads=1, num_key_value_heads=1)
    names = streamed_names(*model(batch(16384)["input_ids"][1:], output_attentions=True).attentions)

    def read(expression):
        result = eval(expression, names)
        return result.dense() if isinstance(result, hfa.AttentionMap) else result

    return {expression: working_memory(read, expression) for expression in cases(_ONCE_DENSE)}


@pytest.mark.slow
def test_losses_reshapes_and_products_run_at_16384_tokens_within_512_mib():
    used = in_a_fresh_process(_working_memory_of_operations)
    print(f"most {max(used.values()) / MIB:.0f} MiB")
    assert {expression: size for expression, size in used.items() if size > 512 * MIB} == {}


DISTILLATION_LOSSES = {
    "kl_div": lambda ours, theirs: F.kl_div((ours + 1e-9).log(), theirs, reduction="batchmean"),
    "mse_loss": F.mse_loss,
}


def _distil(loss, tokens, implementation="flash_scores", heads=1):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": 1, "num_hidden_layers": heads}
    student, teacher = (small("llama", implementation, **sizes, head_dim=size) for size in (8, 16))
    ids = batch(tokens)["input_ids"][1:]
    with torch.no_grad():
        targets = teacher(ids, output_attentions=True).attentions
    sum(map(DISTILLATION_LOSSES[loss], student(ids, output_attentions=True).attentions, targets)).backward()
    projections = (each for name, each in student.named_parameters() if "q_proj" in name or "k_proj" in name)
    return [each.grad.numpy() for each in (*projections, student.get_input_embeddings().weight)], peak()


@pytest.mark.parametrize("loss", DISTILLATION_LOSSES)
def test_a_distillation_step_has_eager_s_gradients(loss, small_blocks):
    ours, eager = (_distil(loss, 50, implementation, heads=2)[0] for implementation in ("flash_scores", "eager"))
    for actual, expected in zip(ours, eager, strict=True):
        assert abs(actual - expected).max() <= 1e-4 * abs(expected).max()


@pytest.mark.slow
@pytest.mark.parametrize("loss", DISTILLATION_LOSSES)
def test_a_distillation_step_at_16384_tokens_stays_under_1_5_gib(loss):
    gradients, used = in_a_fresh_process(_distil, loss, 16384)
    print(f"peak {used / GIB:.2f} GiB")
    assert used < 1.5 * GIB and all(abs(each).max() > 0 for each in gradients)


@torch.no_grad()
def _peak_at_131072_tokens(recorded):
    model = small("mistral", hidden_size=64, intermediate_size=256, sliding_window=4096)  # as large, and quicker
    with hfa.record(model, hfa.entropy) if recorded else contextlib.nullcontext():
        return working_memory(model, batch(131072)["input_ids"][1:])


@pytest.mark.slow
def test_recording_entropy_at_131072_tokens_adds_under_a_tenth_to_the_peak(exact_accounting):
    plain, recorded = (in_a_fresh_process(_peak_at_131072_tokens, each) for each in (False, True))
    print(f"{plain / MIB:.0f} MiB without, {recorded / MIB:.0f} MiB with")
    assert recorded < 1.1 * plain


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Bloom", "GPT"])
def test_written_out_attention_keeps_all_maps_of_32768_tokens_in_under_a_gibibyte(kind):
    assert in_a_fresh_process(any_model.memory_of_all_maps, kind) < GIB


@pytest.mark.slow
def test_a_patch_of_elementwise_maths_takes_under_600_mebibytes_at_16384_tokens():
    assert in_a_fresh_process(any_model.memory_of_a_patch) < 600 * MIB

import ctypes
import gc
import signal
import weakref

import llama_cpp
import numpy as np
import pytest
import torch

import hf_attn_scores as hfa
from hf_attn_scores.llama_cpp import capture, ggml, recording

from ...support import oracle
from ...support.oracle import assert_close
from ...support.texts import SMOLLM
from ...viewer.pages import told
from ..checkpoints import ENGINES, MINILM, assert_like_eager, eager, gguf, tokens
from .runs import F32, assert_captures, run


@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        (SMOLLM, F32, 1e-4),
        (SMOLLM, {}, 5e-3),
        (SMOLLM, {"flash_attn": True}, 5e-3),
        ("gpt_oss", F32, 1e-2),
        ("gpt_oss", {"flash_attn": True}, 1e-2),
        ("gemma2", F32, 1e-3),
        ("gemma2", {"flash_attn": True}, 5e-3),
        ("bloom", F32, 1e-4),
        ("bloom", {"flash_attn": True}, 5e-3),
    ],
)
def test_maps_are_eager_s_and_logits_are_untouched(load, name, options, tolerance):
    assert_captures(load(name, n_batch=48, n_ubatch=32, **options), name, tolerance)


@pytest.mark.parametrize("flash_attn", [False, True])
def test_columns_are_positions_when_a_sliding_cache_wraps_around(load, flash_attn):
    llama = load("gemma2", n_ctx=1024, n_batch=24, swa_full=False, flash_attn=flash_attn)
    with capture(llama) as attentions:
        run(llama, ids := tokens(700), steps=300)
    assert_like_eager(attentions, "gemma2", ids, 5e-3)


@pytest.mark.parametrize("flash_attn", [False, True])
def test_a_quantised_cache(load, flash_attn):
    llama = load("gpt_oss", type_k=llama_cpp.GGML_TYPE_Q8_0, flash_attn=flash_attn)
    with capture(llama) as attentions:
        run(llama, ids := tokens(60))
    assert_like_eager(attentions, "gpt_oss", ids, 3e-2)


@pytest.mark.parametrize("flash_attn", [False, True])
def test_an_encoder(load, flash_attn):
    llama = load(MINILM, embedding=True, flash_attn=flash_attn)
    with capture(llama) as attentions:
        llama.embed("Every token sees every other.")
        with pytest.raises(ValueError, match="one sequence at a time"):
            llama.embed(["One.", "Two."])
    assert_like_eager(attentions, MINILM, llama.tokenize(b"Every token sees every other."), 5e-3)


def test_chosen_heads_rows_and_readouts(load, tmp_path):
    llama, ids, heads = load(**F32), tokens(40), [(20, 7), (3, 0), (20, 1), (20, 8)]
    readouts = ["entropy", "varentropy", "sink_mass", "column_sum", "column_max"]
    with (
        capture(llama, heads=heads, rows="generated") as maps,
        capture(llama, layers=[-1], heads=[4, 2], rows=slice(5, -2), readout=readouts) as reduced,
    ):
        llama.create_completion(ids, max_tokens=3, temperature=0)
    expected = eager(SMOLLM, llama.input_ids[:42].tolist())
    hfa.save(maps, tmp_path / "maps.safetensors")
    for each in (maps, hfa.load(tmp_path / "maps.safetensors")):
        assert list(each) == [20, 3]
        assert_close(each[20].dense(), expected[20][:, [7, 1, 8], 39:], 1e-4)
        (item,) = told(each[20])
        assert [x["label"] for x in item["sheets"]] == ["20.7", "20.1", "20.8"] and item["axes"][1]["positions"] == 39
    p = expected[29][:, [4, 2], 5:-2]
    for name, values in zip(readouts, (oracle.entropy(p), oracle.varentropy(p), 1 - p.sum(3), p.sum(2), p.amax(2))):
        assert_close(reduced[-1][name], values, 1e-4)


def test_tokens_from_any_cache_have_their_rows(load):
    llama, ids, other = load(**F32), tokens(30), tokens(30, skip=50)
    llama.eval(ids[:20])
    state = llama.save_state()
    with capture(llama) as attentions:
        llama.eval(ids[20:])
        first = dict(attentions)
        llama.create_completion(ids[:10] + other, max_tokens=1)
        assert_like_eager(attentions, SMOLLM, ids[:10] + other)
        llama.load_state(state)
        llama.eval(other[:3])
    llama.eval(other)
    assert_like_eager(attentions, SMOLLM, ids[:20] + other[:3])
    assert_like_eager(first, SMOLLM, ids)


def test_a_lora_adapter_outlives_the_new_context(load, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ENGINES / "converter/gguf-py")
    from gguf import GGUFWriter

    writer = GGUFWriter(tmp_path / "lora.gguf", "gemma2")
    writer.add_string("general.type", "adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    for half, shape in (("a", (4, 128)), ("b", (256, 4))):
        writer.add_tensor(f"blk.0.attn_q.weight.lora_{half}", torch.randn(shape).numpy())
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    llama = load("gemma2", lora_path=str(tmp_path / "lora.gguf"))
    adapted = run(llama, tokens(20))
    llama.reset()
    with capture(llama):
        assert np.array_equal(run(llama, tokens(20)), adapted)
    assert not np.allclose(run(load("gemma2"), tokens(20)), adapted, atol=1e-3)


def test_a_removal_from_the_middle_is_refused(load):
    llama = load("gpt_oss")
    with capture(llama), pytest.raises(RuntimeError, match="not one run of positions"):
        llama.eval(tokens(20))
        llama._ctx.kv_cache_seq_rm(0, 5, 8)
        llama.eval([5])


@pytest.mark.parametrize("kind", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("flash_attn", [False, True])
def test_an_error_in_the_callback_is_raised_and_the_logits_stay_right(load, monkeypatch, kind, flash_attn):
    llama, ids = load("gpt_oss", flash_attn=flash_attn), tokens(20)
    plain = run(llama, ids, steps=1)
    llama.reset()

    def fail(*_):
        signal.raise_signal(signal.SIGINT) if kind is KeyboardInterrupt else bytes(1 << 60)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with capture(llama) as attentions:
        llama.eval(ids[:-1])
        with monkeypatch.context() as patch, pytest.raises(kind):
            patch.setattr(recording.Recording, "add", fail)
            llama.eval(ids[-1:])
        assert np.array_equal(np.ctypeslib.as_array(llama._ctx.get_logits(), plain.shape), plain)
        llama.eval(ids[-1:])
    signal.signal(signal.SIGINT, previous)
    assert_like_eager(attentions, "gpt_oss", ids, 1e-2)


@pytest.mark.parametrize("change", ["longer", "sources moved", "sizes swapped", "header reordered"])
def test_an_unknown_layout_is_refused(monkeypatch, change):
    name = "Header" if change == "header reordered" else "Node"
    fields = list(getattr(ggml, name)._fields_)
    fields = {
        "longer": [*fields, ("new", ctypes.c_char * 16)],
        "sources moved": [*fields[:7], *fields[8:6:-1], *fields[9:]],
        "sizes swapped": [*fields[:2], fields[3], fields[2], *fields[4:]],
        "header reordered": [fields[1], fields[0], *fields[2:]],
    }[change]
    monkeypatch.setattr(ggml, name, type(name, (ctypes.Structure,), {"_fields_": fields}))
    with pytest.raises(RuntimeError, match="lays out its tensors"):
        ggml.load.__wrapped__()


def test_afterwards_the_llama_is_as_it_was_and_can_be_freed():
    llama = llama_cpp.Llama(gguf("gpt_oss"), verbose=False)
    with capture(llama) as attentions:
        llama.eval(tokens(5))
    assert not {"eval", "generate", "sample", "decode"} & {*vars(llama), *vars(llama._ctx)}
    llama.create_completion(tokens(5), max_tokens=2, logits_processor=[hfa.EntropySampler(llama)])
    alive = weakref.ref(llama)
    del llama
    gc.collect()
    assert alive() is None and torch.equal(attentions[0].dense().triu(1), torch.zeros(1, 4, 5, 5))


def test_mistakes_are_named(load):
    llama = load("gpt_oss")
    with pytest.raises(TypeError, match=r"llama_cpp\.Llama"), capture("model.gguf"):
        pass
    with pytest.raises(ValueError, match="no attention in layer 2"), capture(llama, layers=2):
        pass
    with capture(llama, layers=1) as attentions:
        pass
    with pytest.raises(RuntimeError, match="read nothing"):
        attentions[1]
    with pytest.raises(KeyError, match="not captured"):
        attentions[0]
    llama.close()
    with pytest.raises(ValueError, match="closed"), capture(llama):
        pass

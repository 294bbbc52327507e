import re

import pytest
import torch
import transformers

from .support.examples import EXAMPLES


def test_every_example_has_a_test():
    untested = {f"test_{path.stem}" for path in EXAMPLES.glob("*.py")} - set(globals())
    # These need other packages, so tests/engines and tests/packages have them.
    assert untested == {"test_vllm_client", "test_jax_sinks", "test_timm_vit", "test_diffusion_words"}


def test_demo(run_example):
    output = run_example("demo", "--tokens", "1000")
    assert len(re.findall(r"\d%  token", output)) == 3 and "All 270 heads' attention, on the cpu kernel" in output


def test_induction_heads(run_example):
    induction, previous = (line.split(": ")[1].split() for line in run_example("induction_heads").splitlines())
    assert set(induction) == {"5.5", "5.1", "7.10", "6.9", "7.2"} and previous == ["4.11"]


def test_pattern_patching(run_example):
    assert {"9.9", "10.0"} <= set(
        re.findall(r"head (\d+\.\d+):", run_example("pattern_patching"))
    )  # Wang et al.'s name movers


def test_key_scores(run_example):
    shares = re.findall(r"hold (\d+)%", run_example("key_scores"))
    assert len(shares) == 2 and all(70 < int(share) <= 100 for share in shares)


def test_lookback_ratios(run_example):
    ratios = [float(line.split()[0]) for line in run_example("lookback_ratios").splitlines()]
    assert len(ratios) > 5 and all(0 < ratio < 1 for ratio in ratios)


def test_image_overlay(run_example, tmp_path):
    assert "2,304 patches" in run_example("image_overlay")
    assert (tmp_path / "overlay.png").read_bytes().startswith(b"\x89PNG")


def test_image_overlay_leaves_out_register_tokens(run_example, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 56}
    config = transformers.Dinov2WithRegistersConfig(**sizes, num_register_tokens=4, initializer_range=0.5)
    eager = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    eager.save_pretrained(tmp_path / "model")
    assert "144 patches" in run_example("image_overlay", "--model", "model")
    weights = eager(run_example.variables["pixels"], output_attentions=True).attentions[-1]
    torch.testing.assert_close(run_example.variables["heat"].flatten(), weights[0, :, 0, 5:].mean(0))


def test_image_relevance(run_example, tmp_path):
    assert "military uniform" in run_example("image_relevance")
    assert (tmp_path / "relevance.png").read_bytes().startswith(b"\x89PNG")
    eager = transformers.AutoModelForImageClassification.from_pretrained(
        run_example.variables["NAME"], attn_implementation="eager"
    )
    output = eager(run_example.variables["pixels"], output_attentions=True)
    relevance = torch.eye(197)
    for a, gradient in zip(output.attentions, torch.autograd.grad(output.logits.max(), output.attentions)):
        relevance = relevance + (a * gradient)[0].clamp(min=0).mean(0) @ relevance
    expected = relevance[0, 1:].detach()
    torch.testing.assert_close(
        run_example.variables["heat"].flatten(), expected, rtol=0, atol=1e-4 * float(expected.max())
    )


def test_scanned_invoice(run_example, tmp_path):
    assert "Ada Byrne" in run_example("scanned_invoice", "--size", "512")
    left, top, right, bottom = run_example.variables["results"][1].sources[0].box
    assert left < 360 and right > 220 and top < 200 and bottom > 175 and (tmp_path / "invoice.html").exists()


def test_knock_out(run_example, tmp_path):
    assert "' Paris'" in run_example("knock_out")
    assert (tmp_path / "knock_out.png").read_bytes().startswith(b"\x89PNG")
    subject, others = run_example.variables["curves"].values()
    assert len(subject) == 12 and others.index(min(others)) < 5 < subject.index(min(subject))  # as Geva et al. found
    eager = transformers.AutoModelForCausalLM.from_pretrained(
        run_example.variables["NAME"], attn_implementation="eager"
    )
    ids, answer, before = (
        run_example.variables["encoded"].input_ids,
        run_example.variables["answer"],
        run_example.variables["before"],
    )
    mask = torch.full((1, 1, ids.shape[1], ids.shape[1]), -torch.inf).triu(1)
    mask[0, 0, -1, run_example.variables["is_subject"]] = -torch.inf
    for block in eager.transformer.h[8:11]:
        block.attn.register_forward_pre_hook(lambda _, a, kw: (a, {**kw, "attention_mask": mask}), with_kwargs=True)
    assert subject[9] == pytest.approx(float(eager(ids).logits[0, -1].softmax(-1)[answer] / before), abs=1e-3)


def test_whisper_timestamps(run_example):
    times = {
        word: float(seconds) for seconds, word in re.findall(r"([\d.]+) s ' (\w+)'", run_example("whisper_timestamps"))
    }
    assert 0 < times["morning"] < times["test"] < times["system"] < 4


def test_watch_training(run_example, tmp_path):
    assert "2 steps of 30 layers" in run_example("watch_training", "--steps", "2")
    assert (tmp_path / "training.png").read_bytes().startswith(b"\x89PNG")

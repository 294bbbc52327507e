import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run_example(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        with torch.enable_grad():  # restores the mode, which a script may turn off
            run_example.variables = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run_example


def test_every_example_has_a_test():
    untested = {f"test_{path.stem}" for path in EXAMPLES.glob("*.py")} - set(globals())
    assert untested == {"test_vllm_client", "test_jax_sinks"}  # they need an engine, so tests/engines has them


def test_demo(run):
    output = run("demo", "--tokens", "1000")
    assert len(re.findall(r"\d%  token", output)) == 3 and "All 270 heads' attention, on the cpu kernel" in output


def test_induction_heads(run):
    induction, previous = (line.split(": ")[1].split() for line in run("induction_heads").splitlines())
    assert set(induction) == {"5.5", "5.1", "7.10", "6.9", "7.2"} and previous == ["4.11"]


def test_key_scores(run):
    shares = re.findall(r"hold (\d+)%", run("key_scores"))
    assert len(shares) == 2 and all(70 < int(share) <= 100 for share in shares)


def test_lookback_ratios(run):
    ratios = [float(line.split()[0]) for line in run("lookback_ratios").splitlines()]
    assert len(ratios) > 5 and all(0 < ratio < 1 for ratio in ratios)


def test_image_overlay(run, tmp_path):
    assert "2,304 patches" in run("image_overlay")
    assert (tmp_path / "overlay.png").read_bytes().startswith(b"\x89PNG")


def test_image_overlay_leaves_out_register_tokens(run, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 56}
    config = transformers.Dinov2WithRegistersConfig(**sizes, num_register_tokens=4, initializer_range=0.5)
    eager = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    eager.save_pretrained(tmp_path / "model")
    assert "144 patches" in run("image_overlay", "--model", "model")
    weights = eager(run.variables["pixels"], output_attentions=True).attentions[-1]
    torch.testing.assert_close(run.variables["heat"].flatten(), weights[0, :, 0, 5:].mean(0))


def test_image_relevance(run, tmp_path):
    assert "military uniform" in run("image_relevance")
    assert (tmp_path / "relevance.png").read_bytes().startswith(b"\x89PNG")
    eager = transformers.AutoModelForImageClassification.from_pretrained(
        run.variables["NAME"], attn_implementation="eager"
    )
    output = eager(run.variables["pixels"], output_attentions=True)
    relevance = torch.eye(197)
    for a, gradient in zip(output.attentions, torch.autograd.grad(output.logits.max(), output.attentions)):
        relevance = relevance + (a * gradient)[0].clamp(min=0).mean(0) @ relevance
    expected = relevance[0, 1:].detach()
    torch.testing.assert_close(run.variables["heat"].flatten(), expected, rtol=0, atol=1e-4 * float(expected.max()))


def test_knock_out(run, tmp_path):
    assert "' Paris'" in run("knock_out")
    assert (tmp_path / "knock_out.png").read_bytes().startswith(b"\x89PNG")
    subject, others = run.variables["curves"].values()
    assert len(subject) == 12 and others.index(min(others)) < 5 < subject.index(min(subject))  # as Geva et al. found
    eager = transformers.AutoModelForCausalLM.from_pretrained(run.variables["NAME"], attn_implementation="eager")
    ids, answer, before = run.variables["encoded"].input_ids, run.variables["answer"], run.variables["before"]
    mask = torch.full((1, 1, ids.shape[1], ids.shape[1]), -torch.inf).triu(1)
    mask[0, 0, -1, run.variables["is_subject"]] = -torch.inf
    for block in eager.transformer.h[8:11]:
        block.attn.register_forward_pre_hook(lambda _, a, kw: (a, {**kw, "attention_mask": mask}), with_kwargs=True)
    assert subject[9] == pytest.approx(float(eager(ids).logits[0, -1].softmax(-1)[answer] / before), abs=1e-3)


def test_whisper_timestamps(run):
    times = {word: float(seconds) for seconds, word in re.findall(r"([\d.]+) s ' (\w+)'", run("whisper_timestamps"))}
    assert 0 < times["morning"] < times["test"] < times["system"] < 4


def test_watch_training(run, tmp_path):
    assert "2 steps of 30 layers" in run("watch_training", "--steps", "2")
    assert (tmp_path / "training.png").read_bytes().startswith(b"\x89PNG")

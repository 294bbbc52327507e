"""Two real processes on gloo give the figures of one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import hf_attn_scores as hfa

from ..support.models import batch, small
from ..support.training import AttentionTrainer, logged, trainer_for


def train(folder, batch_size, **options):
    model = small("gpt_oss")
    model.unused = torch.nn.Parameter(torch.zeros(1))
    callbacks = [hfa.AttentionStatsCallback(per_head=True)]
    trainer = trainer_for(model, folder, callbacks, per_device_train_batch_size=batch_size, **options)
    trainer.train()
    return {f"{step} {key}": value for step, figures in logged(trainer).items() for key, value in figures.items()}


def data_parallel(folder, processes):
    return train(folder, 16 // processes, ddp_find_unused_parameters=True)


def loss_on_maps(folder, processes):
    """Every sequence has one length, so that a mean over processes is the mean over the batch."""
    rows = [
        {"input_ids": ids} for ids in torch.randint(2, 64, (4, 9), generator=torch.Generator().manual_seed(0)).tolist()
    ]
    options = {"optim": "sgd", "learning_rate": 0.1, "average_tokens_across_devices": False}
    return train(
        folder, 4 // processes, rows=rows, trainer_class=AttentionTrainer, ddp_find_unused_parameters=True, **options
    )


def fully_sharded(folder, processes):
    model, inputs = small("gpt_oss"), batch(padding=0)
    if processes > 1:
        from torch.distributed.fsdp import fully_shard

        for module in (*model.model.layers, model):
            fully_shard(module, mesh=torch.distributed.init_device_mesh("cpu", (processes,)))
    output = model(**inputs, labels=inputs["input_ids"], output_attentions=True)
    (output.loss + hfa.entropy(output.attentions[1]).mean()).backward()
    gradient = model.model.layers[1].self_attn.sinks.grad
    return dict(enumerate((gradient.full_tensor() if processes > 1 else gradient).tolist()))


class Digits:
    model_max_length = 100

    def __call__(self, texts, **options):
        return {"input_ids": [[int(digit) + 2 for digit in text] for text in texts]}

    def decode(self, ids, **options):
        return "".join(str(each - 2) for each in ids)


HEADS_APART = {
    f"model.layers.*.self_attn.{name}": "rowwise" if name == "o_proj" else "colwise"
    for name in ("q_proj", "k_proj", "v_proj", "o_proj", "sinks")
}


def tensor_parallel(folder, processes, plan=HEADS_APART):
    options = {"distributed_config": DistributedConfig(tp_size=processes, tp_plan=plan)} if processes > 1 else {}
    model = AutoModelForCausalLM.from_pretrained(folder / "model", attn_implementation="flash_scores", **options)
    with torch.no_grad():
        output = model(**batch(padding=0), output_attentions=True)
    assert output.attentions[0].shape == (2, 4 // processes if plan is HEADS_APART else 4, 12, 12)
    profile = hfa.profile_heads(model, Digits(), ["3141592631415", "2718281828"], examples=1, progress=False)
    figures = {f"{row[:2]} {name}": value for row in profile for name, value in row._asdict().items()}
    figures |= {f"{row[:2]} example": row.examples["entropy"][0].score for row in profile}
    return figures | dict(enumerate(output.logits[:, -1].flatten().tolist()))


def tensor_parallel_with_whole_heads(folder, processes):
    return tensor_parallel(folder, processes, {"lm_head": "colwise_gather_output"})


JOBS = [data_parallel, loss_on_maps, fully_sharded, tensor_parallel, tensor_parallel_with_whole_heads]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    small("gpt_oss").save_pretrained(folder / "model")
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    subprocess.run(
        [*launch, "-m", __name__, folder], cwd=Path(__file__).parents[2], env=environment, check=True, timeout=300
    )
    return folder


@pytest.mark.parametrize("job", JOBS)
def test_two_processes_give_the_figures_of_one(folder, job):
    alone = json.loads(json.dumps(job(folder, 1)))
    assert alone
    for rank in range(2):
        assert json.loads((folder / f"{job.__name__}-{rank}.json").read_text()) == pytest.approx(alone, abs=1e-4)


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    for each in JOBS:
        result = each(Path(sys.argv[1]), 2)
        Path(sys.argv[1], f"{each.__name__}-{torch.distributed.get_rank()}.json").write_text(json.dumps(result))
    torch.distributed.destroy_process_group()

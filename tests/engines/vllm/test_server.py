import contextlib
import os
import random
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import torch

import hf_attn_scores as hfa
from hf_attn_scores.vllm import fetch

from ...support import oracle
from ...support.oracle import assert_close
from ...support.texts import SMOLLM
from ..checkpoints import assert_like_eager, eager, tokens
from ..docstrings import assert_example_runs
from .launch import DEFAULTS

KEY, CAP, LIFETIME = "a-key-for-this-test", 48 << 20, 15
ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def server():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = {
        **DEFAULTS,
        "max_num_batched_tokens": 64,
        "max_num_seqs": 8,
        "api_key": KEY,
        "host": "127.0.0.1",
        "port": port,
    }
    flags = [f"--{name.replace('_', '-')}{'' if value is True else f'={value}'}" for name, value in options.items()]
    environment = {
        "VLLM_PLUGINS": "hf_attn_scores",
        "HF_ATTN_SCORES_RESULT_BYTES": "48MiB",
        "HF_ATTN_SCORES_RESULT_SECONDS": str(LIFETIME),
    }
    command = [Path(sys.executable).with_name("vllm"), "serve", SMOLLM, "--disable-uvicorn-access-log", *flags]
    process = psutil.Popen(command, env=os.environ | environment)
    process.url = f"http://127.0.0.1:{port}"
    try:
        deadline = time.monotonic() + 600
        while not _is_up(process.url):
            assert process.poll() is None and time.monotonic() < deadline, "the server did not start"
            time.sleep(1)
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in (*process.children(recursive=True), process):
                each.kill()
        process.wait()


def _is_up(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/health").is_success


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY) as client:
        yield client


def complete(client, prompt, xargs=(), **options):
    body = {"vllm_xargs": {"output_attentions": True, **dict(xargs)}, "return_token_ids": True}
    options = {"max_tokens": 3, "temperature": 0, **options}
    return client.completions.with_raw_response.create(model=SMOLLM, prompt=prompt, extra_body=body, **options)


def get(server, response, key=KEY, **params):
    url = f"{server.url}/v1/attentions/{response.headers['x-attention-handle']}"
    return httpx.get(url, params=params, headers={"Authorization": f"Bearer {key}"}, timeout=60)


def test_the_example_in_the_docstring(client):
    assert_example_runs(fetch, client=client)


def test_batches_with_chunked_prefill_a_repeated_prefix_and_several_samples(client):
    client.completions.create(model=SMOLLM, prompt=tokens(100), max_tokens=1)
    batch = [tokens(100), tokens(70) + tokens(9, skip=200)]
    with ThreadPoolExecutor() as pool:
        other = pool.submit(client.completions.create, model=SMOLLM, prompt=tokens(90, skip=5), max_tokens=8)
        response = complete(client, batch, n=2, temperature=1)
        assert other.result().usage.completion_tokens
    choices = response.parse().choices
    assert [each.index for each in choices] == [0, 1, 2, 3] and choices[0].token_ids != choices[1].token_ids
    for each in choices:
        assert_like_eager(
            fetch(client, response, choice=each.index), SMOLLM, batch[each.index // 2] + each.token_ids[:-1]
        )


def test_a_streamed_chat_with_a_stop_string(client):
    xargs = {"output_attentions": True, "attention_heads": ["20.8", "3.1"], "attention_rows": "generated"}
    chat = [{"role": "user", "content": "Count from 1 to 9, with commas."}]
    body = {"vllm_xargs": xargs, "return_token_ids": True}
    stream = client.chat.completions.create(
        model=SMOLLM, messages=chat, temperature=0, max_tokens=30, stop=" ", stream=True, extra_body=body
    )
    chunks = list(stream)
    prompt = chunks[0].prompt_token_ids
    reply = [token for chunk in chunks for token in getattr(chunk.choices[0], "token_ids", None) or ()]
    assert chunks[-1].choices[0].stop_reason == " "
    assert_close(fetch(client, stream)[20], eager(SMOLLM, prompt + reply[:-1])[20][:, [8], len(prompt) - 1 :], 1e-4)


def test_several_streamed_samples(client):
    with complete(client, tokens(9), {"attention_layers": 4}, n=2, temperature=1, stream=True).parse() as stream:
        chunks = [choice for chunk in stream for choice in chunk.choices]
    for index in range(2):
        reply = [token for each in chunks if each.index == index for token in each.token_ids]
        assert_close(fetch(client, stream, choice=index)[4], eager(SMOLLM, tokens(9) + reply[:-1])[4], 1e-4)


def test_a_readout_as_json_and_a_map_as_a_file(server, client, tmp_path):
    response = complete(
        client,
        tokens(20),
        {"attention_layers": [7], "attention_rows": "-4:", "attention_readout": "entropy"},
        max_tokens=1,
    )
    expected = eager(SMOLLM, tokens(20))[7]
    assert_close(
        torch.tensor(get(server, response, format="json").json()["7"]), oracle.entropy(expected[:, :, -4:]), 1e-4
    )
    response = complete(client, tokens(20), {"attention_layers": 7}, max_tokens=1)
    (tmp_path / "maps.safetensors").write_bytes(get(server, response).content)
    assert_close(hfa.load(tmp_path / "maps.safetensors")[7], expected, 1e-4)
    assert get(server, response, format="json").status_code == 400


def test_a_result_needs_the_key_and_a_handle_that_the_server_made(server, client):
    first, second = (complete(client, tokens(3), extra_headers={"X-Request-Id": "mine"}) for _ in range(2))
    handles = {each.headers["x-attention-handle"] for each in (first, second)}
    assert len(handles) == 2 and all(len(handle) >= 32 for handle in handles)
    assert [get(server, first, key).status_code for key in (KEY, "wrong")] == [200, 401]
    for guess in (first.parse().id, "mine"):
        with pytest.raises(openai.NotFoundError):
            fetch(client, guess)
    plain = client.completions.with_raw_response.create(model=SMOLLM, prompt="Hi", max_tokens=1)
    with pytest.raises(ValueError, match="no handle"):
        fetch(client, plain)
    with pytest.raises(TypeError, match="with_raw_response"):
        fetch(client, plain.parse())


MALFORMED = {
    "output_attentions": ["yes please", 2, [1], 0.5],
    "attention_layers": [30, -31, "all", [], [1.5], ["0"], 2**63, "x" * 100_000],
    "attention_heads": [9, -1, [0, 0], 7.1, ["7.10"], ["1.1", 2], "7", [], ["99.1"], "\x00"],
    "attention_rows": [3, "1:2:3", "last", [1, 2], "", "9" * 50 + ":"],
    "attention_readout": ["eval", 1, [], ["entropy", "__class__"], "é" * 5000],
    "attention_layer": [0],
}


def test_malformed_options_fail_their_own_capture_and_nothing_else(client):
    cases = [(name, value) for name, values in MALFORMED.items() for value in values]
    for name, value in cases + random.Random(0).sample(cases, 50 - len(cases)):
        response = complete(client, tokens(2), {name: value, "hf_attn_scores": "x"}, max_tokens=1)
        assert response.parse().usage.completion_tokens == 1
        with pytest.raises(openai.BadRequestError, match=f"{name.removeprefix('attention_')[:-1]}") as caught:
            fetch(client, response)
        assert len(str(caught.value)) < 1000
    assert_like_eager(fetch(client, complete(client, tokens(9), max_tokens=1)), SMOLLM, tokens(9))


def test_a_request_that_is_running_or_was_dropped(server, client):
    response = complete(client, tokens(5), {"attention_layers": 0}, max_tokens=900, stream=True, logit_bias={"2": -100})
    with response.parse() as stream:
        next(stream)
        assert get(server, response).status_code == 409
    deadline = time.monotonic() + 20
    while (status := get(server, response).status_code) == 409 and time.monotonic() < deadline:
        time.sleep(0.1)
    assert status == 410


def test_results_that_nobody_fetches_stay_under_the_cap_and_expire(server, client):
    def memory():
        return sum(each.memory_info().rss for each in (server, *server.children(recursive=True)))

    def flood(count):
        return [complete(client, tokens(128), max_tokens=1) for _ in range(count)]

    flood(8)
    before, responses = memory(), flood(30)  # 12 MiB each
    growth = memory() - before
    kept = [len(each.content) for each in (get(server, response) for response in responses) if each.is_success]
    print(f"Memory grew by {growth >> 20} MiB, for {30 * kept[0] >> 20} MiB of results.")
    assert len(kept) == CAP // kept[0] and growth < CAP
    assert "HF_ATTN_SCORES_RESULT_BYTES" in get(server, complete(client, tokens(600), max_tokens=1)).text
    last = complete(client, tokens(2), max_tokens=1)
    assert get(server, last).is_success
    time.sleep(LIFETIME + 1)
    assert get(server, last).status_code == 404


def test_the_example(server):
    environment = {**os.environ, "OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": KEY}
    output = subprocess.check_output([sys.executable, ROOT / "examples/vllm_client.py"], env=environment, text=True)
    assert "greenhouse" in output.splitlines()[0] and "' greenhouse' looked most at ' greenhouse'" in output

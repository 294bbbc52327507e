import http.client
import json
from urllib.parse import quote

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hf_attn_scores as hfa

from ..support.shares import examples
from .browser import serving

LENGTH = 100_000
TILE = {"item": 0, "layer": 0, "head": 1, "row": 0, "rows": 2, "row_step": 1, "first": 0, "last": 1}
TILE |= {"key": 0, "keys": 2, "key_step": 1}


@pytest.fixture(scope="module")
def server():
    q = torch.zeros(1, 2, LENGTH, 8)
    with serving(hfa.show(hfa.attention(q, q, q, causal=True, window=4)[1])) as running:
        yield running


def get(server, route="", token=None, **headers):
    connection = http.client.HTTPConnection(*server.server_address)
    connection.request("GET", f"/{server.token if token is None else token}/{route}", headers=headers)
    with connection.getresponse() as response:
        return response.status, response.read()


def ask(server, **changes):
    return get(server, "ask?" + quote(json.dumps(TILE | changes)))


def test_it_takes_loopback_its_token_and_its_own_host_name(server):
    assert server.server_address[0] == "127.0.0.1" and len(server.token) >= 32
    assert get(server)[0] == get(server, Host="localhost:9")[0] == 200
    refused = [get(server, token=each) for each in ("", server.token[:-1], "%C3%A9")] + [
        get(server, Host="other.invalid")
    ]
    assert [status for status, _ in refused] == [403] * 4 and get(server, "nothing")[0] == 404


def test_a_tile(server):
    status, content = ask(server)
    assert status == 200 and np.frombuffer(content, np.float32).tolist() == [1, 0, 0.5, 0.5]


@pytest.mark.parametrize(
    ("changes", "status", "message"),
    [
        ({"rows": LENGTH, "keys": LENGTH}, 413, "smaller parts"),
        ({"rows": 1, "row_step": LENGTH, "last": LENGTH, "key_step": LENGTH}, 413, "smaller parts"),
        ({"row": LENGTH}, 400, "outside the map"),
        ({"rows": -1}, 400, "whole number"),
        ({"key": "0"}, 400, "whole number"),
        ({"keys": 0}, 400, "at least one"),
        ({"head": 2}, 400, "no head 2"),
        ({"item": 1}, 400, "no layer"),
    ],
)
def test_a_bad_tile_is_refused(server, changes, status, message):
    code, reason = ask(server, **changes)
    assert code == status and message in reason.decode()


@examples(60)
@given(st.data())
def test_any_tile_is_the_sum_of_its_cells(data):
    q = torch.randn(1, 2, 50, 8)
    attention = hfa.attention(q, q, q, causal=True, window=20, sinks=torch.ones(2))[1]
    tile = TILE | {name: data.draw(st.integers(1, 9)) for name in ("rows", "row_step", "keys", "key_step")}
    tile |= {name: data.draw(st.integers(0, 49)) for name in ("row", "key")}
    tile["last"] = data.draw(st.integers(1, tile["row_step"]))
    tile["first"] = data.draw(st.integers(0, tile["last"] - 1))
    cells = torch.nn.functional.pad(attention.dense()[0, 1], (0, 99, 0, 99))[tile["row"] :, tile["key"] :]
    bins = cells[: tile["rows"] * tile["row_step"], : tile["keys"] * tile["key_step"]]
    bins = bins.reshape(tile["rows"], tile["row_step"], tile["keys"], -1)[:, tile["first"] : tile["last"]]
    sums = np.frombuffer(hfa.show(attention)._answer(tile), np.float32)
    assert sums == pytest.approx(bins.sum((1, 3)).flatten().numpy(), abs=1e-5)

"""A pickle names the modules of its classes, so results that a release made must still find theirs."""

import base64
import copy
import itertools
import json
import math
import pickle
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import torch

from hf_attn_scores.analysis.heads import HeadProfile, HeadScores
from hf_attn_scores.analysis.sampling import StepStatistics
from hf_attn_scores.analysis.tracing import AnswerToken, Source, Trace
from hf_attn_scores.maps.pooling import plain

FIXTURES, RELEASES = Path(__file__).parent / "fixtures", ("first_release", "second_release")


@pytest.fixture(scope="module")
def released():
    return pickle.loads((FIXTURES / "results_0.1.0.pickle").read_bytes())


def test_a_trace(released):
    result = released["trace"]
    assert (type(result), type(result.sources[0]), type(result.tokens[0])) == (Trace, Source, AnswerToken)
    assert result.sources[0][:3] == ("One fish.", 0, 9) and '"pooled":' in result.to_html()
    assert result.statements[0].sources == result.sources and result.fields == {} and "One fish." in repr(result)
    assert (result.sources[0].document, result.sources[0].effect) == (None, None)


def test_a_profile_and_a_step_s_statistics(released):
    assert (type(released["profile"]), type(released["profile"][0])) == (HeadProfile, HeadScores)
    assert type(released["statistics"]) is StepStatistics


def test_a_llama_cpp_capture_that_has_not_been_read(released):
    assert torch.allclose(released["llama_cpp"][-1], torch.tensor([1.0, 2, 3]).log().expand(1, 2, 3), atol=1e-6)


def test_a_vllm_capture_that_failed(released):
    with pytest.raises(RuntimeError, match="not captured"):
        released["vllm"][0]


@pytest.fixture(scope="module", params=itertools.product(RELEASES, ["pickle", "pt"]), ids=" ".join)
def stored(request):
    """A release's results, and what that release read from them. fixtures/write_released.py wrote both."""
    release, suffix = request.param
    path = FIXTURES / f"{release}.{suffix}"
    results = torch.load(path, weights_only=False) if suffix == "pt" else pickle.loads(path.read_bytes())
    return release, results, json.loads(path.with_suffix(".json").read_text())


def assert_has_values(result, values):
    if isinstance(result, torch.Tensor):
        torch.testing.assert_close(plain(result), torch.tensor(values), atol=1e-6, rtol=0)
    elif isinstance(result, Mapping):
        assert list(map(str, result)) == list(values)
        assert_has_values(list(result.values()), list(values.values()))
    elif isinstance(values, dict):
        assert_has_values([getattr(result, name) for name in values], list(values.values()))
    elif isinstance(values, list):
        for pair in zip(result, values, strict=True):
            assert_has_values(*pair)
    else:
        assert result == values


def page_data(result):
    return json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', result.to_html())[1])


def unpacked(array):
    content = bytearray(base64.b64decode(array["bytes"]))
    return torch.frombuffer(content, dtype=getattr(torch, array["type"])).float() * array["scale"]


def test_every_result_keeps_its_values_and_can_be_pickled_again(stored):
    _, results, expected = stored
    for each in (results, pickle.loads(pickle.dumps(results))):
        assert_has_values({name: each[name] for name in expected["values"]}, expected["values"])
        assert torch.equal(each["recorded"][-1][0], each["recorded"]["model.layers.1.self_attn"][0])
        assert tuple(each["source"]) == tuple(expected["values"]["source"].values())
        with pytest.raises(RuntimeError, match="not captured"):
            each["vllm_failure"][0]


def test_an_old_page_shows_the_same_numbers(stored):
    release, results, expected = stored
    assert_same_page = assert_same_as_first_page if release == "first_release" else assert_same_as_second_page
    for each in (results, pickle.loads(pickle.dumps(results))):
        for name, old in expected["pages"].items():
            assert_same_page(page_data(each[name]), old)


def test_a_trace_of_the_first_release_that_the_second_pickled_again():
    result = pickle.loads((FIXTURES / "second_release.pickle").read_bytes())["pickled_again"]
    old = json.loads((FIXTURES / "first_release.json").read_text())["pages"]["overview"]
    assert_same_as_first_page(page_data(result), old)


def assert_same_as_second_page(new, old):
    def heads_of(page):
        (item,) = page.pop("items")
        axes = [{"documents": []} | axis for axis in item.pop("axes")]
        item.pop("name", None)
        for sheet in item["sheets"]:
            for name in ("address", "name", "label"):  # that release named every head by its place
                sheet.pop(name, None)
            sheet["axes"] = [axes[number] for number in sheet["axes"]]
            sheet.get("pooled", {}).setdefault("sampled", False)
            if "pooled" in sheet and "values" not in sheet["pooled"]:
                sheet["pooled"]["values"] = sheet["detail"]["arrays"]["values"]
        return item

    old = copy.deepcopy(old)
    for statement in old.get("trace", {}).get("statements", []):
        if statement["remark"] == "nothing in the context mattered":
            statement["idle"] = True  # so that its sources are not underlined
    assert old["items"][0].pop("picture") is None and new["items"][0].pop("pictures") == []
    assert heads_of(new) == heads_of(old) and new == old


def assert_same_as_first_page(new, old):
    """The first release's page had another form, with weights to five places and pictures on a log scale."""
    (item,), trace = new["items"], new["trace"]
    (mean, *heads), (statement,) = item["sheets"], trace["statements"]
    assert (new["title"], new["subtitle"], trace["heads"]) == (old["title"], old["subtitle"], old["heads"])
    assert [item["axes"][number]["tokens"] for number in mean["axes"]] == [old["answer"], old["context"]]
    assert (statement["first"], statement["last"]) == (0, len(old["answer"]))
    sources = [[*trace["passages"][each["passage"]][:2], each["score"]] for each in statement["sources"]]
    assert sources == [[each["first"], each["last"], each["score"]] for each in old["sources"]]
    weights = [[dict(row).get(place, 0) for place in range(len(old["context"]))] for row in old["weights"]]
    assert unpacked(mean["detail"]["arrays"]["values"]).tolist() == pytest.approx(np.ravel(weights), abs=5e-4)
    assert len(heads) == sum(len(layer["entropy"]) for layer in old["layers"])
    for sheet in heads:
        layer, head = old["layers"][sheet["layer"]], sheet["head"]
        assert sheet["figures"] == pytest.approx({name: layer[name][head] for name in ("entropy", "sink")}, abs=1e-3)
        assert [item["axes"][number]["length"] for number in sheet["axes"]] == layer["tokens"]
        assert (
            sheet["pooled"]["sampled"]
            and np.multiply(sheet["pooled"]["steps"], layer["bins"]).tolist() == layer["tokens"]
        )
        levels = np.frombuffer(base64.b64decode(layer["levels"]), np.uint8).reshape(len(layer["entropy"]), -1)[head]
        shown = 255 * (
            1 - unpacked(sheet["pooled"]["values"]).clamp(old["faintest"], 1).log() / math.log(old["faintest"])
        )
        assert shown.tolist() == pytest.approx(levels.tolist(), abs=0.6)


def test_a_process_that_has_not_imported_the_package_opens_every_pickle():
    script = "import pathlib, pickle, sys; [pickle.loads(pathlib.Path(each).read_bytes()) for each in sys.argv[1:]]"
    subprocess.run([sys.executable, "-c", script, *sorted(FIXTURES.glob("*.pickle"))], check=True)


def test_an_explorer_that_was_pickled_with_protocol_0_keeps_its_page():
    """That protocol rebuilds a named tuple from its stored items alone, so a field added since would be missing."""
    explorer = pickle.loads((FIXTURES / "second_release.pickle").read_bytes())["explorer"]
    assert page_data(pickle.loads((FIXTURES / "second_release.protocol_0").read_bytes())) == page_data(explorer)


def test_an_explorer_keeps_its_picture_and_the_places_of_its_patches():
    explorer = pickle.loads((FIXTURES / "second_release.picture").read_bytes())
    (picture,) = json.loads(re.search(r'"pictures":(\[.*?\]),"measured"', explorer.to_html())[1])
    assert picture["url"].startswith("data:image/jpeg") and picture["keys"] == [1, 2, 3, 4, 5, 6]
    assert picture["boxes"][4] == pytest.approx([1 / 3, 1 / 2, 2 / 3, 1], abs=1e-4)

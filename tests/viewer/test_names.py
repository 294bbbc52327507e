"""Each name, position and figure on a page comes from the map's record, and is right or absent."""

import pickle
import re

import peft
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import hf_attn_scores as hfa

from ..support.models import batch, generate, pair, small
from .pages import cells_of, positions_of, told

LENGTH, PADDING = 9, (3, 0, 1)
TOKENS = [list("___abcabc"), list("xyxyzxyzq"), list("_pqrspqrs")]
LAYER, ITEM, HEAD, ROW, KEY = range(5)


@pytest.fixture(scope="module")
def stacks():
    """Ours and eager's, [L, B, H, Q, K], from a model with sinks."""
    ids = torch.tensor([[ord(each) - ord("_") for each in text] for text in TOKENS])
    with torch.no_grad():
        outputs = (x(ids, attention_mask=ids > 0, output_attentions=True) for x in pair("gpt_oss", sliding_window=99))
        ours, eager = (torch.stack(each.attentions) for each in outputs)
    return ours, eager * (ids > 0)[:, None, :, None]


class Tracked:
    """A map beside eager's values, and for each axis, the set of original indices behind each place."""

    def __init__(self, ours, eager):
        self.ours, self.eager, self.is_shares = ours, eager, True
        self.sources = [[{n} for n in range(size)] for size in eager.shape]

    def apply(self, function):
        self.ours, self.eager = function(self.ours), function(self.eager)

    def pick(self, axis, places):
        self.apply(lambda a: a[(slice(None),) * axis + (places,)])
        own = self.sources[axis]
        self.sources[axis] = own[places] if isinstance(places, slice) else [own[n] for n in places]

    def step(self, draw):
        kind, axis = (
            draw(st.sampled_from(["slice", "list", "stack", "mean", "sum", "product", "save"])),
            draw(st.integers(0, 4)),
        )
        size = self.eager.shape[axis]
        if kind == "slice":
            first = draw(st.integers(0, size - 1))
            self.pick(axis, slice(first, draw(st.integers(first + 1, size)), draw(st.integers(1, 2))))
        elif kind == "list" and axis != ITEM:
            self.pick(axis, draw(st.lists(st.integers(0, size - 1), min_size=1, max_size=size)))
        elif kind == "stack":
            self.apply(lambda a: torch.stack(list(a)[::-1]))
            self.sources[LAYER].reverse()
        elif kind in ("mean", "sum") and axis in (LAYER, HEAD):
            self.apply(lambda a: getattr(a, kind)(axis, keepdim=True))
            self.sources[axis], self.is_shares = [set().union(*self.sources[axis])], self.is_shares and kind == "mean"
        elif kind == "product":
            self.apply(lambda a: a * a if axis % 2 else (a * 0.5).abs())
            self.is_shares = False
        elif kind == "save":
            self.ours = pickle.loads(pickle.dumps(self.ours))


def assert_figures(figures, weights, rows, keys, text, is_whole):
    place = {key: n for n, key in enumerate(keys)}
    targets = {"previous": [row - 1 for row in rows], "induction": []}
    for row in rows:
        earlier = [n for n in range(1, row) if text[n - 1 : n + 1] == text[row - 1 : row + 1] and text[n - 1] != "_"]
        targets["induction"].append(earlier[-1] + 1 if earlier else None)
    expected = {
        name: torch.tensor([weights[n, place[key]] for n, key in enumerate(own) if key in place]).mean()
        for name, own in targets.items()
    }
    if is_whole:
        expected |= {"entropy": -torch.xlogy(weights, weights).sum(1).mean(), "sink": 1 - weights.sum(1).mean()}
    expected = {name: float(value) for name, value in expected.items() if not value.isnan()}
    assert {name: x for name, x in figures.items() if x is not None} == pytest.approx(expected, abs=2e-4)


@settings(max_examples=150)
@given(st.data())
def test_random_slices_stacks_means_and_products(stacks, data):
    tracked = Tracked(*stacks)
    for _ in range(data.draw(st.integers(0, 4))):
        tracked.step(data.draw)
    items, rows, keys = ([min(each) for each in tracked.sources[axis]] for axis in (ITEM, ROW, KEY))
    assume(all(min(max(rows), max(keys)) >= PADDING[item] for item in items))
    for shown, item, eager in zip(told(tracked.ours, TOKENS), items, tracked.eager.unbind(1), strict=True):
        real = [[n for n, position in enumerate(line) if position >= PADDING[item]] for line in (rows, keys)]
        own_rows, own_keys = ([line[n] for n in places] for line, places in zip((rows, keys), real))
        assert shown["name"] == str(item) and shown["padding"] == len(keys) - len(own_keys)
        planes = [(layers, heads) for layers in tracked.sources[LAYER] for heads in tracked.sources[HEAD]]
        assert len({sheet["label"] for sheet in shown["sheets"]}) == len(planes)
        for sheet, (layers, heads), weights in zip(shown["sheets"], planes, eager.flatten(0, 1), strict=True):
            names = [f"{word} {min(own)}" for word, own in (("layer", layers), ("head", heads)) if len(own) == 1]
            assert sheet["name"] == ", ".join(names).capitalize() and sheet["shares"] == tracked.is_shares
            unbracketed = re.findall(r"\d+", re.sub(r"\[.*\]", "", sheet["label"]))
            assert not unbracketed or unbracketed == re.findall(r"\d+", sheet["name"])
            for number, positions in zip(sheet["axes"], (own_rows, own_keys)):
                assert positions_of(shown["axes"][number]) == positions
                assert [x.strip() for x in shown["axes"][number]["tokens"]] == [TOKENS[item][n] for n in positions]
            weights = weights[real[0]][:, real[1]]
            assert cells_of(sheet) == pytest.approx(weights.flatten().numpy(), rel=2e-3, abs=1e-4)
            is_whole = tracked.is_shares and sorted(own_keys) == list(range(PADDING[item], LENGTH))
            assert_figures(sheet["figures"], weights, own_rows, own_keys, TOKENS[item], is_whole)


@pytest.fixture(scope="module")
def layers():
    return small(num_hidden_layers=4)(**batch(), output_attentions=True).attentions


@pytest.mark.parametrize(
    ("view", "names", "labels"),
    [
        (lambda att: att[2][1, 3], ["Layer 2, head 3"], ["2.3"]),
        (lambda att: [each[1, :1] for each in att[2:]], ["Layer 2, head 0", "Layer 3, head 0"], ["2.0", "3.0"]),
        (lambda att: att[1].mean(1), ["Layer 1"], ["1"]),
        (lambda att: torch.stack([each.mean(1) for each in att[2:]]), ["Layer 2", "Layer 3"], ["2", "3"]),
        (lambda att: torch.stack(att).mean((0, 2)), [""], ["[0, 0]"]),
        (lambda att: att[3][:, 2:].dense(), ["", ""], ["[0, 0]", "[0, 1]"]),
    ],
)
def test_a_slice_has_its_true_name_or_none(layers, view, names, labels):
    item = told(view(layers))[-1]
    assert [(each["name"], each["label"]) for each in item["sheets"]] == list(zip(names, labels))


def test_heads_are_chosen_by_the_numbers_that_the_page_shows(layers):
    page = hfa.show([each[1, 2:] for each in layers[2:]]).to_html(heads=[(3, 2)])
    assert '"first":2' in page
    with pytest.raises(ValueError, match=r"head 0 of layer 3, which has \[2, 3\]"):
        hfa.show(layers[3][1, 2:]).to_html(heads=[(3, 0)])


def test_eager_s_tensors_have_no_figure_that_a_slice_would_falsify():
    eager = small(implementation="eager")(batch()["input_ids"][1:], output_attentions=True).attentions
    (item,) = told(eager[0][..., :6])
    assert all((each["shares"], each["figures"]) == (False, {}) for each in item["sheets"])


def test_relevance_is_plain_values_without_the_padding():
    output = small()(**batch(), output_attentions=True)
    a = output.attentions[1]
    a.retain_grad()
    output.logits.square().sum().backward()
    items = told((a * a.grad).abs())
    assert [each["padding"] for each in items] == [3, 0] and items[0]["sheets"][1]["name"] == "Layer 1, head 1"
    assert not any(each["shares"] or "sink" in each["figures"] for each in items[0]["sheets"])


@pytest.mark.parametrize("kind", ["llama", "mistral", "bloom", "bert"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_mean_knows_its_padding_and_keeps_it_in_a_file(kind, side, tmp_path):
    mean = torch.stack(small(kind)(**batch(side=side), output_attentions=True).attentions).mean((0, 2))
    hfa.save(mean, tmp_path / "a")
    for each in (mean, hfa.load(tmp_path / "a")):
        assert [item["padding"] for item in told(each)] == [3, 0]


@pytest.mark.parametrize("cache", [None, "static"])
def test_a_step_and_a_stitched_map_have_their_positions(cache):
    output = generate(small(), batch(), 3, cache_implementation=cache)
    tokens = [[f"t{each}" for each in row] for row in output.sequences.tolist()]
    step = told(output.attentions[-1], tokens)[0]
    keys, rows = step["axes"]
    assert (positions_of(rows), rows["tokens"], step["padding"]) == ([13], [f" {tokens[0][13]}"], 3)
    assert positions_of(keys)[:11] == list(range(3, 14)) and step["sheets"][0]["figures"]["sink"] == 0
    assert [item["padding"] for item in told(hfa.stitch(output)[0].mean(1))] == [3, 0]


def test_square_cross_attention_is_not_one_text():
    inputs = batch(side="right")
    crossed = small("t5")(**inputs, decoder_input_ids=inputs["input_ids"], output_attentions=True).cross_attentions
    item = told(torch.stack(crossed).mean(0))[0]
    assert [axis["length"] for axis in item["axes"]] == [9, 12] and "previous" not in item["sheets"][0]["figures"]


def test_tokens_must_fit_the_items(layers):
    tokens = [list("abcdefghijkl"), list("mnopqrstuvwx")]
    assert told(layers[0][1], tokens)[0]["axes"][0]["tokens"][0] == "m"
    for maps, cause in ((layers[0][[1, 0]], "reordered"), ([layers[0][0], layers[0][1]], "mix the items")):
        with pytest.raises(ValueError, match=cause):
            hfa.show(maps, tokens)


def test_a_user_s_mask_does_not_falsify_the_record():
    inputs, config = batch(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    tuned = peft.get_peft_model(small(), config)(**inputs, output_attentions=True).attentions
    item = told(tuned, attention_mask=inputs["attention_mask"])[0]
    assert positions_of(item["axes"][0])[:5] == [0, 1, 2, 3, 7] and item["sheets"][0]["figures"]["sink"] == 0
    unmasked = small()(inputs["input_ids"], output_attentions=True).attentions[0]
    item = told(unmasked, attention_mask=inputs["attention_mask"])[0]
    assert item["padding"] == 3 and "sink" not in item["sheets"][0]["figures"]
    assert told(unmasked[..., 2:, 2:], attention_mask=inputs["attention_mask"][:, 2:])[0]["padding"] == 1


def test_a_plain_module_is_not_taken_for_self_attention():
    module, (x, y) = torch.nn.MultiheadAttention(8, 2, batch_first=True), torch.randn(2, 1, 10, 8)
    with hfa.record(module) as maps:
        module(x, y, y, key_padding_mask=torch.arange(10)[None] > 6)
    (item,) = told(maps)
    assert [axis["length"] for axis in item["axes"]] == [7, 10] and "previous" not in item["sheets"][0]["figures"]


def test_every_step_of_a_beam_search_knows_its_padding():
    for step in generate(small(), batch(), 5, num_beams=2).attentions:
        assert [item["padding"] for item in told(step[0])] == [3, 3, 0, 0]


def test_a_transposed_map_is_shown_with_its_queries_down(layers):
    tokens = list("abcdefghijkl")
    assert told(layers[1][1].mT, tokens) == told(layers[1][1], tokens)


def test_a_slice_of_the_keys_keeps_its_place_in_a_picture():
    q, image = torch.randn(1, 1, 17, 4), torch.zeros(3, 64, 64)
    attention = hfa.attention(q, q, q)[1]
    (item,) = told(attention[..., :1, 7:], image=image)
    assert item["pictures"][0]["boxes"][0] == [0.5, 0.25, 0.75, 0.5] and item["axes"][0]["tokens"][0].strip() == "1,2"

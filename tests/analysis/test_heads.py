import datasets
import pandas as pd
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import hf_attn_scores as hfa

from ..support.models import pair, small
from ..support.texts import manual

TEXTS = ["one two three one two three one two", "a b", "", None, "to be or not to be that is it", "x"]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained("openai-community/gpt2")


@torch.no_grad()
def from_eager(eager, tokenizer):
    scores = {}
    for ids in (tokenizer(text).input_ids for text in TEXTS if text):
        p = torch.stack(eager(torch.tensor([ids]), output_attentions=True).attentions)[:, 0]
        for i, row in enumerate(p.unbind(2)):
            earlier = [j for j in range(1, i) if ids[j - 1 : j + 1] == ids[i - 1 : i + 1]]
            values = {
                "entropy": -torch.xlogy(row, row).sum(-1),
                "sink_mass": 1 - row.sum(-1),
                "first_token_mass": row[..., 0],
                "mean_distance": row @ (torch.arange(len(ids)) - i).abs().float(),
                **({"previous_token": row[..., i - 1]} if i else {}),
                **({"induction": row[..., earlier[-1] + 1]} if earlier else {}),
            }
            for name, value in values.items():
                scores.setdefault(name, []).append(value.flatten())
    return {name: torch.stack(values).mean(0).tolist() for name, values in scores.items()}


@pytest.mark.parametrize("kind", ["gpt_oss", "bert"])
@pytest.mark.parametrize("form", ["dataset", "stream", "strings"])
def test_scores_equal_those_from_eager(tokenizer, kind, form, capsys):
    model, eager = pair(kind, vocab_size=len(tokenizer))
    dataset = datasets.Dataset.from_dict({"text": TEXTS})
    dataset = {"dataset": dataset, "stream": dataset.to_iterable_dataset(), "strings": iter(TEXTS)}[form]
    table = pd.DataFrame(hfa.profile_heads(model.train(), tokenizer, dataset, batch_size=3))
    assert model.training and "text/s" in capsys.readouterr().err
    assert list(zip(table["layer"], table["head"])) == [(layer, head) for layer in range(2) for head in range(4)]
    for name, expected in from_eager(eager, tokenizer).items():
        assert table[name].tolist() == pytest.approx(expected, abs=1e-5)


def test_gpt2_s_known_heads_come_out_of_real_text(tokenizer):
    model = AutoModel.from_pretrained("openai-community/gpt2", attn_implementation="flash_scores")
    profile = hfa.profile_heads(model, tokenizer, [manual()[:3000], manual()[9000:20000]], max_length=5000)
    assert max(profile, key=lambda row: row.previous_token)[:2] == (4, 11)
    assert max(profile, key=lambda row: row.induction)[:2] in {(5, 5), (5, 1), (7, 10), (6, 9), (7, 2)}
    assert repr(profile).splitlines()[60].split()[:2] == ["4", "11"]
    (panel,) = (plot for plot in profile.plot().axes if plot.get_title() == "previous token")
    assert panel.images[0].get_array().argmax() == 4 * 12 + 11


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ("wikitext", {}, "load_dataset"),
        ({"train": TEXTS}, {}, r"dataset\['train'\]"),
        ([{"content": "a"}], {}, r"no column 'text'.*\['content'\]"),
        (["a", 7], {}, "Row 1"),
        (["", " \n"], {}, "no text to read"),
        (TEXTS, {"batch_size": 0}, "`batch_size`"),
    ],
)
def test_bad_input_is_named(tokenizer, dataset, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hfa.profile_heads(small(), tokenizer, dataset, progress=False, **options)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-bert/bert-base-uncased"])
def test_a_long_row_is_tokenised_only_as_far_as_it_is_read(name, side):
    tokenizer, lengths = AutoTokenizer.from_pretrained(name, truncation_side=side), []

    class Watched:
        model_max_length, truncation_side = tokenizer.model_max_length, side

        def __call__(self, text, **options):
            lengths.append(len(text))
            return tokenizer(text, **options)

    model, seen = small(vocab_size=len(tokenizer)), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].tolist()))
    for text in (manual()[:100_000], f"a{' ' * 20_000}{manual()[:80_000]}{' ' * 20_000}z"):
        hfa.profile_heads(model, Watched(), [text], max_length=32, progress=False)
        assert seen[-1] == tokenizer(text, truncation=True, max_length=32).input_ids
    assert max(lengths) < 100_000

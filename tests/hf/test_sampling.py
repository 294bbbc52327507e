import pytest
import torch

import hf_attn_scores as hfa

from ..support import oracle
from ..support.models import batch, generate, is_listened_to, pair, small
from ..support.oracle import assert_close


@pytest.mark.parametrize("layers", [[-1], [0, 1]])
@pytest.mark.parametrize("beams", [1, 2])
def test_statistics_equal_those_from_eager(layers, beams):
    (model, eager), seen = pair("gpt_oss"), []
    sampler = hfa.EntropySampler(model, lambda scores, statistics: seen.append(statistics) or scores, layers=layers)
    generate(model, batch(), output_attentions=False, logits_processor=[sampler], num_beams=beams)
    expected = generate(eager, batch(), output_logits=True, num_beams=beams)
    for statistics, logits, step in zip(seen, expected.logits, expected.attentions, strict=True):
        rows = [step[layer][:, :, -1] for layer in layers]
        distances = [(p - p.mean(1, keepdim=True)).abs().sum(-1) / 2 for p in rows]
        assert_close(statistics.logit_entropy, oracle.entropy(logits.softmax(-1)))
        assert_close(statistics.logit_varentropy, oracle.varentropy(logits.softmax(-1)))
        assert_close(statistics.attention_entropy, torch.cat([*map(oracle.entropy, rows)], 1).mean(1))
        assert_close(statistics.attention_varentropy, torch.cat([*map(oracle.varentropy, rows)], 1).mean(1))
        assert_close(statistics.head_agreement, 1 - torch.cat(distances, 1).mean(1))


def test_the_default_policy_is_colder_where_the_model_is_sure():
    model = small()
    sampler, scores = hfa.EntropySampler(model), torch.tensor([[30.0, 1, 0, 0, -torch.inf], [1.0, 1, 1, 1, -torch.inf]])
    model(**batch())
    sure, unsure = scores[:, 1] / sampler(None, scores)[:, 1]
    assert 0.5 <= sure < unsure <= 1.5
    assert generate(model, batch(), do_sample=True, logits_processor=[sampler]).sequences.shape == (2, 16)


@pytest.mark.parametrize("ends", [3, [3, 7]])
def test_no_policy_talks_past_any_end_token(ends):
    model = small()
    model.generation_config.eos_token_id = ends
    sampler, scores = hfa.EntropySampler(model, lambda scores, _: scores.neg_()), torch.eye(64)[[3, 7]]
    model(**batch())
    assert sampler(None, scores).amax(-1).tolist() == [1, 1 if ends == [3, 7] else 0]


def test_it_stops_watching_when_it_is_dropped():
    sampler = hfa.EntropySampler(small())
    assert is_listened_to()
    del sampler
    assert not is_listened_to()


def test_mistakes_are_named():
    model = small()
    with pytest.raises(RuntimeError, match="its own model"):
        generate(small(), batch(), logits_processor=[hfa.EntropySampler(model)])
    with pytest.raises(ValueError, match="`policy` must return scores"):
        generate(model, batch(), logits_processor=[hfa.EntropySampler(model, lambda scores, _: scores.argmax(-1))])

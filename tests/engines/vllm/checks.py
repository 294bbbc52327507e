from vllm import SamplingParams

from hf_attn_scores.vllm import generate

from ...support import oracle
from ...support.oracle import assert_close
from ..checkpoints import ENDING_PROMPTS, assert_like_eager, eager, eager_model, tokens

GREEDY = SamplingParams(temperature=0, max_tokens=3)


class Counted:
    def __init__(self, function):
        self._function, self.count = function, 0

    def __call__(self, *args):
        self.count += 1
        return self._function(*args)


def prompts(*each):
    return [{"prompt_token_ids": ids} for ids in each]


def read_by(output, choice=0):
    return [*output.prompt_token_ids, *output.outputs[choice].token_ids[:-1]]


def assert_all_like_eager(outputs, name):
    for output in outputs:
        for choice in output.outputs:
            assert_like_eager(choice.attentions, name, read_by(output, choice.index))


def assert_choices_work(llm, name, heads):
    def run(**options):
        return generate(llm, prompts(tokens(70)), GREEDY, **options)[0]

    output = run(heads=heads, rows="generated")
    expected, maps = eager(name, read_by(output)), output.outputs[0].attentions
    assert list(maps) == list(dict.fromkeys(layer for layer, _ in heads))
    for layer, attention in maps.items():
        assert_close(attention, expected[layer][:, [head for at, head in heads if at == layer], 69:], 1e-4)
    for rows in (slice(-5, -1), slice(3, 66), slice(500, None)):
        readouts = ["entropy", "sink_mass", "column_sum"]
        (reduced,) = run(layers=-1, heads=[3, 0], rows=rows, readout=readouts).outputs[0].attentions.values()
        p = expected[-1][:, [3, 0], rows]
        for readout, values in zip(readouts, (oracle.entropy(p), 1 - p.sum(3), p.sum(2))):
            assert_close(reduced[readout], values, 1e-4)


def assert_gpt_oss_works(llm):
    batch = prompts(tokens(90), tokens(33, skip=7), *ENDING_PROMPTS)
    params = SamplingParams(temperature=0, max_tokens=6)
    plain, outputs = llm.generate(batch, params), generate(llm, batch, params)
    replies = [output.outputs[0] for output in outputs]
    assert [each.token_ids for each in replies] == [output.outputs[0].token_ids for output in plain]
    assert_all_like_eager(outputs, "gpt_oss")
    assert (1 - replies[0].attentions[0].sum(-1)).max() > 0.3
    ends = eager_model("gpt_oss").generation_config.eos_token_id
    assert len(set(ends)) == 3
    assert [(each.finish_reason, each.token_ids[-1]) for each in replies[2:]] == [("stop", end) for end in ends]
    assert all(not set(each.token_ids[:-1]) & set(ends) for each in replies)

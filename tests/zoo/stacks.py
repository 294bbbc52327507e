"""What each attention module of a model is for, read from how eager behaves. Nothing here comes from hf_attn_scores."""

import re
from typing import NamedTuple

import torch

from .inputs import UNUSED_IDS, text_name
from .reference import call_behind, watching


class Stacks(NamedTuple):
    main: dict  # by block number: the self-attention of the decoder, or else of the text, or else of the only stack
    cross: list  # has the main stack's rows, and another sequence's keys
    encoder: list  # the self-attention of that other sequence
    tokens: int  # in the main stack, or in its shortest stage
    source_tokens: int  # in the other sequence


def _paths(calls):
    return list(dict.fromkeys(call.path for call in calls))


def _listed(output, name, calls):
    """The calls behind `output[name]`."""
    entries = (entry for entry in output.get(name) or () if isinstance(entry, torch.Tensor))
    return [call for entry in entries if (call := call_behind(entry, calls))]


def _of_text(subject, name, calls):
    """Both kinds have a row for each token, but only in self-attention does another token give other keys."""
    ids = subject.inputs[name].clone()
    of_text = [call.rows == ids.shape[1] for call in calls]
    if len(subject.inputs) == 1:
        return [call for call, is_of_text in zip(calls, of_text) if is_of_text], []
    ids[:, -2] = UNUSED_IDS[:, 0]
    with watching(subject.eager) as others:
        subject.run(subject.eager, subject.inputs | {name: ids})
    main, cross = [], []
    for call, other, is_of_text in zip(calls, others, of_text, strict=True):
        if is_of_text:
            (cross if torch.equal(call.keys, other.keys) else main).append(call)
    return main, cross


def _as_listed(output, calls):
    """A model may list only the last block of each stage, so the blocks beside a listed one count too."""
    listed = _listed(output, "decoder_attentions" if "decoder_attentions" in output else "attentions", calls)
    patterns = {re.sub(r"\d+", "", call.path) for call in listed}
    main = [call for call in calls if re.sub(r"\d+", "", call.path) in patterns]
    return main, _listed(output, "cross_attentions", calls)


def _numbered(model, paths):
    """By index in the list of blocks. If no list holds one module a block, as with stages, they count through."""
    for name, blocks in model.named_modules():
        if isinstance(blocks, torch.nn.ModuleList) and all(path.startswith(f"{name}.") for path in paths):
            numbers = {int(path.removeprefix(f"{name}.").partition(".")[0]): path for path in paths}
            if len(numbers) == len(paths):
                return numbers
    return dict(enumerate(paths))


def _does_eager_list_them_so(output, calls, stacks):
    listed = _listed(output, "decoder_attentions" if "decoder_attentions" in output else "attentions", calls)
    paths = [path for path in _paths(listed) if path not in stacks.cross]
    return paths == [path for _, path in sorted(stacks.main.items()) if path in paths]


def stacks_of(subject, output, calls, has_own_code):
    """`output` and `calls` are eager's on the subject's inputs."""
    name = None if "text_model_output" in output else text_name(subject.inputs)
    output = output.get("text_model_output") or output.get("language_model_outputs") or output
    main, cross = _of_text(subject, name, calls) if name else _as_listed(output, calls)
    tokens = subject.inputs[name].shape[1] if name else min((call.columns for call in main), default=0)
    source_tokens = min((call.columns for call in cross), default=0)
    encoder = [call for call in calls if call.rows == call.columns == source_tokens]
    stacks = Stacks(_numbered(subject.eager, _paths(main)), _paths(cross), _paths(encoder), tokens, source_tokens)
    if main and not _does_eager_list_them_so(output, calls, stacks):
        assert has_own_code  # Funnel pools its tokens, and BLIP lists its vision tower
        return stacks._replace(main={})
    return stacks

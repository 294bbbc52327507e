"""Running a Llama with and without a capture."""

import llama_cpp
import numpy as np

from hf_attn_scores.llama_cpp import capture

from ..checkpoints import assert_like_eager, tokens

F32 = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32}


def run(llama, ids, steps=4):
    """A prompt, then single steps. Returns the last logits."""
    llama.eval(ids[:-steps])
    for token in ids[-steps:]:
        llama.eval([token])
    return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llama.ctx, -1), (llama.n_vocab(),)).copy()


def assert_captures(llama, name, tolerance):
    """Reads batches on both sides of 32 tokens, and then single tokens."""
    ids = tokens(100)
    plain = run(llama, ids)
    llama.reset()
    with capture(llama) as attentions:
        assert np.array_equal(run(llama, ids), plain)
    assert_like_eager(attentions, name, ids, tolerance)

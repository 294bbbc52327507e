import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DynamicCache

from hf_attn_scores.hf.growing_cache import growing_cache

lengths = st.lists(st.integers(1, 300), min_size=1, max_size=4)


def extend(caches, counts):
    for count in counts:
        k, v = torch.randn(1, 2, count, 3), torch.randn(1, 2, count, 5)
        ours, theirs = (cache.update(k, v, 0) for cache in caches)
        assert all(map(torch.equal, ours, theirs))


@given(lengths, st.integers(0, 1200), lengths)
def test_it_holds_what_a_dynamic_cache_does_and_a_branch_leaves_its_source(first, shared, second):
    source, expected = growing_cache(), DynamicCache()
    extend((source, expected), first)
    shared, (layer,), start = min(shared, sum(first)), expected.layers, DynamicCache()
    start.update(layer.keys[:, :, :shared], layer.values[:, :, :shared], 0)
    extend((growing_cache(source, shared), start), second)
    extend((source, expected), [1])


def test_a_step_copies_nothing():
    cache = growing_cache()
    steps = [cache.update(*torch.randn(2, 1, 2, count, 4), 0)[0] for count in (1000, *[1] * 100)]
    assert len({keys.data_ptr() for keys in steps}) == 1

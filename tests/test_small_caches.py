"""The caches of planned calls and of edits stay small."""

from hf_attn_scores.small_caches import remember


def test_only_the_latest_entries_stay():
    cache = {}
    assert [remember(cache, key, -key) for key in range(20)] == [-key for key in range(20)]
    assert cache == {key: -key for key in range(12, 20)}

"""How many examples a property test runs."""

import os

from hypothesis import settings


def share_of(count):
    """A GPU compiles kernels for nearly every example, and other releases repeat the suite, so they take a share."""
    return max(1, int(count * float(os.environ.get("HF_ATTN_SCORES_TEST_SHARE", 1))))


def examples(count):
    return settings(max_examples=share_of(count))

"""With torchvision installed, Transformers has other image processors than the ones that the main tests use."""

import pytest

import hf_attn_scores as hfa

from ..support.vision import (
    CHATTING,
    FAMILIES,
    check_painted_spots,
    check_trace_against_eager,
    family,
    inputs_for,
    noise,
)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_painted_spot_changes_only_tokens_whose_boxes_touch_it(name):
    model, processor = family(name, backend="")
    for rows in ([[noise(size)]] for size in ((330, 140), (125, 301), (200, 200))):
        check_painted_spots(
            model, processor, rows, hfa.image_tokens(model, processor, inputs_for(processor, rows), rows)
        )


@pytest.mark.parametrize("name", CHATTING)
def test_a_trace_is_eager_s(name):
    check_trace_against_eager(name, backend="")

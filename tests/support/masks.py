"""Transformers' mask functions that our builder does not recognise, and the arguments that build a mask."""

import torch
from transformers import masking_utils as masks

LENGTH = 40
BLOCKS = torch.tensor([[-1] * 5 + [0] * 10 + [-1] * 5 + [1] * 8 + [2] * 12, [3] * 30 + [-1] * 10])
PACKED = torch.tensor([[0] * 7 + [1] * 30 + [2] * 3, [0] * 40])
UNKNOWN = {
    "prefix": masks.or_masks(masks.causal_mask_function, lambda b, h, q, kv: kv < 9 + b),
    "dilated": masks.and_masks(masks.causal_mask_function, lambda b, h, q, kv: (q - kv) % 3 == 0),
    "one far cell": lambda b, h, q, kv: (q == kv) | ((q == 33) & (kv == 11)),
    "scattered block": masks.or_masks(masks.causal_mask_function, masks.blockwise_overlay(BLOCKS % 2)),
    "apart": masks.or_masks(masks.sliding_window_bidirectional_overlay(0), masks.sliding_window_overlay(-4)),
}


def mask_arguments(function, first_query=0, first_key=0, **others):
    sizes = {"batch_size": 2, "q_length": LENGTH - first_query, "kv_length": LENGTH - first_key}
    return {**sizes, "q_offset": first_query, "kv_offset": first_key, "mask_function": function, **others}

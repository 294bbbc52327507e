"""Gives JAX attention in linear memory, with factors from which the exact probabilities are rebuilt."""

import importlib.util

if importlib.util.find_spec("jax") is None:
    raise ModuleNotFoundError('hf_attn_scores.jax needs JAX: pip install "hf-attn-scores[jax]"', name="jax")

from . import maxtext
from .factors import Factors, to_map
from .flax_adapter import flax_attention
from .function import attention

__all__ = ["Factors", "attention", "flax_attention", "maxtext", "to_map"]

"""Transformers' masks in O(N) memory: read from its closures, and carried to the layers as a tensor with no values."""

"""Holds what Transformers, vLLM and llama.cpp share: the Engine protocol, and the choice of layers, heads and rows."""

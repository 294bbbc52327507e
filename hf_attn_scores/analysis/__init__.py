"""Answers questions about a model that take more than one readout."""

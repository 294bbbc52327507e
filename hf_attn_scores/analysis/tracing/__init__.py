"""Finds the sentences of a document that an answer came from, on any engine."""

from .attribution import trace
from .results import AnswerToken, Source, Statement, Trace  # the pickles of version 0.1.0 look for these here

__all__ = ["AnswerToken", "Source", "Statement", "Trace", "trace"]

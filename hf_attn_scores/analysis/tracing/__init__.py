"""Finds the sentences of a document that an answer came from, on any engine."""

from .attribution import trace
from .results import AnswerToken, Source, Statement, Trace

__all__ = ["AnswerToken", "Source", "Statement", "Trace", "trace"]

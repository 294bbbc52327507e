"""Reads an RTF file. The libraries for it drop superscripts, struck text, headers and merged cells."""

from .groups import read_rtf

__all__ = ["read_rtf"]

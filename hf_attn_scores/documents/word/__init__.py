"""Reads a Word file (.docx) as Word shows it once its tracked changes are accepted."""

from .stories import read_word

__all__ = ["read_word"]

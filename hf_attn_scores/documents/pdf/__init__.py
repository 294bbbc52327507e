"""Reads the words that a person sees in a PDF, with its rows, its columns and a box for each word.

PDFium supplies glyphs, paths and renderings. `pages` leads a page through the other modules, in `process`'s child.
"""

from .process import read_pdf, render_pdf

__all__ = ["read_pdf", "render_pdf"]

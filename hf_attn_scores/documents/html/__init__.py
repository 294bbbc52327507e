"""Reads a web page as a desktop browser shows it, with no script run and nothing fetched."""

from .page import read_html

__all__ = ["read_html"]

"""Limits that come from the environment."""

import os
import re


def size_setting(name: str) -> float | None:
    """In bytes."""
    text = os.environ.get(name)
    if not text:
        return None
    match = re.fullmatch(r"\s*(\d+(?:\.\d*)?)\s*(?:([kmgt])(i?))?b?\s*", text.lower())
    if match is None:
        raise ValueError(f"{name} is {text!r}. Write a size such as 8GiB or 500MB, or a number of bytes.")
    number, prefix, binary = match.groups()
    return float(number) * (1024 if binary else 1000) ** (" kmgt".index(prefix) if prefix else 0)


def seconds_setting(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and (not text.isdecimal() or int(text) < 1):
        raise ValueError(f"{name} is {text!r}. Write a whole number of seconds, 1 or more.")
    return int(text) if text else None

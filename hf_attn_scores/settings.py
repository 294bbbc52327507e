"""Limits and switches that come from the environment."""

import os
import re


def size_setting(name: str) -> float | None:
    """The size in an environment variable, in bytes, or None if it is not set."""
    text = os.environ.get(name)
    if not text:
        return None
    match = re.fullmatch(r"\s*(\d+(?:\.\d*)?)\s*(?:([kmgt])(i?))?b?\s*", text.lower())
    if match is None:
        raise ValueError(f"{name} is {text!r}. Write a size such as 8GiB or 500MB, or a number of bytes.")
    number, prefix, binary = match.groups()
    return float(number) * (1024 if binary else 1000) ** (" kmgt".index(prefix) if prefix else 0)


def is_switched_on(name: str) -> bool:
    """Whether an environment variable that is on by default has been left so."""
    text = os.environ.get(name, "").strip()
    if text not in ("", "0", "1"):
        raise ValueError(f"{name} is {text!r}. Write 0 to turn it off, or 1 to leave it on.")
    return text != "0"


def seconds_setting(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and (not text.isdecimal() or int(text) < 1):
        raise ValueError(f"{name} is {text!r}. Write a whole number of seconds, 1 or more.")
    return int(text) if text else None

"""Makes other people's text safe to show in a terminal."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out escape sequences and direction overrides, so that they cannot act."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)

"""Tells a refusal that says why from any other error."""

import re

# From the message to a few words for the docs.
_REASONS = {
    r"has no layer that goes through": "The model computes attention in its own code",
}


def reason_refused(check, *arguments):
    """Runs `check`. Returns None if it passes."""
    try:
        check(*arguments)
    except (ValueError, KeyError) as error:
        for pattern, reason in _REASONS.items():
            if re.search(pattern, str(error)):
                return reason
        raise
    return None

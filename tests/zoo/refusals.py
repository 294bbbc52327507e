"""Tells a refusal that says why from any other error."""

import re

# From the message to a few words for the docs.
_REASONS = {
    r"[Nn]o attention was (found|seen)|attend in a way that": "Its attention is of a kind that cannot be seen",
    r"none is plainly its decoder": "Several stacks, none plainly the decoder: name paths",
    r"Not every layer that reads the encoder's": "The encoder's tokens reach layers that cannot be seen or told apart",
    r"cannot tell which token each key": "The keys fit neither the mask nor the cache",
    r"positions of its columns are unknown\.": "The cache was pruned or compressed",
    r"or else it is of another kind": "Some layers are of another kind",
    r"attentions are not maps": "The attentions are not [batch, heads, queries, keys]",
    r"has no attentions from generate": "No attentions are returned",
    r"attends to keys that are not among the tokens": "Some keys are not tokens",
    r"positions that output.sequences does not have": "The model reads positions that are not in `sequences`",
    r"generate returned rows for": "Rows of the prompt are missing",
    r"were sliced after the model made them": "The model slices its maps",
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

import functools
from pydoc_data.topics import topics

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def manual():
    """Python's own language reference: long, real text that every machine has."""
    return "\n".join(topics.values())

import functools
from pydoc_data.topics import topics

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@functools.cache
def manual():
    """Python's own language reference: long, real text that every machine has."""
    return "\n".join(topics.values())


FACT, QUESTION = "The access code for the north gate is 48213.", "What is the access code for the north gate?"


def with_a_fact():
    return f"{topics['assert']}\n{FACT}\n\n{topics['pass']}"

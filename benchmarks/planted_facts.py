"""Facts to plant in Python's manual, with a question for each. All are invented, and the labels are model-labelled."""

import random
from pydoc_data.topics import topics
from typing import Any, NamedTuple

from hf_attn_scores.analysis.sentences import sentence_spans

# The fact, the question, and two sets of (subject, value): the one that is asked about, and a distractor.
_FACTS = [
    (
        "The access code for the {} is {}.",
        "What is the access code for the {}?",
        ("north gate", "48213"),
        ("boiler room", "90576"),
    ),
    (
        "The {} was painted {} last spring.",
        "What colour was the {} painted?",
        ("lighthouse", "turquoise"),
        ("bandstand", "crimson"),
    ),
    (
        "The train to {} leaves from platform {}.",
        "Which platform does the train to {} leave from?",
        ("Lisbon", "47"),
        ("Krakow", "83"),
    ),
    ("The {} is kept in the {}.", "Where is the {} kept?", ("spare key", "greenhouse"), ("old telescope", "attic")),
    (
        "The {} festival is held in {}.",
        "In which month is the {} festival held?",
        ("lantern", "November"),
        ("kite", "April"),
    ),
    ("The {} weighs {} kilograms.", "How much does the {} weigh?", ("bronze bell", "740"), ("marble fountain", "315")),
    ("The {} team's mascot is a {}.", "What is the {} team's mascot?", ("rowing", "pelican"), ("fencing", "badger")),
    (
        "The secret ingredient of the {} is {}.",
        "What is the secret ingredient of the {}?",
        ("soup", "saffron"),
        ("cake", "cardamom"),
    ),
    ("The {} was built in {}.", "When was the {} built?", ("stone bridge", "1764"), ("wooden mill", "1823")),
    ("The {} is shipped from {}.", "Where is the {} shipped from?", ("copper wire", "Chile"), ("green tea", "Vietnam")),
    (
        "The password for the {} network is {}.",
        "What is the password for the {} network?",
        ("library", "marmalade"),
        ("hotel", "avalanche"),
    ),
    (
        "The {} club meets every {}.",
        "On which day does the {} club meet?",
        ("chess", "Thursday"),
        ("pottery", "Saturday"),
    ),
]


class Case(NamedTuple):
    context: str
    question: str
    value: str
    fact: str
    has_distractor: bool


def cases(tokenizer: Any, count: int, seed: int = 0, lengths: tuple[int, int] = (1000, 6000)) -> list[Case]:
    """Every second case has a distractor. Lengths, in tokens, are spread evenly on a logarithmic scale."""
    generator, made = random.Random(seed), []
    manual = tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False).input_ids
    for number in range(count):
        fact, question, *pairs = _FACTS[number // 2 % len(_FACTS)]
        generator.shuffle(pairs)
        length = round(lengths[0] * (lengths[1] / lengths[0]) ** generator.random())
        first = generator.randrange(len(manual) - length)
        text = tokenizer.decode(manual[first : first + length])
        sentences = [text[start:end] for start, end in sentence_spans(text)]
        for pair in pairs[: 1 + number % 2]:
            after = generator.choice([index for index, each in enumerate(sentences) if each.endswith(".")])
            sentences.insert(after + 1, fact.format(*pair))
        subject, value = pairs[0]
        made.append(Case(" ".join(sentences), question.format(subject), value, fact.format(*pairs[0]), number % 2 == 1))
    return made

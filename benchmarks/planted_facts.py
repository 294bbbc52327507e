"""Facts to plant in real text, with a question for each. All are invented, and the labels are model-labelled."""

import importlib
import inspect
import random
from typing import Any, NamedTuple

from hf_attn_scores.documents.passages import sentence_spans

_MODULES = ("difflib", "doctest", "imaplib", "smtplib", "statistics", "mailbox", "optparse", "tarfile")
# The fact, the question, and two sets of (subject, value): the one that is asked about, and a distractor.
_FACTS = [
    ("Doctor {} treats {}.", "What does Doctor {} treat?", ("Okafor", "migraines"), ("Lindqvist", "asthma")),
    ("The {} ferry carries {} cars.", "How many cars does the {} ferry carry?", ("morning", "86"), ("evening", "132")),
    ("Our {} was named {}.", "What was our {} named?", ("tortoise", "Biscuit"), ("parrot", "Admiral")),
    ("The {} is made of {}.", "What is the {} made of?", ("trophy", "pewter"), ("staircase", "walnut")),
    ("Lessons in {} cost {} euros.", "What do lessons in {} cost?", ("sailing", "64"), ("archery", "29")),
    ("The {} closes at {}.", "At what time does the {} close?", ("bakery", "4:45"), ("pharmacy", "9:20")),
    ("The {} was written by {}.", "Who wrote the {}?", ("anthem", "Mirela Novak"), ("charter", "Farid Haddad")),
    ("Flight {} was diverted to {}.", "Where was flight {} diverted to?", ("KX41", "Tallinn"), ("LM77", "Porto")),
    ("The {} is allergic to {}.", "What is the {} allergic to?", ("gardener", "walnuts"), ("pilot", "shellfish")),
    ("The {} is {} metres deep.", "How deep is the {}?", ("quarry", "57"), ("reservoir", "193")),
    ("The {} speaks fluent {}.", "Which language does the {} speak?", ("caretaker", "Welsh"), ("chef", "Finnish")),
    ("The {} failed because of {}.", "Why did the {} fail?", ("harvest", "hail"), ("launch", "corrosion")),
]


def _documentation() -> str:
    """The docstrings of some of Python's modules: long, real text that every machine has."""
    owners = [importlib.import_module(name) for name in _MODULES]
    owners += [each for module in owners for each in vars(module).values() if inspect.getmodule(each) is module]
    owners += [each for owner in owners if inspect.isclass(owner) for each in vars(owner).values() if callable(each)]
    return " ".join(" ".join(dict.fromkeys(each.__doc__ or "" for each in owners)).split())


class Case(NamedTuple):
    context: str
    question: str
    value: str
    fact: str
    has_distractor: bool


def cases(tokenizer: Any, count: int, seed: int = 0, lengths: tuple[int, int] = (1000, 6000)) -> list[Case]:
    """Every second case has a distractor. Lengths, in tokens, are spread evenly on a logarithmic scale."""
    generator, made = random.Random(seed), []
    manual = tokenizer(_documentation(), verbose=False).input_ids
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

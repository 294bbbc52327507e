"""Invented forms, tables and prose to extract JSON from. The generator knows the line that each field came from."""

import json
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_GIVEN = "Ada Bruno Chiara Dmitri Efua Farid Greta Hiro Ines Jonas Kavya Lars Mirela Noor Oskar Priya".split()  # noqa: SIM905
_FAMILY = "Byrne Okafor Lindqvist Tanaka Moreau Haddad Novak Castillo Whitlock Adeyemi Kowalski Ferraro".split()  # noqa: SIM905
_TOWNS = "Tromso Porto Ghent Dundee Tartu Bergamo Leiden Cork Graz Split Malmo Nantes Bilbao Turku".split()  # noqa: SIM905
_GOODS = "hinges brackets washers dowels clamps chisels rivets gaskets pulleys trowels bearings nozzles".split()  # noqa: SIM905
_MONTHS = "January February March April June July August September October November December".split()  # noqa: SIM905

Draw = Callable[[random.Random], Any]
_person: Draw = lambda g: f"{g.choice(_GIVEN)} {g.choice(_FAMILY)}"  # noqa: E731
_date: Draw = lambda g: f"{g.randint(1, 28)} {g.choice(_MONTHS)} {g.randint(2019, 2027)}"  # noqa: E731

# A field's key, its label on a form, its sentence, and how its value is drawn.
_FIELDS: list[tuple[str, str, str, Draw]] = [
    ("tenant", "Tenant", "The flat is let to {}.", _person),
    ("landlord", "Landlord", "It is owned by {}.", _person),
    ("agent", "Letting agent", "Repairs are arranged by {}.", _person),
    ("city", "Town", "The building stands in the centre of {}.", lambda g: g.choice(_TOWNS)),
    ("rent", "Monthly rent", "The rent is {} euros a month.", lambda g: g.randint(600, 2400)),
    ("deposit", "Deposit", "A deposit of {} euros is held.", lambda g: g.randint(2500, 7000)),
    ("start", "Start date", "The lease begins on {}.", _date),
    ("signed", "Signed on", "Both parties signed on {}.", _date),
    ("notice_days", "Days of notice", "Either side may leave after {} days.", lambda g: g.randint(20, 95)),
    ("area", "Floor area", "It has {} square metres.", lambda g: g.randint(100, 240)),
    ("phone", "Telephone", "In an emergency, ring {}.", lambda g: f"555-01{g.randint(10, 99)}"),
    ("reference", "Reference", "Payments must quote {}.", lambda g: f"{g.choice('KLMR')}X-{g.randint(1000, 9999)}"),
    ("bank", "Bank", "The account is with {}.", lambda g: f"{g.choice(_FAMILY)} Savings"),
    ("heating", "Heating", "The rooms are warmed by {}.", lambda g: g.choice(["gas", "a heat pump", "wood pellets"])),
]


class Extraction(NamedTuple):
    context: str
    question: str
    answer: str
    lines: dict[str, tuple[str, str]]  # each path's value, and the line that has it


def _fields(generator: random.Random, is_form: bool) -> Extraction:
    drawn = [(key, label, sentence, draw(generator)) for key, label, sentence, draw in _FIELDS]
    generator.shuffle(drawn)
    lines = {key: (str(v), f"{label}: {v}" if is_form else sentence.format(v)) for key, label, sentence, v in drawn}
    wanted = {key: value for key, _, _, value in generator.sample(drawn, generator.randint(5, len(drawn)))}
    context = "LEASE\n\n" + ("\n" if is_form else " ").join(line for _, line in lines.values())
    question = f"Give these as JSON: {', '.join(wanted)}."
    return Extraction(context, question, json.dumps(wanted, indent=generator.choice([None, 2])), lines)


def _table(generator: random.Random) -> Extraction:
    numbers = iter(generator.sample(range(11, 990), 16))
    rows = [
        {"item": item, "supplier": town, "quantity": next(numbers), "price": next(numbers)}
        for item, town in zip(generator.sample(_GOODS, 8), generator.sample(_TOWNS, 8))
    ]

    def line(row: dict[str, Any]) -> str:
        return f"| {' | '.join(map(str, row.values()))} |"

    wanted = generator.sample(rows, 3)
    context = "# Stock\n\n| Item | Supplier | Quantity | Price |\n|---|---|---|---|\n" + "\n".join(map(line, rows))
    question = f"Give the rows for {', '.join(str(row['item']) for row in wanted)} as JSON."
    lines = {f"items.{n}.{key}": (str(value), line(row)) for n, row in enumerate(wanted) for key, value in row.items()}
    return Extraction(context, question, f"```json\n{json.dumps({'items': wanted}, indent=2)}\n```", lines)


def extractions(kind: str, count: int, seed: int) -> Iterator[Extraction]:
    generator = random.Random(seed)
    return (_table(generator) if kind == "tables" else _fields(generator, kind == "forms") for _ in range(count))

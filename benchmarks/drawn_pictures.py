"""Draws forms, receipts and scenes, with questions whose answers lie in known boxes.

The method was chosen on the `TUNING` kinds. The `HELD_BACK` ones have other layouts, fonts, words and questions.
"""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import matplotlib
from PIL import Image, ImageDraw, ImageFont

Box = tuple[float, float, float, float]
_FONTS = Path(matplotlib.get_data_path(), "fonts", "ttf")
_COLOURS = {"red": "#d62020", "green": "#1f9d3a", "blue": "#1f4fd6", "yellow": "#f2d313", "purple": "#8a2bc2"}


class Question(NamedTuple):
    text: str
    answer: str
    box: Box  # of the value alone, without its label, or of the thing that is asked about

    def is_answered_by(self, reply: str) -> bool:
        return re.search(rf"(?<!\w){re.escape(self.answer)}(?!\w)", reply, re.I) is not None


class Drawn(NamedTuple):
    kind: str
    image: Image.Image
    questions: list[Question]


class _Sheet:
    def __init__(self, size: tuple[int, int], colour: str, font: str) -> None:
        self.image, self._font = Image.new("RGB", size, colour), font
        self.pen = ImageDraw.Draw(self.image)

    def write(self, x: float, y: float, text: str, size: int, anchor: str = "la", colour: str = "#111") -> Box:
        font = ImageFont.truetype(_FONTS / f"{self._font}.ttf", size)
        self.pen.text((x, y), text, colour, font, anchor)
        return self.pen.textbbox((x, y), text, font, anchor)

    def scanned(self, chance: random.Random) -> Image.Image:
        """Adds a scanner's dust."""
        for _ in range(400):
            x, y = (chance.uniform(0, side) for side in self.image.size)
            self.pen.ellipse((x, y, x + 1.5, y + 1.5), "#999")
        return self.image


def _places(chance: random.Random, size: tuple[int, int], count: int, margin: int) -> list[tuple[float, float]]:
    """Centres in different cells of a 3 x 3 grid, each `margin` from its cell's sides."""
    width, height = size[0] / 3, size[1] / 3
    return [
        (
            cell % 3 * width + chance.uniform(margin, width - margin),
            cell // 3 * height + chance.uniform(margin, height - margin),
        )
        for cell in chance.sample(range(9), count)
    ]


def _price(chance: random.Random) -> str:
    return f"{chance.uniform(2, 90):.2f}"


def listed_form(chance: random.Random) -> Drawn:
    sheet = _Sheet(chance.choice([(800, 1000), (1000, 760)]), "white", "DejaVuSans")
    fields = {
        "name": chance.choice(["Maria Lopez", "Tom Becker", "Aisha Khan", "Peter Novak"]),
        "city": chance.choice(["Lisbon", "Denver", "Oslo", "Nairobi"]),
        "order number": str(chance.randint(10000, 99999)),
        "product": chance.choice(["Kettle", "Ladder", "Printer", "Blanket"]),
        "quantity": str(chance.randint(11, 99)),
        "phone": f"555-{chance.randint(1000, 9999)}",
        "status": chance.choice(["Shipped", "Pending", "Cancelled"]),
    }
    sheet.write(60, 40, "ORDER FORM", 44)
    questions, left, step = [], chance.randint(40, 200), (sheet.image.height - 170) / len(fields)
    for line, label in enumerate(chance.sample(list(fields), len(fields))):
        sheet.write(left, 140 + line * step, f"{label.capitalize()}:", 30)
        box = sheet.write(left + 290, 140 + line * step, fields[label], 30)
        questions.append(Question(f"What is the {label}?", fields[label], box))
    return Drawn("form", sheet.image, questions)


def shop_receipt(chance: random.Random) -> Drawn:
    sheet, questions = _Sheet((640, 960), "#fbfaf5", "DejaVuSansMono"), []
    sheet.write(320, 50, "CORNER SHOP", 40, "ma")
    for line, item in enumerate(chance.sample(["Milk", "Bread", "Cheese", "Apples", "Rice", "Soap", "Eggs", "Tea"], 7)):
        sheet.write(60, 170 + 90 * line, item, 32)
        box = sheet.write(580, 170 + 90 * line, price := _price(chance), 32, "ra")
        questions.append(Question(f"What is the price of the {item.lower()}?", price, box))
    sheet.write(60, 840, "TOTAL", 36)
    box = sheet.write(580, 840, total := f"{sum(float(each.answer) for each in questions):.2f}", 36, "ra")
    return Drawn("receipt", sheet.image, [*questions, Question("What is the total?", total, box)])


def shapes(chance: random.Random) -> Drawn:
    sheet, questions = _Sheet((960, 720), "#eeeeee", "DejaVuSans-Bold"), []
    *places, (x, y) = _places(chance, sheet.image.size, 4, 90)
    box = sheet.write(x, y, word := chance.choice(["EXIT", "OPEN", "SALE", "TAXI"]), 48, "mm")
    questions.append(Question("What word is written in the image?", word, box))
    for (x, y), name, colour in zip(places, ("circle", "square", "triangle"), chance.sample(list(_COLOURS), 3)):
        corners = {"circle": 60, "square": 4, "triangle": 3}[name]
        sheet.pen.regular_polygon((x, y, 70), corners, fill=_COLOURS[colour])
        questions.append(Question(f"What color is the {name}?", colour, (x - 60, y - 60, x + 60, y + 55)))
    return Drawn("scene", sheet.image, questions)


def boxed_form(chance: random.Random) -> Drawn:
    sheet = _Sheet(chance.choice([(1100, 800), (900, 1150), (960, 960)]), "#f4f1e8", "DejaVuSerif")
    fields = [
        ("Surname", "What is the guest's surname?", chance.choice(["Okafor", "Lindgren", "Moreau", "Tanaka", "Walsh"])),
        ("Room", "Which room does the guest have?", str(chance.randint(101, 899))),
        ("Country", "Which country is the guest from?", chance.choice(["Canada", "Brazil", "Poland", "Japan"])),
        ("Occupation", "What is the guest's occupation?", chance.choice(["Dentist", "Pilot", "Teacher", "Farmer"])),
        ("Passport", "Give the passport number.", f"K{chance.randint(100000, 999999)}"),
        ("Arrival", "On which day is the arrival?", chance.choice(["Monday", "Thursday", "Saturday"])),
        ("Car", "What make is the car?", chance.choice(["Toyota", "Volvo", "Renault", "Honda"])),
        ("Deposit", "How much was the deposit?", str(chance.randint(1000, 4000))),
    ]
    width, height = (sheet.image.width - 80) / 2, (sheet.image.height - 170) / 4
    sheet.write(sheet.image.width / 2, 40, "Hotel Registration Card", 40, "ma")
    questions = []
    for cell, (label, question, value) in enumerate(chance.sample(fields, len(fields))):
        x, y = 40 + cell % 2 * width, 130 + cell // 2 * height
        sheet.pen.rectangle((x, y, x + width, y + height), outline="#444", width=2)
        sheet.write(x + 14, y + 12, label, 26, colour="#444")
        box = sheet.write(x + chance.uniform(20, 160), y + chance.uniform(60, height - 56), value, 36, colour="#14267a")
        questions.append(Question(question, value, box))
    return Drawn("form", sheet.scanned(chance), questions)


def restaurant_bill(chance: random.Random) -> Drawn:
    sheet = _Sheet((chance.choice([700, 820]), 1100), "#f7f7f7", "STIXGeneral")
    right, top = sheet.image.width - 70, chance.randint(30, 90)
    name, waiter = chance.choice(["Bellavista", "Marigold", "Neptune"]), chance.choice(["Sofia", "Daniel", "Grace"])
    questions = [Question("What is the restaurant called?", name, sheet.write(70, top, name, 56))]
    sheet.write(70, top + 100, "Waiter", 34)
    questions.append(Question("Who was the waiter?", waiter, sheet.write(190, top + 100, waiter, 34)))
    sheet.write(right - 170, top + 100, "Table", 34)
    table = str(chance.randint(11, 60))
    questions.append(Question("What is the table number?", table, sheet.write(right, top + 100, table, 34, "ra")))
    sheet.pen.line((70, top + 170, right, top + 170), "#333", 2)
    dishes = chance.sample(["Soup", "Pizza", "Salad", "Steak", "Coffee", "Pasta", "Wine", "Cake"], 5)
    for line, dish in enumerate([*dishes, "Tip", "Tax"]):
        y = top + 210 + 95 * line + 60 * (line >= len(dishes))
        sheet.write(70, y, dish, 38)
        box = sheet.write(right, y, f"${(price := _price(chance))}", 38, "ra")
        questions.append(Question(f"How much was the {dish.lower()}?", price, box))
    return Drawn("receipt", sheet.scanned(chance), questions)


def street(chance: random.Random) -> Drawn:
    sheet = _Sheet(chance.choice([(1080, 780), (900, 900)]), "#dcecf7", "DejaVuSerif-Bold")
    pen, (width, height) = sheet.pen, sheet.image.size
    pen.rectangle((0, height / 3, width, height), "#cfc9bb")
    house, car, balloon = chance.sample(list(_COLOURS), 3)
    places, questions = iter(_places(chance, (width, height), 5, 110)), []
    x, y = next(places)
    pen.rectangle((x - 65, y - 20, x + 65, y + 80), _COLOURS[house])
    pen.polygon([(x - 80, y - 20), (x, y - 85), (x + 80, y - 20)], _COLOURS[house], "#222")
    pen.rectangle((x - 45, y + 25, x - 10, y + 80), "#3a2a1a")
    pen.rectangle((x + 12, y + 5, x + 48, y + 40), "white")
    questions.append(Question("What color is the house?", house, (x - 80, y - 85, x + 80, y + 80)))
    x, y = next(places)
    pen.rounded_rectangle((x - 90, y - 10, x + 90, y + 35), 12, _COLOURS[car])
    pen.polygon([(x - 55, y - 10), (x - 35, y - 45), (x + 35, y - 45), (x + 60, y - 10)], "white", _COLOURS[car], 7)
    for wheel in (x - 50, x + 50):
        pen.circle((wheel, y + 35), 19, "#111")
    questions.append(Question("What color is the car?", car, (x - 90, y - 45, x + 90, y + 54)))
    x, y = next(places)
    pen.line((x, y, x + 6, y + 85), "#222", 2)
    pen.ellipse((x - 42, y - 80, x + 42, y + 20), _COLOURS[balloon])
    questions.append(Question("What color is the balloon?", balloon, (x - 42, y - 80, x + 42, y + 20)))
    x, y = next(places)
    pen.line((x, y, x, y + 95), "#555", 8)
    pen.circle((x, y), 55, "white", "#c00", 9)
    limit = chance.choice(["30", "50", "70", "90"])
    questions.append(Question("What is the speed limit?", limit, sheet.write(x, y, limit, 46, "mm")))
    x, y = next(places)
    pen.line((x, y, x, y + 95), "#555", 8)
    pen.polygon([(x - 105, y - 32), (x + 80, y - 32), (x + 108, y), (x + 80, y + 32), (x - 105, y + 32)], "#222")
    town = chance.choice(["Dover", "Milan", "Boston", "Paris"])
    questions.append(
        Question("Which town does the arrow point to?", town, sheet.write(x - 8, y, town, 38, "mm", "white"))
    )
    return Drawn("scene", sheet.image, questions)


Kind = Callable[[random.Random], Drawn]
TUNING, HELD_BACK = (listed_form, shop_receipt, shapes), (boxed_form, restaurant_bill, street)


def pictures(kinds: tuple[Kind, ...], count: int, questions: int) -> Iterator[Drawn]:
    """Takes the kinds in turn, and keeps some of each picture's questions."""
    for number in range(count):
        drawn = kinds[number % len(kinds)](chance := random.Random(number))
        yield drawn._replace(questions=chance.sample(drawn.questions, min(questions, len(drawn.questions))))

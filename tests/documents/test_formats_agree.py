"""Random documents read alike in every format, and damaged ones get a refusal and nothing worse."""

import contextlib
import random
import re

import pytest

from .making import blocks, docx, paragraph, read, run

# How each look is written in HTML and Word, and how its digits read.
LOOKS = {
    "plain": ("<b>{}</b>", "<w:b/>", lambda digits: digits),
    "raised": ("<sup>{}</sup>", '<w:vertAlign w:val="superscript"/>', lambda digits: digits.translate(UP)),
    "struck": ("<s>{}</s>", "<w:strike/>", lambda digits: f" ~~{digits}~~ "),
    "hidden": ("<i hidden>{}</i>", "<w:vanish/>", lambda digits: ""),
}
UP = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


def random_files(rng):
    """Gives one document in two formats, and the paragraphs that it shows."""
    page = word = ""
    expected = []
    for _ in range(rng.randint(1, 4)):
        looks = [look for _ in range(rng.randint(1, 4)) for look in ("plain", rng.choice(list(LOOKS)))]
        runs = [(str(rng.randrange(1000)), *LOOKS[look]) for look in looks]
        page += "<p>" + "".join(tag.format(digits) for digits, tag, *_ in runs)
        word += paragraph(*(run(digits, properties) for digits, _, properties, *_ in runs))
        expected.append("".join(spell(digits) for digits, *_, spell in runs).strip())
    return {"a.html": page.encode(), "a.docx": docx(word)}, expected


@pytest.mark.parametrize("seed", range(4))
def test_no_number_changes_in_any_format(seed):
    rng = random.Random(seed)
    for _ in range(20):
        files, expected = random_files(rng)
        assert {name: blocks(read(name, data)) for name, data in files.items()} == dict.fromkeys(files, expected)


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_file_is_read_or_refused(seed):
    rng = random.Random(seed)
    for name, data in (item for _ in range(20) for item in random_files(rng)[0].items()):
        damaged = bytearray(data)
        for _ in range(3):
            damaged[rng.randrange(len(damaged))] = rng.choice(b"<>{}\\ 09az")
        with contextlib.suppress(ValueError):
            assert not re.search("[\0\1]", read(name, bytes(damaged)))

"""An RTF file reads as a word processor shows it."""

import pytest

from .making import blocks, places, read, rtf

SEEN = {
    "code pages": (r"caf\'e9 {\f1 \'e4\'e0} {\f3 \'95\\}", "café да 表"),
    "unicode": (r"\u8364\'805 {\uc2\u20013??}\u-10179?\u-8638?", "€5 中🙂"),
    "escapes": ("\\{a\\}\\~b\\_1 co\\-op\\tab c\\line d\r\ne", "{a} b-1 coop\tc\nde"),
    "scripts": (r"10{\super 3} H\sub 2\nosupersub O 5\up6 2\up0 .", "10³ H₂O 5²."),
    "struck": (r"\strike 940\strike0 990", "~~940~~ 990"),
    "hidden and deleted": (r"{\deleted 40}32\v x\plain .", "32."),
    "a field": (r'{\field{\*\fldinst HYPERLINK "x"}{\fldrslt here}}', "here"),
    "a check box": (r"{\field{\*\fldinst FORMCHECKBOX{\*\formfield{\fftype1\ffres1}}}{\fldrslt}}Pets", "☒ Pets"),
    "a drop-down": (r"{\field{\*\fldinst{\*\formfield{\fftype2\ffres1{\*\ffl Red}{\*\ffl Blue}}}}}", "Blue"),
    "symbols": (r"5 {\f2 m}m", "5 μm"),
    "a numbered item": (r"{\listtext 4.\tab}Keys", "4. Keys"),
    "bare UTF-8": ("Łódź 5 µm 🙂", "Łódź 5 µm 🙂"),
    "a heading by style": (r"{\stylesheet{\s2 heading 2;}{\*\cs3 Link;}}\pard\s2 Fees\par", "## Fees"),
    "a bullet": (r"{\pntext\f2\'b7\tab}Keys", "- Keys"),
}


@pytest.mark.parametrize(("body", "expected"), SEEN.values(), ids=SEEN)
def test_text_reads_as_it_is_shown(body, expected):
    assert blocks(read("a.rtf", rtf(body))) == [expected]


def test_footnotes_and_endnotes_are_counted_apart():
    body = r"\aftnnrlc a{\chftn{\footnote\ftnalt\chftn  End.}} b{\chftn{\footnote\chftn  Foot.}}"
    assert blocks(read("a.rtf", rtf(body))) == ["a[i] b[1]", "[i] End.", "[1] Foot."]


def test_merged_cells_give_each_row_whole():
    body = (
        r"\trowd\cellx10\cellx30\intbl Region\cell Sales\cell\row"
        r"\trowd\clvmgf\cellx10\cellx20\cellx30 North\cell 2020\cell 5\cell\row"
        r"\trowd\clvmrg\cellx10\cellx20\cellx30\cell 2021\cell 7\cell\row\pard After"
    )
    expected = ["| Region | Sales | Sales |", "| North | 2020 | 5 |", "| North | 2021 | 7 |", "After"]
    assert blocks(read("a.rtf", rtf(body))) == expected


def test_headers_notes_and_text_boxes_are_read_and_pictures_reported():
    document = read(
        "a.rtf",
        rtf(
            r"{\header PO-1\par}{\headerf Switched off}{\footer VAT}\outlinelevel0 Fees\par\pard "
            r"5{\super\chftn{\*\footnote\chftn  Net.}}{\*\shppict{\pict\bin2 }}}}{\nonshppict{\pict 00}}"
            r"{\shp{\*\shpinst{\sp{\sn a}{\sv 1}}{\shptxt Boxed}}{\shprslt Boxed}}"
        ),
    )
    assert blocks(document) == ["PO-1", "# Fees", "5[1]", "Boxed", "[1] Net.", "VAT"]
    assert places(document)[3:] == ["text box", "footnote 1", "footer"] and document.unread == ("1 picture",)

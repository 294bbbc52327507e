"""Follows the groups and control words of an RTF file, and sends each piece of text to its story."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from ..decoding import notes_on_stray_bytes
from ..document import Document
from ..flow import Marks, Paragraph, in_region
from ..limits import DEPTH
from ..numerals import numeral
from ..outline import outlined
from ..symbols import TICKED, UNTICKED, as_printed, is_symbol_font
from ..tally import Tally
from .stories import CellFormat, Story
from .tokens import CODE_PAGES, decoded, tokens_of

_SIGNS = {
    **{"tab": "\t", "line": "\n", "page": "\n", "column": "\n", "~": "\xa0", "_": "-", "bullet": "•"},
    **{"emdash": "\u2014", "endash": "\u2013", "emspace": " ", "enspace": " ", "qmspace": " ", "zwnj": "\u200c"},
    **{"lquote": "\u2018", "rquote": "\u2019", "ldblquote": "\u201c", "rdblquote": "\u201d", "zwj": "\u200d"},
}
_SKIPPED = {
    *("colortbl", "info", "listtable", "revtbl", "nonshppict", "shprslt", "nonesttables", "pn"),
    *("xe", "tc", "txe", "rxe", "ftnsep", "ftnsepc", "aftnsep", "aftnsepc", "generator", "filetbl"),
}
_UNREAD = {
    **{"pict": "picture", "NeXTGraphic": "picture", "object": "embedded object"},
    **{"mmath": "equation", "annotation": "comment"},
}
# A group that begins with \* is skipped, unless it is one that holds something to show.
_ENTERED = {"shpinst", "shppict", "nesttableprops", "do"}
_MARGINS = {f"{kind}{page}": kind for kind in ("header", "footer") for page in ("", "l", "r", "f")}
_SWITCHES = {"v": "is_hidden", "deleted": "is_deleted", "strike": "is_struck", "striked": "is_struck"}
_NOTE_STYLES = {
    "nalc": "lowerLetter",
    "nauc": "upperLetter",
    "nrlc": "lowerRoman",
    "nruc": "upperRoman",
    "nchi": "chicago",
}
_NOTE_SETTINGS = [prefix + code for prefix in ("ftn", "aftn") for code in ("start", *_NOTE_STYLES)]
_SETTINGS = {"rtf", "deff", "titlepg", "facingp", "fftype", "ffres", "ffdefres", *_NOTE_SETTINGS}
_LEAST_SHIFT, _DEFAULT_CHOICE = 4, 25


@dataclass
class _Group:
    """The state that a group inherits, and that its closing brace restores."""

    story: Story
    destination: str = "text"  # or "fonts", "styles", "captured", "muted" or "skipped"
    captured: list[str] = field(default_factory=list)
    on_close: Callable[[], None] | None = None
    font: int | None = None
    rise: int = 0
    is_hidden: bool = False
    is_deleted: bool = False
    is_struck: bool = False
    stand_in_bytes: int = 1  # after each \u, for readers that know no Unicode
    table_depth: int = 0
    heading_level: int = 0

    def marks(self) -> Marks:
        struck: Marks = ("struck",) if self.is_struck else ()
        return struck if abs(self.rise) < _LEAST_SHIFT else (*struck, "raised" if self.rise > 0 else "lowered")


def read_rtf(data: bytes) -> Document:
    tally = Tally()
    paragraphs = _Reader(tally).read(data)
    return outlined(paragraphs, [*tally.notes(), *notes_on_stray_bytes("".join(each.text for each in paragraphs))])


class _Reader:
    def __init__(self, tally: Tally) -> None:
        self._tally, self._groups = tally, [_Group(Story(tally))]
        self._code_page = 1252
        self._font_pages: dict[int | None, int] = {}
        self._font_names: dict[int | None, str] = {}
        self._heading_levels: dict[int | None, int] = {}  # by style
        self._settings: dict[str, int | None] = {}  # the latest number of each word that sets no group's state
        self._margins: dict[str, dict[tuple[Paragraph, ...], None]] = {"header": {}, "footer": {}}
        self._notes: list[Paragraph] = []
        self._note_counts = {"footnote": 0, "endnote": 0}
        self._note_kind, self._note_mark = "footnote", ""  # of the latest note
        self._choices: list[str] = []  # of the latest drop-down
        self._bytes_to_skip, self._high_surrogate = 0, ""

    def read(self, data: bytes) -> list[Paragraph]:
        is_optional = False
        for word, number, text in tokens_of(data):
            group = self._groups[-1]
            if word == "{":
                self._groups.append(copy.copy(group))
                self._groups[-1].on_close, self._bytes_to_skip = None, 0
                DEPTH.check(len(self._groups))
            elif word == "}":
                self._close_group()
                if len(self._groups) == 1:
                    break
            elif group.destination == "skipped" or word == "*":
                pass
            elif not word:
                self._text(text, group)
            elif not self._begins_destination(word, group):
                if is_optional and word not in _ENTERED and (word != "cs" or group.destination == "styles"):
                    group.destination = "skipped"
                else:
                    self._control(word, number, group)
            is_optional = word == "*"
        else:
            raise ValueError("is RTF that is cut short or damaged. Open it and save it again.")
        headers, footers = ([each for story in stories for each in story] for stories in self._margins.values())
        return [*headers, *self._groups[0].story.finish(), *self._notes, *footers]

    def _close_group(self) -> None:
        self._bytes_to_skip = 0
        if on_close := self._groups.pop().on_close:
            on_close()

    def _text(self, text: bytes, group: _Group) -> None:
        text, self._bytes_to_skip = text[self._bytes_to_skip :], max(self._bytes_to_skip - len(text), 0)
        font = self._font_names.get(group.font, "")
        if group.destination == "fonts":
            self._font_names[group.font] = font or text[:100].decode("latin-1").partition(";")[0].strip()
        elif group.destination == "styles":
            if heading := re.match(rb" *heading ([1-9])", text, re.I):
                self._heading_levels[self._settings.get("s")] = int(heading[1])
        elif is_symbol_font(font):
            self._write(text.decode("latin-1"), group, font)
        else:
            self._write(decoded(text, self._font_pages.get(group.font, self._code_page)), group)

    def _write(self, text: str, group: _Group, font: str = "") -> None:
        if group.is_hidden or group.is_deleted:
            return
        if group.destination == "text":
            group.story.flow.write(as_printed(text, font, Tally()), () if text.isspace() else group.marks())
        elif group.destination == "captured":
            group.captured.append("•" if font and text.strip() else text)

    def _begins_destination(self, word: str, group: _Group) -> bool:
        """Acts on a word that says what its whole group is."""
        is_shown, flow = not (group.is_hidden or group.is_deleted), group.story.flow
        if word in _SKIPPED or word in _UNREAD:
            group.destination = "skipped"
            if word in _UNREAD and is_shown:
                self._tally.skip(_UNREAD[word])
                flow.gap()
        elif word in ("fonttbl", "stylesheet"):
            group.destination = "fonts" if word == "fonttbl" else "styles"
        elif word == "sp":  # a shape's property, which may be its picture
            group.destination = "muted"
        elif word == "fldinst":
            self._capture(group, lambda text: self._tally.skip("equation", text.upper().startswith("EQ ")))
        elif word in ("listtext", "pntext"):
            self._capture(
                group,
                lambda text: setattr(flow, "list_mark", text if any(map(str.isalnum, text)) else "-" * bool(text)),
            )
        elif word == "ffl":
            self._capture(group, self._choices.append)
        elif word == "formfield":
            self._choices, group.destination = [], "muted"
            self._settings |= {"fftype": 0, "ffres": _DEFAULT_CHOICE, "ffdefres": 0}
            group.on_close = lambda: flow.write_apart(shown) if (shown := self._form_value()) and is_shown else None
        elif word in (*_MARGINS, "footnote", "shptxt", "dptxbxtext"):
            self._begin_story(word, group)
        else:
            return False
        return True

    def _capture(self, group: _Group, use: Callable[[str], None]) -> None:
        group.destination, group.captured = "captured", []
        group.on_close = lambda: use("".join(group.captured).strip())

    def _form_value(self) -> str:
        kind, choice = self._settings["fftype"], self._settings["ffres"]
        choice = (self._settings["ffdefres"] if choice == _DEFAULT_CHOICE else choice) or 0
        if kind == 1:
            return TICKED if choice else UNTICKED
        return self._choices[choice] if kind == 2 and 0 <= choice < len(self._choices) else ""

    def _begin_story(self, word: str, group: _Group) -> None:
        page = word[6:] if word in _MARGINS else ""
        is_unused = {"f": "titlepg", "l": "facingp"}.get(page, "rtf") not in self._settings
        if is_unused or group.is_hidden or group.is_deleted:
            group.destination = "skipped"
            return
        outer, story, note = group.story, Story(self._tally), f"{self._note_kind} {self._note_mark}".strip()
        group.story, group.destination, group.rise, group.table_depth, group.heading_level = story, "text", 0, 0, 0

        def file_story() -> None:
            if word in _MARGINS:
                self._margins[_MARGINS[word]][tuple(in_region(story.finish(), _MARGINS[word]))] = None
            elif word == "footnote":
                self._notes += in_region(story.finish(), note)
            else:
                outer.boxes += in_region(story.finish(), "text box")

        group.on_close = file_story

    def _control(self, word: str, number: int | None, group: _Group) -> None:
        if word in _SIGNS:
            self._write(_SIGNS[word], group)
        elif word == "u":
            self._unicode(chr((number or 0) % 0x10000), group)
        elif word == "chftn":
            if group.story is self._groups[0].story and not (group.is_hidden or group.is_deleted):
                self._count_note("endnote" if number else "footnote")
            self._write(f"[{self._note_mark}]", group)
        elif word == "s":
            self._settings[word], group.heading_level = number, self._heading_levels.get(number, 0)
        elif word == "fcharset" and number in CODE_PAGES:
            self._font_pages[group.font] = CODE_PAGES[number]
        elif word in ("ansicpg", "mac", "pc", "pca"):
            self._code_page = {"mac": 10000, "pc": 437, "pca": 850}.get(word) or number or 1252
        elif word in _SETTINGS:
            self._settings[word] = number
            group.font = number if word == "deff" else group.font
        elif not self._formats(word, number, group) and group.destination == "text":
            _arrange(word, number or 0, group)

    def _count_note(self, kind: str) -> None:
        prefix = "ftn" if kind == "footnote" else "aftn"
        style = next((name for code, name in _NOTE_STYLES.items() if prefix + code in self._settings), "decimal")
        number = (self._settings.get(f"{prefix}start") or 1) + self._note_counts[kind]
        self._note_counts[kind] += 1
        self._note_kind, self._note_mark = kind, numeral(number, style, self._tally)

    def _unicode(self, unit: str, group: _Group) -> None:
        """Takes one UTF-16 unit. An emoji comes as two."""
        self._bytes_to_skip = group.stand_in_bytes
        text, self._high_surrogate = self._high_surrogate + unit, unit * ("\ud800" <= unit < "\udc00")
        if not self._high_surrogate:
            font = self._font_names.get(group.font, "") if "\uf000" <= unit <= "\uf0ff" else ""
            self._write(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"), group, font)

    def _formats(self, word: str, number: int | None, group: _Group) -> bool:
        """Acts on a word that formats the rest of its group."""
        if word in _SWITCHES:
            setattr(group, _SWITCHES[word], number != 0)
        elif word in ("super", "up", "sub", "dn", "nosupersub"):
            group.rise = {"super": 1, "up": 1, "nosupersub": 0}.get(word, -1) * (6 if number is None else number)
        elif word == "plain":
            group.font, group.rise = self._settings.get("deff"), 0
            group.is_hidden = group.is_deleted = group.is_struck = False
        elif word == "f":
            group.font = number
        elif word == "uc":
            group.stand_in_bytes = max(number or 0, 0)
        else:
            return False
        return True


def _arrange(word: str, number: int, group: _Group) -> None:
    """Acts on a word that shapes or ends a paragraph, a cell or a row."""
    story = group.story
    if word in ("par", "\n", "\r", "sect"):
        story.end_paragraph(group.table_depth, group.heading_level)
    elif word == "pard":
        group.table_depth = group.heading_level = 0
    elif word in ("intbl", "itap"):
        group.table_depth = max(number, 0) if word == "itap" else max(group.table_depth, 1)
    elif word == "outlinelevel":
        group.heading_level = number + 1 if 0 <= number < 9 else 0
    elif word in ("cell", "nestcell"):
        story.end_cell(1 if word == "cell" else max(group.table_depth, 2))
    elif word in ("row", "nestrow"):
        story.end_row(1 if word == "row" else max(group.table_depth, 2))
    elif word == "trowd":
        story.formats, story.is_heading_row = [CellFormat()], False
    elif word == "trhdr":
        story.is_heading_row = True
    elif word == "clmrg":
        story.formats[-1].continues_left = True
    elif word == "clvmrg":
        story.formats[-1].continues_above = True
    elif word == "cellx":
        story.formats[-1].right_edge = number
        story.formats.append(CellFormat())

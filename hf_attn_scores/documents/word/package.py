"""Unpacks and parses the XML parts of a Word file, within the limits and with nothing fetched."""

from __future__ import annotations

import io
import posixpath
import zipfile
import zlib
from typing import Any, NamedTuple

from lxml import etree

from ..limits import DEPTH, MARKUP_NODES, PACKED_FILES, UNPACKED_BYTES
from ..tally import Tally

Element = Any
W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_STRICT = b"http://purl.oclc.org/ooxml/wordprocessingml/main"
_OTHER_KINDS = {
    "xl/": "is an Excel workbook. Save the sheet as CSV or PDF.",
    "ppt/": "is a PowerPoint file. Save it as PDF.",
    "META-INF/manifest.xml": "is an OpenDocument file. Save it as .docx, PDF or CSV.",
}


class _Relation(NamedTuple):
    kind: str
    part: str


class Package:
    def __init__(self, data: bytes, tally: Tally) -> None:
        PACKED_FILES.check(data.count(b"PK\x01\x02"))
        try:
            self._archive = zipfile.ZipFile(io.BytesIO(data))
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            raise _damaged(error) from None
        self._tally = tally
        self._entries = {entry.filename.replace("\\", "/").lower(): entry for entry in self._archive.infolist()}
        for start, refusal in _OTHER_KINDS.items():
            if any(name.startswith(start.lower()) for name in self._entries):
                raise ValueError(refusal)
        main = next((part for kind, part in self._relations("").values() if kind == "officeDocument"), None)
        self.document = self._parsed(main := main or "word/document.xml")
        if self.document.tag != f"{W}document":
            raise ValueError("is a zip file with no Word document in it. Unpack it, or save it as .docx or PDF.")
        self._related = self._relations(main)

    def part_of_kind(self, kind: str) -> Element:
        """The styles, numbering, settings or notes. A part that the file lacks is an empty element."""
        return self._parsed(next((part for each, part in self._related.values() if each == kind), ""))

    def part_named_by(self, identifier: str) -> Element:
        return self._parsed(self._related[identifier].part if identifier in self._related else "")

    def _relations(self, part: str) -> dict[str, _Relation]:
        folder, name = posixpath.split(part)
        return {
            each.get("Id"): _Relation(
                posixpath.basename(each.get("Type", "")),
                posixpath.normpath(posixpath.join(folder, each.get("Target", ""))).lstrip("/"),
            )
            for each in self._parsed(posixpath.join(folder, "_rels", f"{name}.rels"))
        }

    def _parsed(self, part: str) -> Element:
        entry = self._entries.get(part.lower())
        if entry is None:
            return etree.Element("missing")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # zipfile cannot bound the others
            raise _damaged("it is not packed as Word packs it")
        self._tally.spend(UNPACKED_BYTES, entry.file_size)
        try:
            with self._archive.open(entry) as file:
                xml = file.read(entry.file_size)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
            raise _damaged(error) from None
        self._tally.spend(MARKUP_NODES, xml.count(b"<") - xml.count(b"</") + xml.count(b"="))
        parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True)
        try:
            root = etree.fromstring(xml.replace(_STRICT, W[1:-1].encode()), parser)
        except etree.XMLSyntaxError as error:
            raise DEPTH.refusal() if "depth" in error.msg else _damaged(f"{part}: {error.msg}") from None
        if root.getroottree().docinfo.doctype:
            raise _damaged(f"{part} has a DTD, which Word forbids")
        return root


def _damaged(cause: object) -> ValueError:
    return ValueError(
        f"could not be read as a Word file ({' '.join(str(cause).split())[:200]}). Save it as .docx, with no password."
    )


def name_of(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def child(element: Element | None, *path: str) -> Element | None:
    for name in path:
        element = None if element is None else next(element.iterchildren(W + name), None)
    return element


def value(element: Element | None, *path: str) -> str | None:
    """The w:val at the end of a path of children. An element with none is a switch that is on."""
    found = child(element, *path)
    return None if found is None else found.get(f"{W}val", "on")


def is_on(switch: str | None) -> bool:
    return switch not in (None, "0", "false", "off")

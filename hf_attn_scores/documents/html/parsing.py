"""Parses a page by the HTML standard, once a quick count shows that the parser's work is bounded."""

from __future__ import annotations

import re
from collections import Counter

from selectolax.lexbor import LexborDocumentOptions, LexborHTMLParser, LexborNode

from ..limits import HTML_DEPTH, HTML_TAGS, MARKUP_NODES

# The parser keeps a template's content out of the tree. This dead tag bounds its content as a template does.
SHADOW_ROOT = "applet"
_SHADOW_MODE = re.compile(r"""\sshadowrootmode\s*=\s*["']?(?:open|closed)""", re.I)
_TAG = re.compile(r"<!--.*?(?:-->|\Z)|<(script|style)\b.*?(?:</\1|\Z)|<(/?)([a-z][^\s/<>]*)[^<>]*", re.I | re.S)
_VALUE = re.compile(r"""="[^"]*"?|='[^']*'?""")
_CLOSED_BY_XML = re.compile(r"<(script|style|title|textarea|iframe)\b([^<>]*)/>")
_NEVER_NESTED = {
    *("area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "param", "source", "track", "wbr"),
    *("a", "p", "li", "dt", "dd", "tr", "td", "th", "tbody", "option", "optgroup", "rt", "rp", "html", "head", "body"),
}
_FORMATTING = {"b", "big", "code", "em", "font", "i", "nobr", "s", "small", "strike", "strong", "tt", "u"}


def parse(markup: str) -> LexborHTMLParser:
    _check_size(markup)
    if markup.startswith("<?xml") or "http://www.w3.org/1999/xhtml" in markup[:1000]:
        markup = _CLOSED_BY_XML.sub(r"<\1\2></\1>", markup)  # in HTML, <script/> would swallow the page
    if _SHADOW_MODE.search(markup):
        markup = _with_shadow_roots(markup)
    return LexborHTMLParser(markup, options=LexborDocumentOptions.WO_EVENTS, scripting=True)


def _with_shadow_roots(markup: str) -> str:
    """Renames the templates that a browser shows."""
    are_shown: list[bool] = []  # for each open template

    def renamed(tag: re.Match[str]) -> str:
        if (tag[3] or "").lower() != "template":
            return tag[0]
        if not tag[2]:
            are_shown.append(bool(_SHADOW_MODE.search(tag[0])))
            return f"<{SHADOW_ROOT} shadowrootmode" if are_shown[-1] else tag[0]
        return f"</{SHADOW_ROOT}" if are_shown and are_shown.pop() else tag[0]

    return _TAG.sub(renamed, markup)


def is_shadow_root(node: LexborNode) -> bool:
    return node.tag == SHADOW_ROOT and "shadowrootmode" in node.attrs


def _check_size(markup: str) -> None:
    """The parser searches its open tags at every tag, and copies unclosed formatting into every later paragraph."""
    open_tags: Counter[str] = Counter()
    unclosed: dict[str, set[str]] = {}  # the distinct formatting tags, by name
    tags = nodes = depth = 0
    for match in _TAG.finditer(markup):
        is_end, name = match[2], (match[3] or "br").lower()
        if name in ("td", "th"):  # a cell closes whatever the last one left open
            depth -= sum(open_tags.pop(each, 0) for each in (*unclosed, "span"))
            unclosed.clear()
        elif name in ("p", "li", "div", "dd") and not is_end:
            tags += sum(map(len, unclosed.values()))
        if name in _FORMATTING:
            unclosed.pop(name, None) if is_end else unclosed.setdefault(name, set()).add(match[0])
        if name not in _NEVER_NESTED and not (match[0].endswith("/") and (open_tags["svg"] or open_tags["math"])):
            step = -min(1, open_tags[name]) if is_end else 1
            open_tags[name] += step
            HTML_DEPTH.check(depth := depth + step)
        if not is_end or name in ("p", "br"):  # even a stray end tag of these two makes an element
            HTML_TAGS.check(tags := tags + 1)
            MARKUP_NODES.check(nodes := nodes + (len(_VALUE.sub(" ", match[0]).split()) if match[3] else 1))

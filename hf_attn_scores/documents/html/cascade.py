"""Works out each element's CSS from the page's own style sheets, for the properties that bear on its text."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tinycss2
from selectolax.lexbor import LexborHTMLParser, LexborNode, SelectolaxError

from ..limits import STYLE_CHARACTERS, STYLE_TESTS
from ..tally import Tally
from .parsing import SHADOW_ROOT
from .styles import PROPERTIES, Style, pixels

_WINDOW_WIDTH = 1280
_TESTS_PER_MATCH = 20  # what storing a match costs beside the parser's own comparison
_PACKED_FILE = re.compile(r"base64,[\w+/=]+")
_PSEUDO_ELEMENT = re.compile(r"::?(before|after)$")
_SAME_PROPERTY = {
    "text-decoration-line": "text-decoration",
    "list-style-type": "list-style",
    "-webkit-background-clip": "background-clip",
    "-webkit-text-stroke-width": "-webkit-text-stroke",
}


class _Rule(NamedTuple):
    is_important: bool
    specificity: int
    selector: str
    style: Style


class Cascade:
    def __init__(self, tree: LexborHTMLParser, tally: Tally) -> None:
        self._tally = tally
        self._inline: dict[str, tuple[Style, Style]] = {}
        # By (element, pseudo-element, whether it is !important).
        self._matched: dict[tuple[int, str, bool], Style] = {}
        # A style sheet reaches neither into a shadow root nor out of its own.
        self._scopes: dict[int, int] = {}
        roots = tree.css(f"{SHADOW_ROOT}[shadowrootmode]")
        for root in roots:
            tally.spend(STYLE_TESTS, _TESTS_PER_MATCH * len(inside := root.css("*")))
            self._scopes |= {node.mem_id: root.mem_id for node in inside}
        self._apply(tree, None)
        for root in roots:
            self._apply(root, root.mem_id)

    def _apply(self, tree: LexborHTMLParser | LexborNode, scope: int | None) -> None:
        tally = self._tally
        tally.spend(STYLE_TESTS, len(rules := self._rules_of(tree, scope)) * len(tree.css("*")))
        for is_important, _, selector, style in sorted(rules, key=lambda rule: rule.specificity):
            subject, pseudo, *_ = *_PSEUDO_ELEMENT.split(selector), ""
            try:
                nodes = tree.css(subject if subject[-1:].strip() else f"{subject}*")
            except SelectolaxError:  # a browser also drops a selector that it does not know
                continue
            tally.spend(STYLE_TESTS, _TESTS_PER_MATCH * len(nodes))
            for node in self._within(scope, nodes):
                earlier = self._matched.get(key := (node.mem_id, pseudo, is_important))
                self._matched[key] = earlier | style if earlier else style

    def style_of(self, node: LexborNode, inline: str | None = None, pseudo: str = "") -> Style:
        if inline and inline not in self._inline:
            self._inline[inline] = _styles(self._counted(inline))
        normal, important = self._inline[inline] if inline else ({}, {})
        find, element = self._matched.get, node.mem_id
        return {**find((element, pseudo, False), {}), **normal, **find((element, pseudo, True), {}), **important}

    def _within(self, scope: int | None, nodes: list[LexborNode]) -> list[LexborNode]:
        return [node for node in nodes if self._scopes.get(node.mem_id) == scope] if self._scopes else nodes

    def _rules_of(self, tree: LexborHTMLParser | LexborNode, scope: int | None) -> list[_Rule]:
        """Leaves out the rules for classes that the page never uses, which is most of a framework's."""
        classes = {name for node in tree.css("[class]") for name in (node.attrs["class"] or "").lower().split()}
        own = self._within(scope, tree.css("style"))
        sheets = [node.text() for node in own if _suits_the_window(node.attrs.get("media") or "")]
        rules = []
        for rule in (rule for sheet in sheets for rule in _style_rules(self._counted(sheet))):
            selectors = [each for each in _split_at_commas(rule.prelude) if _classes_in(each) <= classes]
            for is_important, style in zip((False, True), _styles(rule.content) if selectors else ()):
                rules += [
                    _Rule(is_important, _specificity(tokens), tinycss2.serialize(tokens).strip(), style)
                    for tokens in selectors
                    if style and tokens
                ]
        return rules

    def _counted(self, css: str) -> str:
        css = _PACKED_FILE.sub("", css)
        self._tally.spend(STYLE_CHARACTERS, len(css))
        return css


def _style_rules(css: Any) -> Iterator[Any]:
    for rule in tinycss2.parse_stylesheet(css, skip_comments=True, skip_whitespace=True):
        if rule.type == "qualified-rule":
            yield rule
        elif rule.type == "at-rule" and rule.content:
            keyword, condition = rule.lower_at_keyword, tinycss2.serialize(rule.prelude).strip()
            is_supported = keyword == "supports" and not condition.startswith("not")
            if keyword == "layer" or is_supported or (keyword == "media" and _suits_the_window(condition)):
                yield from _style_rules(rule.content)


def _suits_the_window(media: str) -> bool:
    def holds(condition: str) -> bool:
        if bound := re.fullmatch(r"\((?:(min|max)-(?:device-)?width:|width([<>])=?)(.*)\)", condition):
            return ((pixels(bound[3]) or 0) <= _WINDOW_WIDTH) == (bound[1] == "min" or bound[2] == ">")
        return condition in ("", "all", "screen", "(hover:hover)", "(orientation:landscape)")

    def suits(query: str) -> bool:
        conditions = re.split(r"\band\b", re.sub(r"^(?:only|not)\b", "", query))
        return all(holds("".join(condition.split())) for condition in conditions) != query.startswith("not")

    return any(suits(query.strip()) for query in media.lower().split(","))


def _styles(declarations: Any) -> tuple[Style, Style]:
    """The normal declarations, and the !important ones."""
    styles: tuple[Style, Style] = {}, {}
    for each in tinycss2.parse_blocks_contents(declarations, skip_comments=True, skip_whitespace=True):
        if each.type == "declaration" and (name := _SAME_PROPERTY.get(each.lower_name, each.lower_name)) in PROPERTIES:
            value = tinycss2.serialize(each.value).strip()
            styles[each.important][name] = value if name == "content" else value.lower()
        elif each.type == "declaration" and name == "font":
            sizes = [token.serialize().lower() for token in each.value if token.type in ("dimension", "percentage")]
            styles[each.important].update(("font-size", size) for size in sizes[:1])
    return styles


def _split_at_commas(tokens: Sequence[Any]) -> list[list[Any]]:
    selectors: list[list[Any]] = [[]]
    for token in tokens:
        selectors.append([]) if token == "," else selectors[-1].append(token)
    return selectors


def _classes_in(tokens: Sequence[Any]) -> set[str]:
    return {name.lower_value for dot, name in itertools.pairwise(tokens) if dot == "." and name.type == "ident"}


def _specificity(tokens: Sequence[Any]) -> int:
    total = 0
    for previous, token in zip([None, *tokens], tokens):
        if token.type == "function" and token.lower_name in ("is", "not", "has", "where"):
            total += (token.lower_name != "where") * max(map(_specificity, _split_at_commas(token.arguments)))
        elif token.type == "hash":
            total += 1_000_000
        elif token.type in ("ident", "function", "[] block"):
            total += 1 if token.type == "ident" and previous not in (".", ":") else 1_000
    return total

"""A web page reads as a browser shows it."""

import http.server
import threading

import pytest

from hf_attn_scores.documents.passages import sentence_spans

from .making import blocks, places, read

SEEN = {
    "an exponent": ("10<sup>3</sup> l, H<sub>2</sub>O, 2<sup>1.5</sup>, 1<sup>st</sup>", "10³ l, H₂O, 2^(1.5), 1st"),
    "cents and a fraction": ("$19<sup>99</sup>, 1<sup>1</sup>/<sub>2</sub>", "$19⁹⁹, 1¹/₂"),
    "marks of notes": ("In 1923<sup><a href=#n>1</a></sup> and 1924<sup>[2]</sup>", "In 1923¹ and 1924[2]"),
    "a tower": ("2<sup>2<sup>3</sup></sup>", "2^(2³)"),
    "raised by style": ("<style>.c{vertical-align:super}</style>10<i class=c>3</i>", "10³"),
    "moved up by style": ("10<i style='position:relative;top:-.5em;font-size:75%'>3</i>", "10³"),
    "struck": ("Rent is <del>940</del><ins>990</ins>, not <s>5</s>.", "Rent is ~~940~~ 990, not ~~5~~."),
    "struck by style": ("<i style='text-decoration:red line-through'>4<b>0</b></i>32", "~~40~~ 32"),
    "struck round a block": ("<s><p>40</p></s>", "~~40~~"),
    "part of a number in bold": ("<b>4</b>2 and <span>4</span><span>2</span>", "42 and 42"),
    "a menu": ("<a href=/>Home</a><a href=/v>visit</a><button>Go</button><button>Up</button>", "Home visit Go Up"),
    "a label and its value": ("<span>Open daily</span><span>10:00</span>", "Open daily 10:00"),
    "flex items": ("<div style=display:flex><b>4</b><b>2</b></div>", "| 4 | 2 |"),
    "small cents": (
        "<b style=font-size:30px>$19</b><b style=font-size:14px>99</b>, $5<small>50</small>",
        "$19 99, $5 50",
    ),
    "cents by a shorthand": (
        "<p style='font:bold 2em/1 serif'><span>7</span><span style=font-size:1rem>25</span>",
        "7 25",
    ),
    "sizes that are alike": (
        "<p style=font-size:20px>4<b style=font-size:1em>2</b><b style=font-size:19px>0</b>",
        "420",
    ),
    "a gradient": ("<p style='color:transparent;-webkit-background-clip:text'><b>yes</b>", "yes"),
    "coloured again": ("<p style=color:transparent>no <b style=color:rgb(9,0,0)>yes</b> <a href=/>too</a>", "yes too"),
    "moved a little": ("<p style='transform:translate(-50%,0) scale(0.5);clip-path:inset(5%)'>yes", "yes"),
    "what only a box obeys": ("<span style='transform:scale(0)'>yes</span>", "yes"),
    "about to grow": ("<p style='transform:scale(0);animation:grow 1s forwards'>yes", "yes"),
    "wider than the window": ("<p style='position:absolute;left:-100vw;right:-100vw'>yes", "yes"),
    "padded boxes": ("<style>b{padding:0 4px}</style><b>4</b><b>2</b>", "4 2"),
    "hyphens": ("co&shy;op&#8209;12 a<wbr>b", "coop-12 ab"),
    "spaces and lines": ("a \n b&nbsp;c<br>d", "a b c\nd"),
    "code": ("<pre>if a:\n    b</pre>", "if a:\n    b"),
    "generated text": ("<style>b::before{content:'$'}b:after{content:attr(u)}</style><b u=k>5</b>", "$5k"),
    "shown again": ("<p style=visibility:hidden>no <b style=visibility:visible>yes</b>", "yes"),
    "a more specific rule": ("<style>#a{display:block}.b{display:none}</style><p id=a class=b>yes", "yes"),
    "a rule for wide windows": ("<style>p{display:none}@media (min-width:768px){p{display:block}}</style><p>a", "a"),
    "a rule for print": ("<style>@media print{p{display:none}}p:odd(){display:none}</style><p>yes", "yes"),
    "a page that waits for its script": ("<style>body{display:none}</style>yes", "yes"),
    "a self-closed script": ("<?xml version='1.0'?><html><script src='a.js'/><p>yes</p></html>", "yes"),
    "text after the end": ("<html><body>a</body></html> b", "a b"),
    "typed values": ("Tenant:<input value='Ada Byrne'><textarea>Two keys</textarea>", "Tenant: Ada Byrne Two keys"),
    "boxes": ("<input type=checkbox checked>Pets<input type=radio value=on>Car", "☒ Pets ☐ Car"),
    "a drop-down": ("<select><option>1<option selected>2</select><select><option>3<option>4</select>", "2 3"),
    "a list box": ("<select multiple><option>1<option selected>2</select>", "☐ 1\n☒ 2"),
    "secrets": ("<input type=password value=abc><input type=hidden value=x><input placeholder=Name>", "••• (Name)"),
}
HIDDEN = [
    "<p hidden>x</p>",
    "<div style='DISPLAY: none'><p>x</div>",
    "<span style='visibility:hidden'>x<input value=x></span>",
    "<style>nav>.a{display:none!important}</style><nav><p class=a style=display:block>x</p></nav>",
    "<style>@media screen{[data-off]{display:none}}</style><p data-off>x</p>",
    "<p style='position:absolute;clip:rect(0,0,0,0)'>x</p><p style='position:absolute;left:-9999px'>x</p>",
    "<p style='max-height:0;overflow:hidden'>x</p><p style=font-size:0>x</p><p style=opacity:0>x</p>",
    "<p style=transform:scale(0)>x</p><p style='transform:rotate(1deg) scaleY(0.0)'>x</p><p style=scale:0>x</p>",
    "<p style=transform:translateX(-9999px)>x</p><p style='position:absolute;left:-100vw'>x</p>",
    "<p style=clip-path:inset(50%)>x</p><p style=content-visibility:hidden>x</p>",
    "<p style=color:transparent><b>x</b></p><p style='color:rgba(0, 0, 0, 0)'>x</p><p style=color:#0000>x</p>",
    "<title>x</title><noscript>x<img></noscript><template>x</template><script>x</script><!-- x -->",
    "<dialog>x</dialog><datalist><option>x</datalist><table><tr hidden><td>x<td>x</table>",
]


@pytest.mark.parametrize(("markup", "expected"), SEEN.values(), ids=SEEN)
def test_text_reads_as_it_is_shown(markup, expected):
    assert blocks(read("a.html", markup)) == [expected]


@pytest.mark.parametrize("markup", HIDDEN)
def test_hidden_text_is_left_out(markup):
    document = read("a.html", f"{markup}<p>Seen")
    assert (document, document.unread) == ("Seen", ())


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ("<ol start=4><li>a<li hidden>x<li value=9>b<li><p>c</ol>", ["4. a", "9. b", "10. c"]),
        ("<ol type=I start=1993><li>a<ol type=a start=27><li>b</ol><li>c</ol>", ["MCMXCIII. a", "aa. b", "MCMXCIV. c"]),
        ("<ol reversed><li>a<li>b</ol><ul><li></li></ul>c", ["2. a", "1. b", "c"]),
        ("<ol style='list-style:lower-roman inside'><li>a</ol><ul style=list-style:none><li>b</ul>", ["i. a", "b"]),
    ],
)
def test_list_numbers_are_as_printed(markup, expected):
    assert blocks(read("a.html", markup)) == expected


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (
            "<tr><th>Region<th>Year<th>Sales<tr><td rowspan=2>North<td>2020<td>5<tr><td>2021<td>7",
            ["| Region | Year | Sales |", "| North | 2020 | 5 |", "| North | 2021 | 7 |"],
        ),
        (
            "<tr><th rowspan=2>Day<th colspan=2>Hours<tr><th>From<th>To<tr><td colspan=3>Summer<tr><td>Mon<td>9",
            ["| Day | Hours | Hours |", "| Day | From | To |", "Summer", "| Mon | 9 |  |"],
        ),
        (
            "<tfoot><tr><td>Sum<td>3</tfoot><caption>Fees</caption><tr><td rowspan=0>a|b<td>1<br>500<tr><td><font>2",
            ["Fees", "| a\\|b | 1; 500 |", "| a\\|b | 2 |", "| Sum | 3 |"],
        ),
        (
            "<tr><th>Kit<th>Parts<tr><td>A<td><table><tr><td>Bolt<td>4</table>",
            ["| Kit | Parts |", "| A |  |", "| Bolt | 4 |"],
        ),
    ],
)
def test_each_row_is_whole_under_its_headings(rows, expected):
    assert blocks(read("a.html", f"<table>{rows}</table>")) == expected


def box(style, *items):
    content = "".join(each if each.startswith("<") else f"<div>{each}</div>" for each in items)
    return f"<div style='display:{style}'>{content}</div>"


THREE = "grid;grid-template-columns:[name] minmax(0, 2fr) repeat(2, 1fr)"
BOXES = {
    "a grid": (box(THREE, "Item", "Qty", "Price", "Bolt", "", "15"), ["| Item | Qty | Price |", "| Bolt |  | 15 |"]),
    "spans and absent items": (
        box(THREE, "a", "<p hidden>x</p>", "1", "2", "<p style='grid-column:span 2'>Sum</p>", "3"),
        ["| a | 1 | 2 |", "| Sum | Sum | 3 |"],
    ),
    "a flex row": (box("flex", "", "Total", "145"), ["| Total | 145 |"]),
    "a box in an item": (box("flex", box("flex", "Ada", "new"), "145"), ["| Ada new | 145 |"]),
    "a box in a cell": (f"<table><tr><td>a<td>{box('flex', '<b>b</b>', '<b>c</b>')}</table>", ["| a | b c |"]),
    "a box in a list": (f"<ol><li>{box('flex', 'Tax', '9')}</ol>", ["1. | Tax | 9 |"]),
    "code": (box("flex", "In", "<pre>a\nb</pre>"), ["In", "a\nb"]),
    "a column": (box("flex;flex-direction:column", "a", "1"), ["a", "1"]),
    "unknown columns": (box("grid;grid-template-columns:repeat(auto-fill, 9em)", "a", "1"), ["a", "1"]),
    "placed items": (box(THREE, "a", "<p style=grid-column:3>1</p>"), ["a", "1"]),
    "a page": (box(THREE, "Menu", "<main><h1>Visit</h1>Come in</main>", "Ads"), ["Menu", "# Visit", "Come in", "Ads"]),
    "sentences": (box("flex", "It opens at nine.", "Dogs stay out."), ["It opens at nine.", "Dogs stay out."]),
    "a sentence in parts": (box("flex", "<b>Note:</b>", "<i>dogs stay out.</i>"), ["Note: dogs stay out."]),
}


@pytest.mark.parametrize(("markup", "expected"), BOXES.values(), ids=BOXES)
def test_css_makes_rows_of_values_and_not_of_a_page(markup, expected):
    assert blocks(read("a.html", markup)) == expected


def test_a_shadow_root_shows_with_its_slots_and_its_own_styles():
    shadow = "<style>i{display:none}</style><p><b>Rent</b><i>x</i> <slot name=sum>x</slot> <slot name=unit>euros</slot>"
    host = f"<template shadowrootmode=open>{shadow}<template>x</template></template><i slot=sum>940</i>x"
    assert blocks(read("a.html", f"<style>b{{display:none}}</style><div>{host}</div><i>Due</i>")) == [
        "Rent 940 euros",
        "Due",
    ]


def test_a_layout_table_gives_its_sentences():
    page = "<h1>Visit</h1><p>It opens at nine. Dogs stay out.<ul><li>Tram 12</ul>"
    text = read("a.html", f"<table><tr><td><a href=/>Home</a><td>{page}</table>")
    sources = [text[start:end] for start, end in sentence_spans(text)]
    assert sources == ["Home", "# Visit", "It opens at nine.", "Dogs stay out.", "- Tram 12"]


def test_places_go_by_the_heading_above():
    table = "<table><tr><td>a<td>1<tr><td>b<td>2</table>"
    document = read("a.html", f"<p>Hello<h2>Tickets</h2>{table}{table}<h2>{'Long ' * 99}</h2><ul><li>One</ul>")
    assert places(document)[:4] == [
        "paragraph 1",
        'heading "Tickets"',
        'under "Tickets", row 1',
        'under "Tickets", row 2',
    ]
    assert places(document)[4] == 'under "Tickets", table 2, row 1' and max(map(len, places(document))) < 60


def test_what_is_not_text_is_reported_and_nothing_is_fetched():
    requests = []

    class Server(http.server.HTTPServer):
        def verify_request(self, request, address):
            requests.append(address)

    with Server(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a"
        document = read(
            "a.html",
            f"<!DOCTYPE html SYSTEM '{url}'><link rel=stylesheet href={url}><style>@import '{url}';</style>"
            f"4<math><mn>1</mn></math>2<img src={url} alt=x><img src={url}>"
            f"<iframe src={url}>x</iframe><embed src={url}>",
        )
        server.shutdown()
    assert (document, requests) == ("4 2", [])
    assert document.unread[:4] == ("1 equation", "2 pictures", "1 frame", "1 embedded object")
    assert document.unread[4].startswith("1 linked style sheet")

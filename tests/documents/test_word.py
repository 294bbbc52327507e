"""A Word file reads as Word shows it."""

import pytest

from .making import NAMESPACES, blocks, docx, paragraph, places, read, run, zipped

RAISED = '<w:vertAlign w:val="superscript"/>'
STYLES = (
    '<w:style w:styleId="Secret"><w:rPr><w:vanish/></w:rPr></w:style>'
    '<w:style w:styleId="Answer"><w:basedOn w:val="Secret"/></w:style>'
    f'<w:style w:styleId="Power"><w:basedOn w:val="Power"/><w:rPr>{RAISED}</w:rPr></w:style>'
    '<w:style w:styleId="Titre2"><w:name w:val="heading 2"/></w:style>'
)


def field(instruction, result=None, form=""):
    def boundary(kind, content=""):
        return f'<w:r><w:fldChar w:fldCharType="{kind}">{content}</w:fldChar></w:r>'

    start = boundary("begin", f"<w:ffData>{form}</w:ffData>") + f"<w:r><w:instrText>{instruction}</w:instrText></w:r>"
    return start + run("x") + (boundary("separate") + run(result) if result else "") + boundary("end")


def table(*rows):
    def cell(text, properties=""):
        return f"<w:tc><w:tcPr>{properties}</w:tcPr>{paragraph(text)}</w:tc>"

    cells = ("".join(cell(each) if isinstance(each, str) else cell(*each) for each in row) for row in rows)
    return f"<w:tbl>{''.join(f'<w:tr>{each}</w:tr>' for each in cells)}</w:tbl>"


MENU = '<w:ddList><w:result w:val="1"/><w:listEntry w:val="Red"/><w:listEntry w:val="Blue"/></w:ddList>'
SEEN = {
    "an exponent": (["10", run("3", RAISED), " litres"], "10³ litres"),
    "an exponent in several runs": (["2", run("1.", RAISED), run("5", RAISED + "<w:b/>")], "2^(1.5)"),
    "raised by style or by hand": (
        ["10", run("3", '<w:rStyle w:val="Power"/>'), " 5", run("2", '<w:position w:val="6"/>')],
        "10³ 5²",
    ),
    "small cents": ([run("$19", '<w:sz w:val="44"/>'), "99", run("0", '<w:sz w:val="21"/>')], "$19 990"),
    "struck": ([run("940", "<w:strike/>"), run("990", '<w:strike w:val="0"/>')], "~~940~~ 990"),
    "tracked": ([f"<w:del>{run('40')}</w:del><w:moveFrom>{run('7')}</w:moveFrom><w:ins>{run('32')}</w:ins>"], "32"),
    "hidden": (["a", run("x", "<w:vanish/>"), run("x", '<w:rStyle w:val="Answer"/>')], "a"),
    "shown again": ([run("a", '<w:rStyle w:val="Answer"/><w:vanish w:val="false"/>')], "a"),
    "a field": (["Due ", field("DATE", "1 May")], "Due 1 May"),
    "a content control": ([f"<w:sdt><w:sdtPr/><w:sdtContent>{run('Ada Byrne')}</w:sdtContent></w:sdt>"], "Ada Byrne"),
    "a check box": ([field("FORMCHECKBOX", form="<w:checkBox><w:checked/></w:checkBox>"), "Pets"], "☒ Pets"),
    "a drop-down": ([field("FORMDROPDOWN", form=MENU)], "Blue"),
    "hyphens": (["co", "<w:r><w:softHyphen/></w:r>", "op", "<w:r><w:noBreakHyphen/></w:r>", "12"], "coop-12"),
    "tabs and breaks": (["1", "<w:r><w:tab/></w:r>", "2", "<w:r><w:br/></w:r>", "3"], "1\t2\n3"),
    "symbols": (
        ['<w:r><w:sym w:font="Symbol" w:char="F0B1"/></w:r>', "5 ", run("m", '<w:rFonts w:ascii="Symbol"/>'), "m"],
        "±5 μm",
    ),
}


@pytest.mark.parametrize(("runs", "expected"), SEEN.values(), ids=SEEN)
def test_text_reads_as_it_is_shown(runs, expected):
    assert blocks(read("a.docx", docx(paragraph(*runs), styles=STYLES))) == [expected]


def test_a_paragraph_style_hides_or_makes_a_heading():
    body = [paragraph(name, properties=f'<w:pStyle w:val="{name}"/>') for name in ("Answer", "Titre2")]
    assert blocks(read("a.docx", docx("".join(body), styles=STYLES))) == ["## Titre2"]


WHITE, NAVY = '<w:color w:val="FFFFFF"/>', '<w:shd w:val="clear" w:fill="000080"/>'
WORD = run("white", WHITE)
BACKDROPS = {
    "none": (paragraph(WORD) + table([WORD]), False),
    "no fill": (paragraph(WORD, properties='<w:shd w:val="clear" w:fill="auto"/>'), False),
    "another cell": (table([("a", NAVY), WORD]), False),
    "a run": (paragraph(run("white", WHITE + NAVY)), True),
    "a highlight": (paragraph(run("white", WHITE + '<w:highlight w:val="black"/>')), True),
    "a paragraph": (paragraph(WORD, properties=NAVY), True),
    "a cell": (table([(WORD, NAVY)]), True),
    "a table style": (table([WORD]).replace("<w:tr>", '<w:tblPr><w:tblStyle w:val="Dark"/></w:tblPr><w:tr>'), True),
    "a text box": (paragraph(f"<w:r><w:pict><w:txbxContent>{paragraph(WORD)}</w:txbxContent></w:pict></w:r>"), True),
    "a shape": (paragraph('<w:r><w:drawing><wp:anchor behindDoc="1"/></w:drawing></w:r>') + paragraph(WORD), True),
}


@pytest.mark.parametrize(("body", "shows"), BACKDROPS.values(), ids=BACKDROPS)
def test_white_text_is_read_only_where_something_may_be_behind_it(body, shows):
    styles = f'<w:style w:styleId="Dark"><w:tblStylePr><w:tcPr>{NAVY}</w:tcPr></w:tblStylePr></w:style>'
    assert ("white" in read("a.docx", docx(paragraph("Seen") + body, styles=styles))) == shows


def test_white_text_shows_on_a_coloured_page():
    content = f'<w:background w:color="000080"/><w:body>{paragraph(WORD)}</w:body>'
    assert read("a.docx", zipped({"word/document.xml": f"<w:document {NAMESPACES}>{content}</w:document>"})) == "white"


def test_merged_cells_give_each_row_whole():
    body = table(
        ["Region", ("Sales", '<w:gridSpan w:val="2"/>')],
        [("North", '<w:vMerge w:val="restart"/>'), "2020", "5"],
        [("", "<w:vMerge/>"), "2021", "7"],
        ["Gone", "1", "2"],
    )
    start, _, end = body.rpartition("<w:tr>")
    document = read("a.docx", docx(f"{start}<w:tr><w:trPr><w:del/></w:trPr>{end}"))
    assert blocks(document) == ["| Region | Sales | Sales |", "| North | 2020 | 5 |", "| North | 2021 | 7 |"]


def test_list_numbers_are_as_printed():
    def level(depth, style, pattern, start=1):
        settings = f'<w:start w:val="{start}"/><w:numFmt w:val="{style}"/><w:lvlText w:val="{pattern}"/>'
        return f'<w:lvl w:ilvl="{depth}">{settings}</w:lvl>'

    def item(number, depth, text="x", ending=""):
        return paragraph(
            text, properties=f'<w:numPr><w:ilvl w:val="{depth}"/><w:numId w:val="{number}"/></w:numPr>{ending}'
        )

    levels = level(0, "decimal", "%1.", 4) + level(1, "lowerLetter", "%1(%2)") + level(2, "bullet", "o")
    restart = '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="1"/></w:lvlOverride>'
    numbering = f'<w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum>' + "".join(
        f'<w:num w:numId="{n}"><w:abstractNumId w:val="0"/>{more}</w:num>' for n, more in ((1, ""), (2, restart))
    )
    deleted = item(1, 0, f"<w:del>{run('x')}</w:del>", "<w:rPr><w:del/></w:rPr>")
    items = item(1, 0), item(1, 1), item(1, 1), item(1, 2), deleted, item(1, 0), item(1, 1), item(2, 0), item(2, 0)
    document = read("a.docx", docx("".join(items) + item(0, 0), numbering=numbering))
    assert blocks(document) == ["4. x", "4(a) x", "4(b) x", "- x", "5. x", "5(a) x", "1. x", "2. x", "x"]


def test_headers_footers_notes_and_text_boxes_are_read_once():
    def note(kind, text):
        return f'<w:{kind} w:id="7">{paragraph(f"<w:r><w:{kind}Ref/></w:r>", text)}</w:{kind}>'

    box = f"<w:txbxContent>{paragraph('Boxed')}</w:txbxContent>"
    branches = f"<mc:Choice><w:drawing>{box}</w:drawing></mc:Choice><mc:Fallback><w:pict>{box}</w:pict></mc:Fallback>"
    marks = '<w:r><w:footnoteReference w:id="7"/><w:endnoteReference w:id="7"/></w:r>'
    body = paragraph("10", run("3", RAISED), marks, f"<w:r><mc:AlternateContent>{branches}</mc:AlternateContent></w:r>")
    section = '<w:headerReference r:id="header"/><w:headerReference w:type="first" r:id="header2"/>'
    data = docx(
        f'{body}<w:sectPr>{section}<w:footerReference r:id="footer"/></w:sectPr>',
        header=paragraph("PO-55821"),
        header2=paragraph("Switched off"),
        footer=paragraph("VAT 123"),
        footnotes=note("footnote", "Roughly."),
        endnotes=note("endnote", "See above."),
    )
    document = read("a.docx", data)
    assert blocks(document) == ["PO-55821", "10³[1][i]", "Boxed", "[1] Roughly.", "[i] See above.", "VAT 123"]
    assert places(document) == ["header", "paragraph 1", "text box", "footnote 1", "endnote i", "footer"]


def test_what_is_not_text_is_reported():
    drawings = "<w:drawing><pic:pic/></w:drawing><w:drawing><c:chart/></w:drawing><w:object><v:imagedata/></w:object>"
    document = read(
        "a.docx", docx(paragraph("4", "<m:oMath><m:r><m:t>1</m:t></m:r></m:oMath>", "2", f"<w:r>{drawings}</w:r>"))
    )
    assert (document, document.unread) == ("4 2", ("1 equation", "1 picture", "1 chart", "1 embedded object"))


def test_an_entity_reads_no_other_file(tmp_path):
    (other := tmp_path / "other.txt").write_text("Private")
    declaration = f'<!DOCTYPE d [<!ENTITY e SYSTEM "{other.as_uri()}">]>'
    xml = f"{declaration}<w:document {NAMESPACES}><w:body>{paragraph('&e;')}</w:body></w:document>"
    with pytest.raises(ValueError, match="has a DTD"):
        read("a.docx", zipped({"word/document.xml": xml}))

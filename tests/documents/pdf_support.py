"""Writes small PDFs by hand, so that a test shows the operators that it is about."""

import zlib

from hf_attn_scores.documents.pdf.pages import read_pages

FONT = "/Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding"
WIDTH, HEIGHT = 500, 300


def stream(body, entries=""):
    return f"<< {entries} /Length {len(body)} >>\nstream\n{body}\nendstream"


def packed(body):
    return stream(zlib.compress(body).decode("latin-1"), "/Filter /FlateDecode")


def pdf(*contents, catalog="", page="", font="", resources="", more=()):
    """Has a page for each content. Its font is /F and object 3, and the objects in `more` are numbered from 4."""
    first = 4 + len(more)
    kids = " ".join(f"{first + 2 * n} 0 R" for n in range(len(contents)))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(contents)} /MediaBox [0 0 {WIDTH} {HEIGHT}] >>",
        f"<< {FONT} {font} >>",
        *more,
    ]
    for n, content in enumerate(contents):
        used = f"/Resources << /Font << /F 3 0 R >> {resources} >>"
        objects.append(f"<< /Type /Page /Parent 2 0 R /Contents {first + 2 * n + 1} 0 R {used} {page} >>")
        objects.append(content if content.endswith("endstream") else stream(content))
    out, table = "%PDF-1.7\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(out):010} 00000 n \n"
        out += f"{number} 0 obj\n{body}\nendobj\n"
    trailer = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R >>\nstartxref\n{len(out)}\n%%EOF\n"
    return (out + table + trailer).encode("latin-1")


def at(x, y, text, size=10, state=""):
    """Prints a text with its baseline `y` points below the top of the page."""
    return f"q BT {state} /F {size} Tf {x} {HEIGHT - y} Td ({text}) Tj ET Q\n"


def column(x, y, lines, step=12):
    return "".join(at(x, y + n * step, line) for n, line in enumerate(lines) if line)


def across(xs, y, rows, step=12):
    return "".join(at(x, y + n * step, cell) for n, row in enumerate(rows) for x, cell in zip(xs, row) if cell)


def rule(x0, y0, x1, y1):
    return f"0.5 w {x0} {HEIGHT - y0} m {x1} {HEIGHT - y1} l S\n"


def grid(xs, ys):
    return "".join([rule(x, ys[0], x, ys[-1]) for x in xs] + [rule(xs[0], y, xs[-1], y) for y in ys])


def with_letters(content, letters, font=""):
    """Has a font in which each key of `letters` stands for its value."""
    pairs = " ".join(f"<{ord(code):02x}> <{text.encode('utf-16-be').hex()}>" for code, text in letters.items())
    cmap = f"begincmap 1 begincodespacerange <00> <ff> endcodespacerange {len(letters)} beginbfchar {pairs} endbfchar"
    return pdf(content, font=f"/ToUnicode 4 0 R {font}", more=[stream(f"{cmap} endcmap")])


def blocks(data):
    document = read_pages(data)
    return [document[block.start : block.end] for block in document._blocks]

"""Makes small web pages and Word files, and reads them back."""

import io
import tempfile
import zipfile
from pathlib import Path

from hf_attn_scores.documents.document import blocks_of
from hf_attn_scores.documents.files import read_document

NAMESPACES = (
    'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main" '
    'xmlns:r="http://schemas.openxmlformats.org/officeDocument/2006/relationships" '
    + " ".join(f'xmlns:{prefix}="urn:{prefix}"' for prefix in ("m", "mc", "wp", "v", "o", "pic", "c"))
)


def read(name, content, encoding=None):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_document(path, encoding)


def blocks(document):
    return [document[block.start : block.end] for block in blocks_of(document)]


def places(document):
    return [block.place for block in blocks_of(document)]


def zipped(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def docx(body, **parts):
    """Each of `parts` is named for its kind, as styles or header2 is, and that name is also its id."""
    kinds = {name: name.rstrip("0123456789") for name in parts}
    relations = "".join(f'<Relationship Id="{n}" Type="types/{kinds[n]}" Target="{n}.xml"/>' for n in parts)
    files = {
        f"word/{name}.xml": f"<w:{kinds[name]} {NAMESPACES}>{xml}</w:{kinds[name]}>" for name, xml in parts.items()
    }
    files["word/document.xml"] = f"<w:document {NAMESPACES}><w:body>{body}</w:body></w:document>"
    return zipped({**files, "word/_rels/document.xml.rels": f"<Relationships>{relations}</Relationships>"})


def run(text, properties=""):
    return f"<w:r><w:rPr>{properties}</w:rPr><w:t>{text}</w:t></w:r>"


def paragraph(*runs, properties=""):
    content = "".join(each if each.startswith("<") else run(each) for each in runs)
    return f"<w:p><w:pPr>{properties}</w:pPr>{content}</w:p>"

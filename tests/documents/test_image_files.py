import io

import numpy as np
import pytest
from PIL import Image

import hf_attn_scores as hfa

from .pdf_support import at, pdf

PAGE = Image.new("RGB", (64, 48), "white")
PAGE.paste("black", (0, 0, 32, 16))
INK = np.array(PAGE.convert("L"))


def saved(image, kind, **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def turned_by_exif(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(PAGE.transpose(Image.Transpose.ROTATE_90), kind, exif=exif)


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "file.png").write_bytes(content)
        return hfa.read_images(tmp_path / "file.png")

    return read


FILES = {
    "turned JPEG": lambda: turned_by_exif("JPEG"),
    "turned PNG": lambda: turned_by_exif("PNG"),
    "turned TIFF": lambda: turned_by_exif("TIFF"),
    "CMYK": lambda: saved(PAGE.convert("CMYK"), "JPEG"),
    "fax": lambda: saved(PAGE.convert("1"), "TIFF", compression="group4"),
    "coarse fax": lambda: saved(PAGE.resize((64, 24), Image.Resampling.NEAREST), "TIFF", dpi=(200, 100)),
    "16 bits": lambda: saved(Image.fromarray(INK.astype(np.uint16) * 240 + 4000), "TIFF"),
    "black on nothing": lambda: saved(Image.fromarray(np.dstack([0 * INK] * 3 + [255 - INK])), "PNG"),
    "palette": lambda: saved(PAGE.convert("P"), "GIF"),
    "WebP": lambda: saved(PAGE, "WEBP"),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_picture_reads_as_a_person_sees_it(read, kind):
    (page,) = read(FILES[kind]())
    assert page.mode == "RGB" and not page.getexif() and np.array_equal(np.array(page.convert("L")) > 127, INK > 127)


def test_each_page_of_a_tiff_and_of_a_pdf(read):
    pages = read(saved(PAGE, "TIFF", save_all=True, append_images=[Image.new("L", (10, 20))]))
    assert [each.size for each in pages] == [(64, 48), (10, 20)] and not pages.points
    pages = read(pdf(at(20, 30, "Rent"), ""))
    assert [each.convert("L").getextrema()[0] for each in pages] == [0, 255] and len(pages.points) == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b"", "not a picture"),
        (lambda: b"Rent: 940", "not a picture"),
        (lambda: saved(PAGE, "JPEG")[:-40], "is damaged"),
        (lambda: saved(PAGE, "PNG")[:70], "is damaged"),
        (lambda: saved(PAGE, "TIFF")[:900], "is damaged"),
        (lambda: b"%PDF-1.4 and no more", "could not be read as a PDF"),
        (lambda: saved(Image.new("1", (9000, 8000)), "PNG"), "limit of 64,000,000 pixels"),
        (lambda: saved(Image.new("1", (14000, 14000)), "PNG"), "limit of 64,000,000 pixels"),
        (lambda: saved(PAGE, "TIFF", save_all=True, append_images=[PAGE] * 50), "limit of 50 pages"),
        (lambda: pdf(*[""] * 51), "limit of 50 pages"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(read, content, cause):
    with pytest.raises(ValueError, match=rf"^\S*file.png .*{cause}"):
        read(content())

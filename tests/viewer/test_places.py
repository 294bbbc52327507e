"""Clicking a JSON field lights its place, on a scan and on a text PDF."""

import io
import json

import numpy as np
import pytest
import torch
from PIL import Image
from reportlab.pdfgen.canvas import Canvas
from transformers import AutoModelForImageTextToText, AutoProcessor

import hf_attn_scores as hfa

from ..support.texts import SMOLVLM
from .browser import PHONE, settled

pytestmark = pytest.mark.slow
WIDTH, HEIGHT = 420, 560
FIELDS = {
    "number": ("Invoice number", "20417", 60),
    "customer": ("Customer", "Ada Byrne", 270),
    "total": ("Total", "242.40", 490),
}
QUESTION, ANSWER = "Give the invoice as JSON.", json.dumps({name: value for name, (_, value, _) in FIELDS.items()})


def write_invoice(path, with_cover):
    canvas = Canvas(str(path), (WIDTH, HEIGHT))
    if with_cover:
        canvas.drawString(40, 300, "Thank you for your order.")
        canvas.showPage()
    canvas.setFontSize(20)
    for label, value, y in [*FIELDS.values(), ("Date", "14 March", 160), ("Chain", "34.90", 380)]:
        canvas.drawString(30, HEIGHT - y, f"{label}:")
        canvas.drawString(200, HEIGHT - y, value)
    canvas.save()
    return path


@pytest.fixture(scope="module", params=["scan", "text"])
def traced(request, tmp_path_factory, model, tokenizer):
    path = write_invoice(tmp_path_factory.mktemp("invoice") / "invoice.pdf", request.param == "text")
    if request.param == "text":
        return hfa.trace(model, tokenizer, hfa.read_document(path), QUESTION, answer=ANSWER)
    (page,) = hfa.read_images(path)
    page.convert("L").save(path, resolution=72 * page.width / WIDTH)
    seeing = AutoModelForImageTextToText.from_pretrained(
        SMOLVLM, attn_implementation="flash_scores", dtype=torch.float32
    )
    processor = AutoProcessor.from_pretrained(SMOLVLM, size={"longest_edge": 1024})
    return hfa.trace(seeing, processor, hfa.read_images(path), QUESTION, answer=ANSWER)


@pytest.mark.parametrize("screen", [{"viewport": {"width": 1280, "height": 720}}, PHONE], ids=["desktop", "phone"])
def test_a_field_lights_its_place(visit, traced, screen):
    page = visit(traced.to_html(), **screen)
    for name, (_, value, y) in reversed(FIELDS.items()):
        button = page.locator("#statements button", has_text=value)
        button.tap() if screen is PHONE else button.click()
        mark, frame = (settled(page).locator(each).bounding_box() for each in (".mark.best", ".frame:visible"))
        scale = frame["width"] / WIDTH
        left, top = (mark["x"] - frame["x"]) / scale, (mark["y"] - frame["y"]) / scale
        shown = left, top, left + mark["width"] / scale, top + mark["height"] / scale
        assert shown == pytest.approx(traced.fields[name].sources[0].box, abs=1.5)
        assert shown[0] < 250 and shown[2] > 200 and shown[1] < y and shown[3] > y - 14
        assert 0 <= mark["y"] <= screen["viewport"]["height"] - mark["height"]
        pixels = np.array(Image.open(io.BytesIO(page.screenshot(clip=mark))).convert("RGB"), int)
        assert (pixels[..., 0] - pixels[..., 2]).max() > 60 and pixels.sum(2).min() < 400  # amber, over ink
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

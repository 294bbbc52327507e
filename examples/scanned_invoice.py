"""Ask a vision-language model about a scanned invoice, and outline the place that each answer was read from."""

import argparse
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

import hf_attn_scores as hfa

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = ["What is the invoice number?", "Who is the customer?", "What is the total?"]


def sample_invoice() -> Image.Image:
    image = Image.new("RGB", (1000, 760), "#fbfaf6")
    pen = ImageDraw.Draw(image)
    pen.text((60, 45), "Harbour Cycles", "black", font_size=52)
    pen.text((940, 65), "Invoice no. 20417", "black", anchor="ra", font_size=32)
    pen.text((60, 170), "Customer: Ada Byrne", "black", font_size=32)
    pen.text((940, 170), "Date: 14 March", "black", anchor="ra", font_size=32)
    rows = {"Rear wheel": "129.00", "Brake pads": "18.50", "Chain": "34.90", "Labour": "60.00", "Total": "242.40"}
    for line, (item, price) in enumerate(rows.items()):
        pen.line((60, 265 + 92 * line, 940, 265 + 92 * line), "grey")
        pen.text((60, 290 + 92 * line), item, "black", font_size=34)
        pen.text((940, 290 + 92 * line), price, "black", anchor="ra", font_size=34)
    return image.rotate(0.6, Image.Resampling.BICUBIC, fillcolor="#fbfaf6")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", help="a picture or a PDF, of which the first page is read")
parser.add_argument("--size", type=int, default=1024, help="the longest side that the model sees, in pixels")
arguments = parser.parse_args()

image = hfa.read_images(arguments.file)[0] if arguments.file else sample_invoice()
processor = AutoProcessor.from_pretrained(NAME, size={"longest_edge": arguments.size})
model = AutoModelForImageTextToText.from_pretrained(NAME, attn_implementation="flash_scores", dtype=torch.float32)
results = hfa.trace(model, processor, image, QUESTIONS, max_new_tokens=20)  # the picture is read once

outlined = image.copy()
for result in results:
    print(f"> {result.question}\n{result}\n")
    for source in result.sources[:1]:
        ImageDraw.Draw(outlined).rectangle(source.box, outline="orange", width=5)
outlined.save("invoice.png")
Path("invoice.html").write_text(results[-1].to_html(), encoding="utf-8")
print("Wrote invoice.png and invoice.html")

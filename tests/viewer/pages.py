"""Reads the data in a page, without a browser."""

import base64
import json
import re

import numpy as np

import hf_attn_scores as hfa


def told(*arguments, heads=None, **options):
    page = hfa.show(*arguments, **options).to_html(heads)
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', page)[1])["items"]


def cells_of(sheet):
    packed = sheet["detail"]["arrays"]["values"]
    return np.frombuffer(base64.b64decode(packed["bytes"]), np.float16).astype(np.float32) * packed["scale"]


def positions_of(axis):
    first = axis["positions"]
    return first if isinstance(first, list) else list(range(first, first + axis["length"]))

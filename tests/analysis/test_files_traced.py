"""What a trace of a file says of where its sources are, in Python and from the command."""

import json

import pytest
from matplotlib.figure import Figure

import hf_attn_scores as hfa
from hf_attn_scores_cli import main

from ..support.texts import FACT, QUESTION


def test_a_pdf_s_source_has_the_box_of_its_line(model, tokenizer, tmp_path):
    figure = Figure(figsize=(8, 4), dpi=72)
    figure.text(0.1, 0.8, "Soup is served at noon.")
    drawn = figure.text(0.1, 0.4, FACT)
    figure.savefig(tmp_path / "a.pdf")
    left, bottom, right, top = drawn.get_window_extent().extents
    document = hfa.read_document(tmp_path / "a.pdf")
    chat = [{"role": "system", "content": document}, {"role": "user", "content": QUESTION}]
    for given in ({"context": document, "question": QUESTION}, {"messages": chat}):
        result = hfa.trace(model, tokenizer, answer=FACT, **given)
        assert result.sources[0].page == 1 and result.to_dict()["sources"][0]["box"] == list(result.sources[0].box)
        assert result.sources[0].box == pytest.approx((left, 288 - top, right, 288 - bottom), abs=5)


def test_a_path_in_place_of_a_text_names_the_way_out(model, tokenizer, tmp_path):
    with pytest.raises(ValueError, match="read_document"):
        hfa.trace(model, tokenizer, [tmp_path / "a.pdf"], QUESTION)


def test_the_command_names_places_ways_and_what_it_left_out_and_fills_a_folder(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.html").write_text(
        f"<h1>Menu</h1><p>Soup is at noon.</p><h1>Gates</h1><p>{FACT}</p><img src='a.png'>"
    )
    asked = ["-q", "When is soup?", "--answer", "Soup is at noon.", "-q", QUESTION]
    asked += ["--answer", f"<think>{FACT}</think>Type 48213."]
    assert main(["trace", "a.html", *asked, "--html", "out/"]) == 0
    out, (note,) = capsys.readouterr().out, hfa.read_document("a.html").unread
    assert 'under "Gates"' in out and "line" not in out and f"through the thinking: {FACT}" in out and note in out
    assert sorted(each.name for each in (tmp_path / "out").iterdir()) == ["trace-1.html", "trace-2.html"]
    assert main(["trace", "a.html", *asked[4:], "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert (data["thinking"], data["unread"], data["sources"][0]["through"][0]["text"]) == (
        FACT,
        [f"Not read: {note}."],
        FACT,
    )

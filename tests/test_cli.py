import json
import resource
import subprocess
import sys

import datasets
import pytest
from PIL import Image
from reportlab.pdfgen.canvas import Canvas
from transformers import AutoTokenizer

import hf_attn_scores as hfa
from hf_attn_scores_cli import main

from .support.models import batch, small
from .support.texts import FACT, QUESTION, SMOLLM, with_a_fact
from .support.vision import family, noise

ROWS = ["Café one, two, one, two.", 'He said "naïve".']


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), AutoTokenizer.from_pretrained(SMOLLM)
    small(vocab_size=len(tokenizer)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_help_does_not_import_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "hf_attn_scores_cli", "--help"], capture_output=True, text=True
    )
    assert "doctor" in result.stdout and "argparse" in result.stderr and "torch" not in result.stderr


def test_trace_as_json_from_a_windows_file(run, tmp_path):
    (tmp_path / "a.txt").write_bytes(with_a_fact().replace("\n", "\r\n").encode("utf-16"))
    status, out, err = run("trace", "a.txt", "-q", QUESTION, "--json", "--html", "a.html", "--max-new-tokens", 20)
    result, start = json.loads(out), with_a_fact().index(FACT)
    assert (
        status == 0
        and list(result) == ["answer", "sources", "statements", "question", "thinking", "truncated", "unread"]
        and "48213" in result["answer"]
        and "Reading" in err
    )
    assert result["sources"][0] == {
        "text": FACT,
        "start": start,
        "end": start + len(FACT),
        "score": pytest.approx(0.5, abs=0.45),
    }
    assert '"pooled":' in (tmp_path / "a.html").read_text()


def test_terminal_escapes_stay_text(run, tmp_path):
    (tmp_path / "a.txt").write_text("Some text.\n\nThe code is \x1b[31m\x1b]0;title\x07 48213 \u202e.")
    _, out, _ = run(
        "trace", "a.txt", "-q", "What is the code?", "--answer", "The code is \x1b[31m\x1b]0;title\x07 48213"
    )
    assert r"line 3  The code is \x1b[31m\x1b]0;title\x07 48213 \u202e." in out and not {"\x1b", "\x07"} & set(out)


def test_view_a_text_and_a_saved_file(run, tmp_path, tiny):
    (tmp_path / "text.txt").write_text("One 🙂 two. One 🙂 two.")
    hfa.save(small()(**batch(), output_attentions=True).attentions, tmp_path / "maps.safetensors")
    assert run("view", "text.txt", "--model", tiny)[0] == run("view", "maps.safetensors")[0] == 0
    assert '" two"' in (tmp_path / "text.attention.html").read_text()
    assert '"length":12' in (tmp_path / "maps.attention.html").read_text()


def test_heads_reads_every_kind_of_file_alike(run, tmp_path, tiny):
    table = datasets.Dataset.from_dict({"id": [1, 2], "text": ROWS})
    (tmp_path / "named").mkdir()
    table.to_csv("a.csv"), table.to_json("a.jsonl"), table.to_parquet("a.parquet"), table.to_json("named/train.jsonl")
    (tmp_path / "a.txt").write_text("\n\n".join(ROWS))
    outputs = [
        run("heads", name, "--model", tiny, "--json")[1] for name in ("a.txt", "a.csv", "a.jsonl", "a.parquet", "named")
    ]
    assert len(json.loads(outputs[0])) == 8 and len(set(outputs)) == 1
    assert (
        "previous_token" in run("heads", "a.txt", "--model", tiny, "--plot", "a.png")[1]
        and (tmp_path / "a.png").exists()
    )


def test_doctor(run):
    out = " ".join(run("doctor")[1].split())
    assert "cpu runs (" in out and "triton does not run: it takes CUDA tensors" in out


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (b" \r\n", ["trace", "a", "-q", "Why?"], "has no text"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\r", ["view", "a"], "is not text"),
        (b"Text.", ["trace", "a", "-q", "Why?", "--html", "no/out.html"], "Cannot write"),
        (b"Text.", ["view", "a", "--html", "a"], "is the input"),
        (b'{"text": "a"}\n{', ["heads", "a.jsonl"], "is not JSON at line 2"),
        (b"id,text\n1,a,b", ["heads", "a.csv"], "more cells in line 2"),
        (b"id,body\n1,a", ["heads", "a.csv"], "Set --column"),
        (b"", ["view", "a"], "is empty"),
        (b"\xd0\xcf\x11\xe0", ["trace", "a.doc", "-q", "Why?"], "Save it as .docx"),
        (b"%PDF-1.4 and no more", ["trace", "a.pdf", "-q", "Why?"], "could not be read as a PDF"),
        (b"Text.", ["trace", "a.docx", "-q", "Why?"], "could not be read as a Word file"),
        (b"\xff\xfe\xfd", ["trace", "a", "-q", "Why?", "--encoding", "utf-8"], "--encoding"),
        (b"Text.", ["trace", "a", "-q", "Why?", "-q", "How?", "--answer", "So"], "one for each"),
        (b'text\n"a"b', ["heads", "a.csv"], "stray quote"),
        (b"Text.", ["view", "a", "--serve", "--html", "b"], "Leave out --html"),
        (b"Text.", ["view", "a.safetensors"], "not a safetensors file"),
        (b"Text.", ["view", "a.safetensors", "--dtype", "float16"], "Leave out --dtype"),
        (b"Text.", ["trace", "a", "-q", "Why?", "--model", "a.gguf", "--device", "cpu"], "Leave out --device"),
        *(
            (b"Text.", ["view", "a", "--device", name], f"--device is {name!r}, and torch sees no such device")
            for name in ("gpu", "cuda:256", "cpu:", "meta", "")
        ),
    ],
)
def test_bad_input_gets_one_line_before_any_model_loads(run, tmp_path, content, arguments, message):
    (tmp_path / arguments[1]).write_bytes(content)
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err


def test_several_files_and_questions_give_an_object_and_a_page_each(run, tmp_path):
    (tmp_path / "a.html").write_text("<html><body><h1>Menu</h1><p>Soup is at <b>noon</b>.</p><p>Tea is at five.</p>")
    (tmp_path / "b.txt").write_text(f"Gates\n{FACT}")
    asked = ["-q", "When is soup?", "--answer", "Soup is at noon.", "-q", QUESTION, "--answer", '{"code": 48213}']
    _, out, _ = run(
        "trace", "a.html", "b.txt", *asked, "--verify", "--system", "Be brief.", "--json", "--html", "o.html"
    )
    soup, gate = (json.loads(line)["statements"][0] for line in out.splitlines())
    assert (soup["sources"][0]["document"], soup["sources"][0]["text"]) == ("a.html", "Soup is at noon.")
    assert gate["path"] == "code" and gate["mattered"] and gate["sources"][0]["effect"] > 5
    assert (tmp_path / "o-1.html").exists() and '"b.txt"' in (tmp_path / "o-2.html").read_text()
    out = run("trace", "a.html", "b.txt", *asked, "--verify")[1]
    assert f"> {QUESTION}" in out and f"nats  b.txt line 2  {FACT}" in out


def test_a_full_disk_leaves_the_earlier_page_whole(run, tmp_path):
    hfa.save(small()(**batch(), output_attentions=True).attentions, tmp_path / "maps.safetensors")
    (tmp_path / "page.html").write_text("earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        status, _, err = run("view", "maps.safetensors", "--html", "page.html")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and "Could not write page.html" in err and (tmp_path / "page.html").read_text() == "earlier"
    assert sorted(each.name for each in tmp_path.iterdir()) == ["maps.safetensors", "page.html"]


@pytest.fixture
def seeing(tmp_path, monkeypatch):
    """Puts a small vision-language model in the place of the default one."""
    for each in family("idefics3"):
        each.save_pretrained(tmp_path / "seeing")
    monkeypatch.setattr("hf_attn_scores_cli.DEFAULT_VISION_MODEL", "seeing")


@pytest.mark.parametrize(("name", "where"), [("a.jpg", ""), ("a.tiff", ""), ("a.pdf", "page 1  ")])
def test_a_picture_or_a_scan_gets_a_model_that_sees(run, tmp_path, seeing, name, where):
    noise((200, 150)).save(name)
    status, out, err = run("trace", name, "-q", "What is it?", "--answer", "A cat.", "--html", "a.html")
    assert status == 0 and "Loading seeing" in err and f"%  {where}box (" in out
    assert "data:image/jpeg" in (tmp_path / "a.html").read_text()


def test_a_stamp_does_not_make_a_scan_text_unless_the_model_cannot_see(run, seeing, tiny):
    canvas = Canvas("a.pdf", (200, 150))
    canvas.drawInlineImage(Image.new("L", (200, 150), 240), 0, 0)
    canvas.drawString(5, 5, "Scanned on Monday")
    canvas.save()
    arguments = "trace", "a.pdf", "-q", "What is it?", "--answer", "A cat.", "--json"
    assert json.loads(run(*arguments)[1])["sources"][0]["text"] == ""
    assert json.loads(run(*arguments, "--model", tiny)[1])["unread"] == ["Not read: scans with no OCR layer (page 1)."]


def test_a_model_for_text_refuses_a_picture_before_it_is_loaded(run, tiny):
    noise((20, 20)).save("a.png")
    status, _, err = run("trace", "a.png", "-q", "What is it?", "--model", tiny)
    assert status == 1 and "is given only text. Leave out --model" in err and "Loading" not in err

import json
import subprocess
import sys

import datasets
import pytest
from transformers import AutoTokenizer

import hf_attn_scores as hfa
from hf_attn_scores.text_files import read_rows, read_text
from hf_attn_scores_cli import main

from .models import batch, small
from .texts import FACT, QUESTION, SMOLLM, with_a_fact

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
    assert status == 0 and list(result) == ["answer", "sources"] and "48213" in result["answer"] and "Reading" in err
    assert result["sources"][0] == {
        "text": FACT,
        "start": start,
        "end": start + len(FACT),
        "score": pytest.approx(0.5, abs=0.45),
    }
    assert '"levels":' in (tmp_path / "a.html").read_text()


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
    assert '"tokens":[12,12]' in (tmp_path / "maps.attention.html").read_text()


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
        (b'{"text": "a"}\n{', ["heads", "a.jsonl"], "Line 2"),
        (b"text\na,b", ["heads", "a.csv"], "Row 2"),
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, encoding, newline):
    files = {
        "a.txt": f"\n{ROWS[0]}\n \n\n{ROWS[1]}\n\n",
        "a.jsonl": "\n\n".join(json.dumps({"text": row}, ensure_ascii=False) for row in ROWS) + "\n\n",
        "a.csv": '\nsep=;\nid; text\n1;Café one, two, one, two.\n\n2;"He said ""naïve""."\n;\n',
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content.replace("\n", newline).encode(encoding))
        assert read_text(tmp_path / name) == content
        texts = [row if isinstance(row, str) else row["text"] for row in read_rows(tmp_path / name)]
        assert list(filter(None, texts)) == ROWS

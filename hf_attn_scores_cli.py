"""The hf-attn-scores command. It lies outside the package, so that --help need not import torch."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _file(text: str) -> Path:
    if not Path(text).exists() or Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"there is no file {text!r}")
    return Path(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hf-attn-scores", description="See where a language model looks.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name != "doctor":
            kinds = "a name, a folder or a .gguf file" if name == "trace" else "a name or a folder"
            added.add_argument("--model", default=DEFAULT_MODEL, metavar="NAME", help=f"{kinds} (default: %(default)s)")
            added.add_argument("--device", help="such as cpu, cuda:1 or mps (default: cuda, else mps, else cpu)")
            added.add_argument(
                "--dtype",
                choices=("auto", "float32", "bfloat16", "float16"),
                help="auto is the checkpoint's own (default: float32 on the CPU, else auto)",
            )
        return added

    trace = command("trace", "answer a question about a text, and show the sentences that the answer came from")
    trace.add_argument("file", type=_file, metavar="FILE", help="a text file")
    trace.add_argument("-q", "--question", required=True)
    trace.add_argument("--answer", help="trace this answer instead of generating one")
    trace.add_argument("--max-new-tokens", type=_count, default=128, metavar="N", help="default: %(default)s")
    trace.add_argument("--json", action="store_true", help="print the answer and its sources as JSON")
    trace.add_argument("--html", type=Path, metavar="OUT", help="also write the interactive page")

    view = command("view", "write the interactive page for a text, or for maps from hf_attn_scores.save")
    view.add_argument("file", type=_file, metavar="FILE", help="a text file, or a .safetensors file")
    view.add_argument("--html", type=Path, metavar="OUT", help="default: the file's stem, then .attention.html")

    heads = command("heads", "score every head over a dataset")
    heads.add_argument("dataset", metavar="DATASET", help="a dataset's name, or a text, JSONL, CSV or Parquet file")
    heads.add_argument("--config", help="of a named dataset")
    heads.add_argument("--split", default="train", help="of a named dataset (default: %(default)s)")
    heads.add_argument("--column", default="text", help="where a row keeps its text (default: %(default)s)")
    heads.add_argument("--limit", type=_count, default=200, metavar="N", help="rows to read (default: %(default)s)")
    heads.add_argument("--json", action="store_true", help="print JSON instead of a table")
    heads.add_argument("--plot", type=Path, metavar="OUT", help="also write a figure, such as heads.png")

    command("doctor", "say which backends run here, and why the others do not")
    return parser


def main(argv: list[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        from hf_attn_scores import cli, terminal

        if hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(
                errors="backslashreplace"
            )  # a console that lacks a character must not lose the answer
        try:
            getattr(cli, arguments.command)(arguments)
        except (OSError, ValueError, TypeError, ImportError, RuntimeError, MemoryError) as error:
            print(f"hf-attn-scores: {terminal.printable(str(error))}", file=sys.stderr)
            return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())

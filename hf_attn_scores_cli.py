"""Parses the arguments of hf-attn-scores. It lies outside the package, so that --help need not import torch."""

from __future__ import annotations

import argparse
import importlib
import sys
from pathlib import Path

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


class _Model(argparse.Action):
    """A model that is named takes the place of both defaults."""

    def __call__(self, _: object, arguments: argparse.Namespace, name: object, option: object = None) -> None:
        arguments.model = arguments.vision_model = name


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _file(text: str) -> Path:
    if not Path(text).exists() or Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"there is no file {text!r}")
    return Path(text)


def _head(text: str) -> tuple[int, int]:
    layer, _, head = text.partition(".")
    if not (layer.isdecimal() and head.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a layer and a head, such as 12.3")
    return int(layer), int(head)


def _encoding(text: str) -> str:
    try:
        "a".encode(text)
    except (LookupError, UnicodeError):
        raise argparse.ArgumentTypeError(f"{text!r} is not an encoding, such as utf-8, cp1251 or gbk") from None
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hf-attn-scores", description="See where a language model looks.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name not in ("doctor", "run"):
            kinds = "a name, a folder or a .gguf file" if name == "trace" else "a name or a folder"
            usual = "%(default)s" + f", or for pictures {DEFAULT_VISION_MODEL}" * (name == "trace")
            added.add_argument(
                "--model", action=_Model, default=DEFAULT_MODEL, metavar="NAME", help=f"{kinds} (default: {usual})"
            )
            added.add_argument("--device", help="such as cpu, cuda:1 or mps (default: cuda, else mps, else cpu)")
            added.add_argument(
                "--dtype",
                choices=("auto", "float32", "bfloat16", "float16"),
                help="auto is the checkpoint's own (default: float32 on the CPU, else auto)",
            )
            added.add_argument("--encoding", type=_encoding, metavar="NAME", help="of the text (default: detected)")
        return added

    trace = command("trace", "answer questions about documents, and show where each statement came from")
    trace.add_argument("file", type=_file, nargs="+", metavar="FILE", help="text, PDF, Word or HTML files, or pictures")
    trace.set_defaults(vision_model=DEFAULT_VISION_MODEL)
    trace.add_argument("-q", "--question", required=True, action="append", help="may be given several times")
    trace.add_argument("--answer", action="append", help="trace this answer instead of generating one")
    trace.add_argument("--system", metavar="TEXT", help="a system message")
    trace.add_argument("--verify", action="store_true", help="hide each leading source, and rank by what is lost")
    trace.add_argument("--max-new-tokens", type=_count, default=128, metavar="N", help="default: %(default)s")
    trace.add_argument("--json", action="store_true", help="print the answer and its sources as JSON")
    trace.add_argument("--html", metavar="OUT", help="also write the interactive page, to a file or into a folder/")

    view = command("view", "write the interactive page for a text, or for maps from hf_attn_scores.save")
    view.add_argument("file", type=_file, metavar="FILE", help="a document, or a .safetensors file")
    view.add_argument("--html", type=Path, metavar="OUT", help="default: the file's stem, then .attention.html")
    view.add_argument("--heads", type=_head, nargs="+", metavar="L.H", help="those that a long text's page has exactly")
    view.add_argument("--serve", action="store_true", help="serve the page to this machine, with every head exact")
    view.add_argument("--port", type=_count, metavar="N", help="for --serve (default: a free one)")

    heads = command("heads", "score every head over a dataset")
    heads.add_argument("dataset", metavar="DATASET", help="a dataset's name, or a text, JSON, CSV or Parquet file")
    heads.add_argument("--config", help="of a named dataset")
    heads.add_argument("--split", default="train", help="of a named dataset (default: %(default)s)")
    heads.add_argument("--column", default="text", help="where a row keeps its text (default: %(default)s)")
    heads.add_argument("--limit", type=_count, default=200, metavar="N", help="rows to read (default: %(default)s)")
    heads.add_argument("--json", action="store_true", help="print JSON instead of a table")
    heads.add_argument("--plot", type=Path, metavar="OUT", help="also write a figure, such as heads.png")
    heads.add_argument("--html", type=Path, metavar="OUT", help="also write a page on which a head opens its examples")
    heads.add_argument("--examples", type=_count, metavar="N", help="texts for each head and score (--html: 5)")

    run = command("run", "run a Python script, with flash_scores wherever it asks for eager attention")
    run.usage = "%(prog)s [-h] (SCRIPT | -m MODULE) [ARGS ...]"
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    run.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT ARGS", help="passed on as they are")

    command("doctor", "say which backends run here, and why the others do not")
    return parser


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.command == "run":
        target, *rest = arguments.words or parser.error("run needs a script, or -m and a module")
        if not (arguments.is_module or Path(target).exists()):
            parser.error(f"there is no file {target!r}")
        return importlib.import_module("hf_attn_scores_run").run(target, rest, arguments.is_module)
    try:
        from hf_attn_scores import terminal

        command = importlib.import_module(f"hf_attn_scores.cli.{arguments.command}")
        if hasattr(sys.stdout, "reconfigure"):
            # A console that lacks a character must not lose the answer.
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            command.run(arguments)
        except (OSError, ValueError, TypeError, ImportError, RuntimeError, MemoryError) as error:
            print(f"hf-attn-scores: {terminal.printable(str(error))}", file=sys.stderr)
            return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())

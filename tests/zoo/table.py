"""The table of model types in docs/models.md."""

import re
from pathlib import Path

import transformers

from .verdicts import KINDS, Verdict

PAGE = Path(__file__).parents[2] / "docs/models.md"
_HEADING = "## Every model type"


def write(verdicts):
    lines = [_HEADING, "", f"On transformers {transformers.__version__}. `python -m tests.zoo` writes this table.", ""]
    lines += ["| Result | Kind | Count | Types |", "|---|---|---|---|"]
    for verdict in Verdict:
        for kind in KINDS:
            if types := sorted(
                name for (of_kind, name), each in verdicts.items() if (of_kind, each) == (kind, verdict)
            ):
                lines.append(f"| {verdict.value} | {kind} | {len(types)} | {', '.join(types)} |")
    PAGE.write_text(PAGE.read_text().partition(_HEADING)[0] + "\n".join(lines) + "\n")


def read():
    """The documented verdicts, if they are for the installed release."""
    table = PAGE.read_text().partition(_HEADING)[2]
    if f"transformers {transformers.__version__}." not in table:
        return {}
    rows = re.findall(r"^\| (.+) \| (\w+) \| \d+ \| (.+) \|$", table, re.MULTILINE)
    return {(kind, name): Verdict(result) for result, kind, types in rows for name in types.split(", ")}

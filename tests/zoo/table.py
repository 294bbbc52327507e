"""The verdicts that each tested release should give, and the table that docs/models.md makes of the newest."""

import itertools
import json
from pathlib import Path

import transformers
from packaging.version import Version

from .verdicts import KINDS, Verdict

DATA, PAGE = Path(__file__).with_name("expected.json"), Path(__file__).parents[2] / "docs/models.md"
_HEADING = "## Every model type"


def _releases():
    """For each release, verdict and kind, the model types."""
    return json.loads(DATA.read_text())


def expected():
    """By kind and model type. Empty if the installed release has not been recorded."""
    verdicts = _releases().get(transformers.__version__, {})
    return {
        (kind, name): Verdict[verdict]
        for verdict, kinds in verdicts.items()
        for kind, names in kinds.items()
        for name in names.split()
    }


def markdown():
    release, verdicts = max(_releases().items(), key=lambda item: Version(item[0]))
    lines = [_HEADING, "", f"On transformers {release}. `python -m tests.zoo` writes this table.", ""]
    lines += ["| Result | Kind | Count | Types |", "|---|---|---|---|"]
    for verdict, kinds in verdicts.items():
        for kind, names in kinds.items():
            lines.append(f"| {Verdict[verdict].value} | {kind} | {len(names.split())} | {', '.join(names.split())} |")
    return "\n".join(lines) + "\n"


def write(verdicts):
    """Records these as the installed release's."""
    grouped = {}
    for verdict, kind in itertools.product(Verdict, KINDS):
        if names := sorted(name for (of_kind, name), each in verdicts.items() if (of_kind, each) == (kind, verdict)):
            grouped.setdefault(verdict.name, {})[kind] = " ".join(names)
    DATA.write_text(json.dumps(_releases() | {transformers.__version__: grouped}, indent=2) + "\n")
    PAGE.write_text(PAGE.read_text().partition(_HEADING)[0] + markdown())

"""The outcomes that each tested release should give, and the tables that docs/models.md makes of the newest."""

import json
from pathlib import Path

import transformers
from packaging.version import Version

from .kinds import KINDS
from .verdicts import Outcome, Verdict

DATA, PAGE = Path(__file__).with_name("expected.json"), Path(__file__).parents[2] / "docs/models.md"
_HEADING = "## Every model type"
_PATHS_STILL_WORK = (
    "These are refusals of layer numbers and of the default layers. `record` and `edit` still take the path of any "
    "module whose attention can be seen."
)


def _releases():
    """For each release, the types by verdict, and by feature and reason for refusing it."""
    return json.loads(DATA.read_text())


def _by_kind(cases):
    names = {kind: sorted(name for of_kind, name in cases if of_kind == kind) for kind in KINDS}
    return {kind: " ".join(each) for kind, each in names.items() if each}


def _cases(by_kind):
    return [(kind, name) for kind, names in by_kind.items() for name in names.split()]


def expected():
    """By kind and model type. Empty if the installed release has not been recorded."""
    release = _releases().get(transformers.__version__, {"verdicts": {}, "refusals": {}})
    outcomes = {
        case: Outcome(Verdict[verdict], {}) for verdict, kinds in release["verdicts"].items() for case in _cases(kinds)
    }
    for feature, reasons in release["refusals"].items():
        for reason, kinds in reasons.items():
            for case in _cases(kinds):
                outcomes[case].refusals[feature] = reason
    return outcomes


def markdown():
    version, release = max(_releases().items(), key=lambda item: Version(item[0]))
    lines = [_HEADING, "", f"On transformers {version}. `python -m tests.zoo` writes these tables.", ""]
    lines += ["| Result | Kind | Count | Types |", "|---|---|---|---|"]
    for verdict, kinds in release["verdicts"].items():
        for kind, names in kinds.items():
            lines.append(f"| {Verdict[verdict].value} | {kind} | {len(names.split())} | {', '.join(names.split())} |")
    lines += ["", "### What is refused", "", _PATHS_STILL_WORK, "", "| Feature | Why | Types |", "|---|---|---|"]
    for feature, reasons in release["refusals"].items():
        for reason, kinds in reasons.items():
            types = ". ".join(f"*{kind}:* {', '.join(names.split())}" for kind, names in kinds.items())
            lines.append(f"| {feature} | {reason} | {types} |")
    return "\n".join(lines) + "\n"


def write(outcomes):
    """Records these as the installed release's."""
    verdicts, refusals = {}, {}
    for verdict in Verdict:
        if cases := [case for case, outcome in outcomes.items() if outcome.verdict is verdict]:
            verdicts[verdict.name] = _by_kind(cases)
    for feature, reason in sorted({refusal for outcome in outcomes.values() for refusal in outcome.refusals.items()}):
        cases = [case for case, outcome in outcomes.items() if outcome.refusals.get(feature) == reason]
        refusals.setdefault(feature, {})[reason] = _by_kind(cases)
    releases = _releases() | {transformers.__version__: {"verdicts": verdicts, "refusals": refusals}}
    DATA.write_text(json.dumps(releases, indent=2) + "\n")
    PAGE.write_text(PAGE.read_text().partition(_HEADING)[0] + markdown())

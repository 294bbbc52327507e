import argparse
import os

import transformers

from . import (
    any_model,
    interventions,
    invoices,
    kernel,
    model,
    questions,
    readouts,
    reads,
    reasoning,
    regions,
    shapes,
    timing,
    tracing,
    training,
    viewer,
)
from .matrix_units import matrix_units

_ALL = (
    timing.limits,
    model.prefill,
    model.generation,
    model.generation_steps,
    model.short,
    training.callback,
    interventions.map_gradients,
    interventions.edits,
    any_model.enabled,
    any_model.patches,
    shapes.shapes,
    kernel.half_precision,
    kernel.backward,
    kernel.one_step,
    kernel.decoding,
    kernel.skipping,
    matrix_units,
    readouts.readouts,
    reads.expressions,
    reads.row_totals,
    reads.forward_and_read,
    reads.small_reads,
    reads.readout_gradients,
    tracing.accuracy,
    tracing.extraction,
    invoices.invoice_fields,
    reasoning.through_reasoning,
    reasoning.stand_ins,
    questions.real_questions,
    questions.long_questions,
    tracing.tracing_cost,
    regions.image_regions,
    regions.image_cost,
    tracing.sampling,
    viewer.explorer,
    viewer.head_examples,
)
SECTIONS = {each.__name__: each for each in _ALL}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Measures the figures of docs/performance.md."
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--write", action="store_true", help="also replace the tables and plots that the docs hold")
    arguments = parser.parse_args()
    by_default = [name for name in SECTIONS if "SQUAD" in os.environ or not name.endswith("_questions")]
    chosen, timing.writes_docs = arguments.sections or by_default, arguments.write
    if unknown := set(chosen) - set(SECTIONS):
        parser.error(f"there is no section {', '.join(unknown)}; the choices are {', '.join(SECTIONS)}")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    print(timing.machine())
    for name in chosen:
        SECTIONS[name]()


if __name__ == "__main__":
    main()

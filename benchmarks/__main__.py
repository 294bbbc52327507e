import argparse

import transformers

from . import kernel, model, readouts, shapes, timing, tracing, training

_ALL = (
    timing.limits,
    model.prefill,
    model.generation,
    model.short,
    training.callback,
    shapes.shapes,
    kernel.forward,
    kernel.half_precision,
    kernel.backward,
    kernel.decoding,
    kernel.skipping,
    readouts.readouts,
    tracing.accuracy,
    tracing.tracing_cost,
    tracing.sampling,
)
SECTIONS = {each.__name__: each for each in _ALL}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Prints the tables of docs/performance.md."
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--write", action="store_true", help="also put the tables and plots into docs/")
    arguments = parser.parse_args()
    chosen, timing.writes_docs = arguments.sections or list(SECTIONS), arguments.write
    if unknown := set(chosen) - set(SECTIONS):
        parser.error(f"there is no section {', '.join(unknown)}; the choices are {', '.join(SECTIONS)}")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    print(timing.machine())
    for name in chosen:
        SECTIONS[name]()


if __name__ == "__main__":
    main()

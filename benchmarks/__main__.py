import argparse

import transformers

from . import kernel, model, readouts, tracing, training
from .timing import machine

_ALL = (
    model.prefill,
    model.short,
    training.callback,
    kernel.forward,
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
    chosen = parser.parse_args().sections or list(SECTIONS)
    if unknown := set(chosen) - set(SECTIONS):
        parser.error(f"there is no section {', '.join(unknown)}; the choices are {', '.join(SECTIONS)}")
    transformers.logging.disable_progress_bar()
    print(machine())
    for name in chosen:
        SECTIONS[name]()


if __name__ == "__main__":
    main()

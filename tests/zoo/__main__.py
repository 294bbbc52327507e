"""Records the outcomes of the model types that are named, or of all. A type that fails is left unrecorded."""

import gc
import sys

import transformers
from tqdm import tqdm

from . import table
from .kinds import CASES
from .verdicts import outcome

transformers.logging.set_verbosity_error()
gc.freeze()
chosen = [case for case in CASES if case[1] in sys.argv[1:] or not sys.argv[1:]]
outcomes = {case: each for case, each in table.expected().items() if case in CASES and case not in chosen}
failures = []
for case in tqdm(chosen):
    try:
        outcomes[case] = outcome(*case)
    except Exception as error:
        failures.append(f"{' '.join(case)} failed: {error!r:.300}")
table.write(outcomes)
sys.exit("\n".join(failures) or None)

import transformers
from tqdm import tqdm

from . import table
from .verdicts import KINDS, verdict

transformers.logging.set_verbosity_error()
table.write({case: verdict(*case) for case in tqdm([(kind, name) for kind in KINDS for name in KINDS[kind][1]])})

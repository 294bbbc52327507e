import transformers
from tqdm import tqdm

from . import table
from .verdicts import CASES, verdict

transformers.logging.set_verbosity_error()
table.write({case: verdict(*case) for case in tqdm(CASES)})

"""Every model type in Transformers, shrunken, against eager. `python -m tests.zoo` records the outcomes."""

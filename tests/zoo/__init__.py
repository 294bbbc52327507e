"""Every model type in Transformers, shrunken, against eager. `python -m tests.zoo` writes the table in the docs."""

"""Each command of hf-attn-scores is the `run` of a module here. Their arguments are in hf_attn_scores_cli.py."""

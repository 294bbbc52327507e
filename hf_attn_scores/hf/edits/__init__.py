"""hf_attn_scores.edit: from positions in a sequence to the `Edits` that each layer gives its kernel."""

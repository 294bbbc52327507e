"""Find the heads whose pattern picks GPT-2's indirect object, by giving each another prompt's (Wang et al., 2022)."""

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_attn_scores as hfa

NAME, LAYERS = "openai-community/gpt2", range(8, 12)

torch.set_grad_enabled(False)
model = AutoModelForCausalLM.from_pretrained(NAME, attn_implementation="flash_scores")
tokenizer = AutoTokenizer.from_pretrained(NAME)
prompt, other = (
    tokenizer(f"When Mary and John went to the store, {giver} gave a drink to", return_tensors="pt").input_ids
    for giver in ("John", "Mary")
)
mary, john = tokenizer(" Mary John").input_ids


def lead_of_mary() -> float:
    logits = model(prompt, logits_to_keep=1).logits[0, -1]
    return float(logits[mary] - logits[john])


def with_pattern_swapped(layer: int, head: int) -> float:
    def swap(weights: Tensor) -> None:
        weights[:, head] = patterns[layer][0][:, head]

    with hfa.patch(model, swap, layers=[layer]):
        return lead_of_mary()


with hfa.record(model) as patterns:
    model(other)
before = lead_of_mary()
leads = {(layer, head): with_pattern_swapped(layer, head) for layer in LAYERS for head in range(model.config.n_head)}
print(f"Mary's logit leads John's by {before:.2f}. With one head's pattern from the prompt in which Mary gives:")
for (layer, head), lead in sorted(leads.items(), key=lambda item: item[1])[:3]:
    print(f"  head {layer}.{head}: {lead:.2f}")

"""Lookback Lens (Chuang et al., 2024): how much each head looks at the context rather than at new text."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_attn_scores as hfa

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "The ferry to Hoy leaves Stromness at 7:45 on weekdays. When does it leave?"}]

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, attn_implementation="flash_scores", dtype=torch.float32)
inputs = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
output = model.generate(**inputs, max_new_tokens=24, output_attentions=True, return_dict_in_generate=True)

context = inputs.input_ids.shape[1]
rows = torch.cat(hfa.stitch(output), dim=1)[0, :, context:]  # [layers * heads, new tokens, all tokens]
to_context, to_new = hfa.span_mass(rows, [(0, context), (context, rows.shape[-1])]).unbind(-1)
to_context, to_new = to_context / context, to_new / torch.arange(1, rows.shape[1] + 1)
ratios = to_context / (to_context + to_new)  # the features that the paper's classifier reads

for token, ratio in zip(output.sequences[0, context + 1 :], ratios.mean(0)):
    print(f"{ratio:.2f} {tokenizer.decode(token)!r}")

"""Where each token of a served model's answer looked, through the openai client.

Start the server, then run this with OPENAI_BASE_URL=http://127.0.0.1:8000/v1 and OPENAI_API_KEY set:

    VLLM_PLUGINS=hf_attn_scores vllm serve HuggingFaceTB/SmolLM2-135M-Instruct \\
        --worker-extension-cls hf_attn_scores.vllm.Worker
"""

import torch
from openai import OpenAI
from transformers import AutoTokenizer

from hf_attn_scores.vllm import fetch

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The museum opens at nine. The spare key is kept in the greenhouse.\n\nWhere is the spare key kept?"
COPYING_HEADS = ["18.6", "17.3", "18.7", "17.4"]

client, tokenizer = OpenAI(), AutoTokenizer.from_pretrained(NAME)
options = {"output_attentions": True, "attention_heads": COPYING_HEADS, "attention_rows": "generated"}
response = client.chat.completions.with_raw_response.create(
    model=NAME,
    messages=[{"role": "user", "content": TEXT}],
    temperature=0,
    max_tokens=10,
    extra_body={"vllm_xargs": options, "return_token_ids": True},
)
completion, attentions = response.parse(), fetch(client, response)
prompt, (choice,) = completion.prompt_token_ids, completion.choices

print(choice.message.content)
rows = torch.cat(list(attentions.values()), dim=1).mean(1)[0, :, 1 : len(prompt)]  # token 0 is a sink
for token, place in zip(choice.token_ids, rows.argmax(-1).tolist()):
    print(f"{tokenizer.decode(token)!r} looked most at {tokenizer.decode(prompt[1 + place])!r}")

"""Find GPT-2's induction heads and its previous-token head (Olsson et al., 2022)."""

import torch
from transformers import AutoModel

import hf_attn_scores  # noqa: F401  (registers "flash_scores")

LENGTH = 50

model = AutoModel.from_pretrained("openai-community/gpt2", attn_implementation="flash_scores")
tokens = torch.randint(1000, 20000, (8, LENGTH), generator=torch.Generator().manual_seed(0)).repeat(1, 2)
with torch.no_grad():
    attentions = torch.stack(model(tokens, output_attentions=True).attentions)  # [layers, B, H, Q, K]


def strongest(offset: int, count: int) -> list[str]:
    scores = attentions.diagonal(offset, -2, -1).mean((1, 3))
    return [f"{index // scores.shape[1]}.{index % scores.shape[1]}" for index in scores.flatten().topk(count).indices]


# In the second copy, an induction head looks at the token after the current one's first occurrence.
print("induction heads:", *strongest(1 - LENGTH, 5))
print("previous-token head:", *strongest(-1, 1))

"""Small models of the kind that people write for themselves."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class CausalAttention(nn.Module):
    def __init__(self, width, heads, is_fused, dropout):
        super().__init__()
        self.heads, self.is_fused = heads, is_fused
        self.qkv, self.out, self.drop = nn.Linear(width, 3 * width), nn.Linear(width, width), nn.Dropout(dropout)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.is_fused:
            mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.drop.p * self.training, is_causal=True)
        else:
            later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
            weights = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(later, -math.inf).softmax(-1)
            mixed = self.drop(weights) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width, *options):
        super().__init__()
        self.norm, self.attn = nn.LayerNorm(width), CausalAttention(width, *options)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU())

    def forward(self, x):
        x = x + self.attn(self.norm(x))
        return x + self.mlp(x)


class GPT(nn.Module):
    """`reentrant`, unless None, checkpoints each block in that way."""

    def __init__(self, is_fused=False, width=32, heads=4, layers=2, dropout=0.0, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.reentrant = nn.Embedding(64, width), reentrant
        self.blocks = nn.ModuleList(Block(width, heads, is_fused, dropout) for _ in range(layers))

    def forward(self, input_ids, labels=None):
        x = self.embed(input_ids)
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        logits = x @ self.embed.weight.T
        return logits if labels is None else {"loss": F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])}


def tokens(length=20, batch=2, seed=1):
    return torch.randint(64, (batch, length), generator=torch.Generator().manual_seed(seed))


def changed_by_hooks(model, change):
    """Has a written-out `GPT` apply ``change(layer number, weights)``, with no help from this package."""
    for number, block in enumerate(model.blocks):
        block.attn.drop.register_forward_pre_hook(lambda _, args, number=number: change(number, args[0]))
    return model


class Function(nn.Module):
    """A module that runs any function, and has a parameter as a layer has."""

    def __init__(self, function):
        super().__init__()
        self.function, self.unused = function, nn.Parameter(torch.zeros(()))

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)

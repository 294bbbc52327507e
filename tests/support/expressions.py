"""What people write to read attentions. `att` is the tuple of layers, `a` one layer, and T the number of tokens."""

import torch

SMALL_RESULTS = [
    "a.detach().cpu().float()[0, :, -1, :]",
    "a[0][h][-1].topk(k)",
    "[float(a[0][h][i][j]) for i in range(3) for j in range(3)]",
    "torch.stack(att).mean(0).mean(1)[0, -1]",
    "torch.cat(att, 1).mean(1)[:, -1]",
    "torch.stack(att).squeeze(1)[l, h, q0:q1]",
    "a[0][:, q0:q1, :].mean(1)",
    "a[0, :, 0, 1:].reshape(H, -1)",
    "a[..., -w:, :-w].mean(-2)",
    "a.diagonal(1 - T, -2, -1)",
    "a.diagonal(-1, -2, -1)",
    "a.index_select(-2, p).index_select(-1, p)",
    "torch.mean(a, axis=1)[0, -1]",
    "a[0, h, torch.arange(1, T), torch.arange(T - 1)]",
]
WHOLE_MAP_READS = [
    "-(a * torch.log(a + 1e-9)).sum(-1)",
    "-torch.sum(a * torch.log2(a.clamp(1e-10, 1)), dim=-1)",
    "a.sum(2)",
    "a.max().item()",
    "a.amax(1).sum(-2)",
    "(a - a.mean(1).unsqueeze(1)).abs().mean((1, 2))",
    "(a / a.sum(-1, keepdim=True))[0, h, -1]",
    "torch.stack(att).mean((0, 2)).sum(-2)",
    "(a > 0.3).sum(-1)",
]
SMALL_RESULTS += WHOLE_MAP_READS
SQUARE_RESULTS = ["plt.imshow(a[0, h]).get_array().data", "a[0].cpu().numpy()", "torch.stack(att).tolist()[1][0][h][7]"]


def evaluate(expression, att, **names):
    _, heads, tokens, _ = att[0].shape
    positions = torch.tensor([0, tokens - 1, 17, 5, 17])
    indices = {"h": 1, "l": 1, "k": 5, "q0": 40, "q1": 60, "w": 32, "p": positions, "H": heads, "T": tokens}
    return eval(expression, {"torch": torch, "att": att, "a": att[0], **indices, **names})

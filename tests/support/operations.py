"""Tables of operations on a map `a`, as source code: by the kind of result, and programs that write."""

import torch
import torch.nn.functional as F

import hf_attn_scores as hfa

LAZY = """
a[1]; a[-1, 2]; a[..., 3:20:4, :-5]; a[None, :, None]; a[:, [3, 0, 3]]; a[[1, 0], [2, 3]]; a[:, :, [5, 2, 5]]
a[..., torch.tensor([7, 1])]; a[:, :, rows[:, None], rows]; a[:, torch.tensor([True, False, True, True])]
a[..., np.arange(30) % 3 == 0]; a[:, :, 5:5]; a[torch.tensor(1)]; a[np.int64(1)]; a[0, :, rows]; a[:, :, range(3)]
a.select(1, 2); a.narrow(-1, 2, 9); a.index_select(2, rows); a.split(3, 1)[1]; a.chunk(2, dim=-1)[1]; a.unbind(1)[2]
torch.split(a, [4, 16], dim=2)[0]; list(a)[1]; a.repeat_interleave(2, dim=1); a.flip(-1); torch.flip(a, [1, 2])
a.roll(3, -1); a.permute(1, 0, 3, 2); a.permute(2, 3, 0, 1); a.transpose(1, 2); a.mT; a[0, 0].T; a.movedim(1, -1)
a.unsqueeze(-1); a[:1].squeeze(0); a[:1].squeeze(); a.flatten(0, 1); a.view(-1, 20, 30); a.reshape(2, 2, 2, 20, 30)
a.unflatten(1, (2, 2)); a[:1].expand(3, -1, -1, -1); a.repeat(2, 1, 1, 2); a.contiguous(); a.clone(); a.detach(); a.data
torch.stack([a, a * 2], 2); torch.stack((a, plain), dim=-1); torch.cat([a, plain], -1); torch.cat([plain, a], dim=2)
torch.cat([torch.tensor([]), a]); torch.vstack([a, a]); F.pad(a, (1, 2, 3, 0), value=0.5); a.to(torch.float64)
a.to("cpu", torch.float32); a.type_as(rows); a.type(torch.float64); a.bool(); a + 1; 1 - a; a**2; 2**a; -a; a / 3
1 / (a + 1); a * plain; plain * a; a * plain[0, 0, 0]; a + a.flip(2); a - a.mean(1, keepdim=True); a * np.float32(2)
a.clamp(min=0.1); a.clamp(max=plain); a.sqrt(); a.log(); torch.special.entr(a); torch.xlogy(a, a); a > 0.1; ~(a > 0.1)
(a > 0.1) & (a < 0.5); torch.where(a > 0.1, a, 0.0); a.where(plain > 0, plain); a.masked_fill(plain > 0, -1); a.tril(-2)
torch.triu(a, 3); torch.maximum(a, plain); torch.max(a, a * 2); F.relu(a - 0.1); torch.add(a, plain, alpha=2); a.mean(1)
a.sum((0, 1)); torch.mean(a, axis=0); a.amax(1); a.max(1).values; a.min(dim=0)[0]; a.std(1); a.median(1)[0]
a.var(1, unbiased=False); a.logsumexp(1); a.prod(1); (a > 0.1).any(1); (a > 0.1).sum(1); a.norm(dim=1); a.argmax(1)
a.sum(1, dtype=torch.float64); a[..., :20] + a[..., :20].mT; torch.mean(input=a, dim=1); a.diagonal(0, 0, 1)
"""
PLAIN = """
a[0, 1, 2]; a[..., -1]; a[:, :, 3, 4]; a[:, :, rows, rows]; a[0, :, 3, rows]; a[[0, 1], :, [3, 4]]; a[a > 0.4]
a[plain > 2]; a.select(2, 3); a[:, :, :1].squeeze(2); a.unbind(2)[3]; a.diagonal(2, -2, -1)
torch.diagonal(a, dim1=3, dim2=2); a[0, 0].diag(); a[0, 0].trace(); a.gather(-1, (plain[..., :3].abs() * 5).long())
(a > 0.4).nonzero(); torch.where(a > 0.4); a.sum(); a.sum(-1); a.sum(-2, keepdim=True); a.mean((1, 2)); a.mean()
a.amax((-1, -2)); a.amin(-1); a.max(); a.min(); a.max(-1); a.max(dim=-2).values; a.argmax(-1); a.argmax(); a.topk(3)
torch.topk(a, k=2, dim=-2).values; a.topk(0); a.topk(2, largest=False).values; a.kthvalue(28).values
a.median(-1).values; a.quantile(0.9, dim=-1); a.std(); a.var(-1); a.std((1, 2), keepdim=True); a.norm()
a.norm(p=1, dim=-2); torch.linalg.norm(a, dim=-1); a.logsumexp(-1); a.count_nonzero(); (a > 0.1).sum(-1); (a > 2).any()
(a >= 0).all(-1); a.mean(1).sum(-2); a.mT.sum(-1); a.permute(2, 3, 0, 1).amax(0); a @ plain.mT; a @ plain[0, 0, 0]
plain[0, 0, :, 0] @ a; plain.mT @ a; torch.matmul(plain[..., :2].mT, a.mean(1, True)); torch.bmm(a[0], plain[0].mT)
a[0, 0].mv(plain[0, 0, 0]); a.flatten(); a.reshape(2, -1); a.cumsum(-1); a.softmax(-1); a.sort(-1).values; a @ a.mT
torch.einsum("bhqk,bhqk->bh", a, plain); F.avg_pool2d(a, 2); torch.zeros_like(a); a.new_ones(3); a.numpy()
np.asarray(a); np.array(a[0, 0], dtype=np.float64); a[0, 0, :2].tolist(); a[:1, :1, :1, :1].item(); plain.to(a)
float(a[:1, :1, -1:, :1]); torch.allclose(a, a + 1e-9); torch.equal(a, plain); a.size(-1); len(a); a.ndim; a.numel()
plain.clone().copy_(a); plain.clone().add_(a); torch.add(a, 1, out=plain.clone()); plain[a > 0.4]; a.is_cuda; a.type()
"""
STREAMED = """
F.mse_loss(a, b); F.kl_div((a + 1e-9).log(), b, reduction="batchmean"); F.l1_loss(a.mean(1), b.mean(1), reduction="sum")
F.kl_div((a + 1e-9).log().view(-1, K), b.view(-1, K), reduction="none").sum(-1); F.mse_loss(a.flatten(1), b.flatten(1))
F.binary_cross_entropy(a.clamp(1e-3, 0.9), b); F.cross_entropy(a.view(-1, K), b.view(-1, K)); F.huber_loss(a, b)
F.nll_loss(a.view(-1, K), torch.arange(a.numel() // K).to(a.device) % 3)
F.cosine_similarity(a, b, dim=-1); torch.dist(a, b)
F.cosine_similarity(a.flatten(2), b.flatten(2), dim=-1); torch.dot(a.flatten(), b.flatten())
torch.where(a > 0.01, torch.zeros_like(a), a)[..., -1, :]; torch.full_like(a, 2).sum(-2); torch.einsum("bhqk->bhk", a)
torch.einsum("bhqk,bhqk->bh", a, b); torch.einsum("bhqk,kd->bqd", a, x); torch.einsum("...qk,qd,kd", a, x, x)
torch.einsum("bhii->bhi", a); torch.einsum("bhqk,bhkj->bhqj", a, b)[:, :, -1]; torch.tensordot(a, x, dims=([2], [0]))
torch.einsum("bhqk,hg->bgk", a, x[: a.shape[1]]); F.linear(a, x.T); a.softmax(-1)[..., -1, :]; a.softmax(-2)[..., 5]
a.log_softmax(1)[..., -1, :]; F.softmax(a / 0.5, dim=-1).sum(-2); a.cumsum(-1)[..., K // 2]; a.cumsum(-2)[..., -1, :]
a.sort(-1, descending=True).values[..., :5].sum(-1); a.gather(-1, a.argsort(-1)[..., -2:]).sum(-1)
a.diff()[..., -1, :]; a.cumsum(-1).amin(-2); x.T @ a.softmax(-1); a.cumsum(-2).amax(-1)
(a.sort(descending=True)[0].cumsum(-1) < 0.9).sum(-1); F.normalize(a, dim=-1).sum(-2); F.normalize(a, 1, -2)[..., 0]
F.max_pool2d(a, K // 4); F.avg_pool2d(a, K // 4, K // 8, 1); F.adaptive_avg_pool2d(a, (5, 7))
F.max_pool1d(a[0], K // 4)
F.interpolate(a, (6, 6), mode="bilinear"); F.pad(a, (1, 1, 1, 1), mode="reflect")[..., -1, :]
a.unflatten(-1, (-1, 8)).sum(-1)[:, :, -1]; a.view(*a.shape[:2], 4, -1, 4, K // 4).amax((3, 5))
a.reshape(*a.shape[:2], -1, 8, K // 8, 8).mean((3, 5)).sum(-2); (a @ b)[..., -1, :]; (a @ b @ a.mT)[..., 3]
(a.mean(1) @ b.mean(1)).sum(-2); a.flatten().topk(10).values; a.flatten(2).max(-1).values; a.view(-1).mean()
a.flatten(1).std(1); a.flatten().median(); a.flatten(2).norm(dim=-1); a.view(-1, K)[-3:]; hfa.entropy(a.flatten(0, 2))
a.flatten()[(a + b).flatten().topk(4).indices]; a.view(-1).kthvalue(a.numel() - 9).values; (a.flatten() > 0.1).sum()
torch.histc(a.detach(), 4, 0, 1); torch.distributions.Categorical(probs=a).entropy(); F.dropout(a, 0.1, False).sum(-2)
"""
PROGRAMS = """
m = a.amax(1); flat = m.view(2, -1); flat[0, idx] = 0; r = m
a[..., 0].zero_()
for row in a[0, 0]: row /= row.max()
for i in range(20): a[1, 2, i] /= a[1, 2, i].max()
r = a.clone(); r[..., 0] = 0
r = 0; r += a; r += a * 2
a[0, 0, 1] = a[0, 0, 2]; a[1] = a[0]; a[0, 0, 3, :20] = a[0, 0, :, 3]
a[a < 0.05] = 0
a[..., idx] = 1
a[:, [0, 3], :, 2:9] = a[:, :2, :, :7] * 2
a[0, 0].fill_diagonal_(0)
a[0, 0].mT.fill_diagonal_(2, wrap=True)
a.diagonal(1, -2, -1).add_(1)
r = a[0, :, -1]; a *= 2
r = a[0, :, -1].contiguous(); r /= 2
r = a[0, :, -1].reshape(-1); r /= 2
r = a[0, 0, -1].contiguous(); r /= 2
r = a.mT.reshape(2, -1); r /= 2
r = (a.mT * 2); r.reshape(2, -1).zero_()
r = a.float(); r += 1
r = a.to(torch.float32, copy=True); r += 1
r = a.detach().cpu(); r[0] = 0
r = a * 2; a.zero_()
r = torch.stack([a, a]); r[0] = 0
a[0, 0, 3].data.zero_()
a.data[..., 4] = 2
r = a[0]; a.data = a * 2; r += 1
r = a[:1, :, -1:]; r.squeeze_(); r[2] = 5
r = torch.zeros_like(a); r.scatter_(-1, a.topk(3).indices, 1.0)
r = a > 0.1; r &= a < 0.3; r[0] |= True
torch.add(a, 1, out=a)
torch.nn.init.constant_(a[1], 3)
F.threshold(a, 0.1, 0, inplace=True)
torch.manual_seed(0); a[0].uniform_()
r = torch.einsum("bhqk->hbkq", a); r[0] = 0
r = a.as_strided((3,), (31,), 30); r.zero_()
a.requires_grad = False; r = a.requires_grad_(False)
r = a.split(2, dim=-1)[1]; r -= 1
r = a.unbind(2)[4]; r -= 1
r, c = a[0, 0, 5], a[0, 0, :, 2]; c *= 2; a[0, 0, 9] += 1; r += 1
r = list(a[0, 0]); r[3].zero_(); r[17].fill_(2); r = r[3]
"""


def cases(table):
    return [case.strip() for case in table.strip().replace("\n", ";").split(";")]


def streamed_names(a, b):
    x = torch.arange(a.shape[-1] * 3, dtype=a.dtype, device=a.device).view(-1, 3).cos()
    return {"torch": torch, "F": F, "hfa": hfa, "a": a, "b": b, "x": x, "K": a.shape[-1]}

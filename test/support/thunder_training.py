"""Trains a small transformer with Lightning Thunder on fusermlir, beside eager PyTorch.

It is a program of its own because Thunder looks for nvFuser once, when it is first imported.
"""

import copy
import json
import sys

import torch
import torch.nn.functional as F
from torch import nn

import fusermlir

VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS, BATCH = 96, 16, 64, 4, 2, 4


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.before, self.between = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        packed = self.qkv(self.before(x)).split(WIDTH, -1)
        q, k, v = (part.view(BATCH, LENGTH, HEADS, -1).transpose(1, 2) for part in packed)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.mix(attended.transpose(1, 2).reshape(x.shape)))
        return x + self.dropout(self.down(F.gelu(self.up(self.between(x)))))


class Transformer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block(dropout) for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, targets):
        x = self.tokens(tokens) + self.places(torch.arange(LENGTH, device=tokens.device))
        logits = self.head(self.norm(self.blocks(x))).float()
        return F.cross_entropy(logits.view(-1, VOCABULARY), targets.view(-1))


def train(model, batch, steps):
    """The loss of each step, and the gradient of the first."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.3), []
    for step in range(steps):
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        if step == 0:
            gradient = torch.cat([p.grad.double().flatten() for p in model.parameters()])
        optimizer.step()
        losses.append(loss.item())
    return losses, gradient


def compare(dtype, dropout=0.0, alone=False, device="cuda", steps=12, **options):
    """With `alone`, Thunder has no other executor but PyTorch. `options` are `thunder.jit`'s."""
    fusermlir.install_as_nvfuser()
    import thunder

    torch.manual_seed(0)
    eager = Transformer(dropout).to(device, getattr(torch, dtype))
    tokens, targets = torch.randint(VOCABULARY, (2, BATCH, LENGTH), device=device)
    targets[0, :3] = -100  # ignored by the loss
    executors = [thunder.nvfuser_executor] if alone else None
    compiled = thunder.jit(copy.deepcopy(eager), executors=executors, **options)
    losses, gradient = train(compiled, (tokens, targets), steps)
    eager_losses, eager_gradient = train(eager, (tokens, targets), steps)
    traces = thunder.last_traces(compiled)[-1], thunder.last_backward_traces(compiled)[-1]
    calls = [call for trace in traces for call in trace.bound_symbols]
    fusions = [call for call in calls if call.sym.name.startswith("nvFusion")]
    return {
        "losses": losses,
        "eager_losses": eager_losses,
        "gradient_error": ((gradient - eager_gradient).norm() / eager_gradient.norm()).item(),
        "fusions": len(fusions),
        "fused_ops": sorted({op.sym.name for fusion in fusions for op in fusion.subsymbols}),
    }


if __name__ == "__main__":
    print(json.dumps(compare(**json.loads(sys.argv[1]))))

"""Trains a small model with the plugin, beside the same model in eager torch.

    pip install ./examples/plugin && python examples/plugin/train.py

It runs on the GPU if there is one, and otherwise on the simulator.
"""

import copy

import torch
from softbound import with_softbound
from softbound.torch_op import bound

import fusermlir.torch


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.last = torch.nn.Linear(8, 32), torch.nn.Linear(32, 1)

    def forward(self, x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        activations = bound(self.hidden(x).relu(), 2.0)
        return (self.last(activations) - target).square().mean()


def train(model: torch.nn.Module, *batch: torch.Tensor) -> list[float]:
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(20):
        optimizer.zero_grad()
        (loss := model(*batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, x = Model().to(device), torch.randn(64, 8, device=device)
    batch = x, x[:, :1] - x[:, 1:2].abs()
    eager = train(copy.deepcopy(model), *batch)
    options = {"passes": with_softbound}
    losses = train(torch.compile(model, backend="fusermlir", options=options), *batch)
    print(*fusermlir.torch.reports(), sep="\n")
    torch.testing.assert_close(losses, eager, rtol=1e-4, atol=0)
    print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}, as in eager torch")

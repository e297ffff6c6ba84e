"""Trains a small mixture-of-experts layer on Tilewright's products, and a twin of it on plain PyTorch.

python examples/train_experts.py [--steps 30]

Without a GPU the kernels run in the simulator, forward and backward.
"""

import argparse
import copy

import torch
from torch import nn

import tilewright as tw


class Experts(nn.Module):
    """Each token goes to the two experts that the router likes best."""

    def __init__(self, width, experts):
        super().__init__()
        self.router = nn.Parameter(torch.randn(width, experts) / width**0.5)
        self.up = nn.Parameter(torch.randn(experts, width, 2 * width) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts, 2 * width, width) / width**0.5)

    def forward(self, x, matmul, grouped_matmul):
        weights, chosen = matmul(x, self.router).float().softmax(-1).topk(2)
        experts, order = chosen.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(len(self.up), device=x.device), right=True, out_int32=True)
        hidden = nn.functional.silu(grouped_matmul(x[order // 2], self.up, ends))
        results = grouped_matmul(hidden, self.down, ends)[order.argsort()].unflatten(0, (-1, 2))
        return (results * weights[..., None]).sum(1)


def loop_over_experts(a, b, ends):
    """What `tw.grouped_matmul` does in one kernel, and without waiting for `ends`."""
    return torch.cat([rows @ matrix for rows, matrix in zip(a.tensor_split(ends[:-1].tolist()), b, strict=True)])


def train(layer, x, target, steps, *products):
    optimiser = torch.optim.Adam(layer.parameters(), lr=3e-3)
    for _ in range(steps):
        with torch.autocast(x.device.type, torch.bfloat16):  # the weights stay float32
            loss = nn.functional.mse_loss(layer(x, *products), target)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.item()


def main(steps):
    torch.manual_seed(0)
    device, tokens, width = ("cuda", 4096, 256) if torch.cuda.is_available() else ("cpu", 64, 32)
    layer, x = Experts(width, experts=4).to(device), torch.randn(tokens, width, device=device)
    target = torch.tanh(x @ torch.randn(width, width, device=device) / width**0.5)
    theirs = train(copy.deepcopy(layer), x, target, steps, torch.mm, loop_over_experts)
    ours = train(layer, x, target, steps, tw.matmul, tw.grouped_matmul)
    print("step  Tilewright   PyTorch")
    with tw.simulate():  # no effect on GPU tensors
        losses = list(zip(ours, theirs, strict=True))
    for step, (our_loss, their_loss) in enumerate(losses):
        print(f"{step:4}  {our_loss:10.4f}{their_loss:10.4f}")
        assert abs(our_loss - their_loss) < 0.02 * their_loss
    assert losses[-1][0] < losses[0][0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=30)
    main(max(parser.parse_args().steps, 2))

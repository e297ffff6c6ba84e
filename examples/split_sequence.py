"""Causal attention over one sequence that is split among processes, merged by log-sum-exp.

torchrun --standalone --nproc-per-node 2 examples/split_sequence.py

Each rank holds one piece of the queries, keys and values, and at most one other piece of the keys and values.
Without a GPU the kernel runs in the simulator.
"""

import os

import torch
import torch.distributed as dist

import tilewright as tw


def merge(out, lse, other_out, other_lse):
    """Joins two attentions of the same queries over disjoint keys."""
    joint = torch.logaddexp(lse, other_lse)
    weight, other_weight = ((x - joint).exp().mT[..., None] for x in (lse, other_lse))
    return out * weight + other_out * other_weight, joint


def split_attention(q, k, v):
    """`q`, `k` and `v` are this rank's piece of the sequence; so is the result."""
    rank = dist.get_rank()
    out, lse = tw.attention(q, k, v, causal=True, return_lse=True)
    for owner in range(dist.get_world_size() - 1):
        piece = torch.stack((k, v)) if owner == rank else k.new_empty(2, *k.shape)
        dist.broadcast(piece, owner)
        if owner < rank:  # all of an earlier piece is visible, and none of a later one
            out, lse = merge(out, lse, *tw.attention(q, *piece, return_lse=True))
    return out.to(q.dtype)


def main():
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    rank, length = dist.get_rank(), 4096 if gpus else 96

    torch.manual_seed(0)  # every rank draws the whole sequence here, to check its piece
    q, k, v = torch.randn(3, 1, length * dist.get_world_size(), 2, 64).to(device, torch.bfloat16)
    mine = slice(rank * length, (rank + 1) * length)
    with tw.simulate():  # no effect on GPU tensors
        out = split_attention(q[:, mine], k[:, mine], v[:, mine])

    whole = torch.nn.functional.scaled_dot_product_attention(
        *(x.float().transpose(1, 2) for x in (q, k, v)), is_causal=True
    )
    expected = whole.transpose(1, 2)[:, mine]
    error = (out - expected).norm() / expected.norm()
    print(f"rank {rank}: tokens {mine.start} to {mine.stop - 1}, relative error {error:.4f}")
    assert error < 2**-7
    dist.destroy_process_group()


if __name__ == "__main__":
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit(f"Start this with: torchrun --standalone --nproc-per-node 2 {__file__}")
    main()

"""One attention layer of DeepSeek-V3.2 with random weights: a prompt, and then some steps of decoding.

python examples/deepseek_layer.py

The indexer chooses each token's keys, and sparse attention reads them from a paged FP8 cache. Every product is ours;
PyTorch does the norms and the rotations. Without a GPU a small layer runs in the simulator.
"""

from typing import NamedTuple

import torch
from torch.nn.functional import layer_norm, rms_norm

import tilewright as tw

PAGE, LATENT, ROTARY, HEAD = 64, 512, 64, 128
SCALE = (HEAD + ROTARY) ** -0.5


class Sizes(NamedTuple):
    hidden: int
    q_rank: int
    heads: int
    index_heads: int
    topk: int
    prompt: int


FULL, SMALL = Sizes(7168, 1536, 128, 64, 2048, 2200), Sizes(128, 128, 2, 8, 4, 6)


class Linear:
    def __init__(self, inputs, outputs, device):
        weight = torch.randn(outputs, inputs, device=device) * inputs**-0.5
        self.values, self.scales = tw.quantize(weight, block=(128, 128))

    def __call__(self, x):
        values, scales = tw.quantize(x)
        return tw.matmul(values, self.values.T, a_scale=scales, b_scale=self.scales.T)


def rotated(x, positions):
    """Rotates the last 64 columns of `x[tokens, heads, size]`."""
    angles = positions[:, None, None] * 10000 ** -(torch.arange(0, ROTARY, 2, device=x.device) / ROTARY)
    first, second = x[..., -ROTARY:].float().chunk(2, -1)
    turned = first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()
    return torch.cat([x[..., :-ROTARY], *turned], -1).to(x.dtype)


class Layer:
    def __init__(self, sizes, pages, device):
        hidden, q_rank, heads, index_heads, self.topk, _ = sizes
        self.q_down, self.q_up = Linear(hidden, q_rank, device), Linear(q_rank, heads * (HEAD + ROTARY), device)
        self.kv_down, self.out = Linear(hidden, LATENT + ROTARY, device), Linear(heads * HEAD, hidden, device)
        self.k_up, self.v_up = (torch.randn(2, heads, LATENT, HEAD, device=device) * LATENT**-0.5).bfloat16()
        self.index_q, self.index_k = Linear(q_rank, index_heads * HEAD, device), Linear(hidden, HEAD, device)
        self.index_weights = Linear(hidden, index_heads, device)
        self.cache = torch.zeros(pages, PAGE, 1, 656, dtype=torch.uint8, device=device)
        self.index_cache = torch.zeros(pages, PAGE, 1, HEAD + 4, dtype=torch.uint8, device=device)

    def __call__(self, x, positions, page_table):
        """The next tokens of one sequence. Also returns what `check` needs."""
        pages, offsets = page_table[0, positions // PAGE], positions % PAGE
        q_latent = rms_norm(self.q_down(x), [len(self.q_down.values)])
        q = rotated(self.q_up(q_latent).unflatten(1, (-1, HEAD + ROTARY)), positions)
        rows = rotated(self.kv_down(x)[:, None], positions)[:, 0]
        rows[:, :LATENT] = rms_norm(rows[:, :LATENT], [LATENT])
        tw.store_latent(rows, self.cache, pages * PAGE + offsets)
        self.store_index_keys(x, positions, pages, offsets)
        slots = self.choose_keys(x, q_latent, positions, page_table)

        # The keys' projection moves onto the queries, and the values' onto the result: all heads share a cache row.
        absorbed = tw.matmul(q[..., :HEAD].transpose(0, 1), self.k_up.mT).transpose(0, 1)
        mixed, _, _ = tw.sparse_attention(torch.cat([absorbed, q[..., HEAD:]], -1), self.cache, slots, scale=SCALE)
        heads = tw.matmul(mixed.transpose(0, 1), self.v_up).transpose(0, 1)
        return self.out(heads.flatten(1)), (q, rows, slots[:, 0], heads)

    def store_index_keys(self, x, positions, pages, offsets):
        """A page holds all its keys, and then their scales."""
        keys, scales = tw.quantize(rotated(layer_norm(self.index_k(x), [HEAD])[:, None], positions)[:, 0])
        of_keys, of_scales = self.index_cache.flatten(1).split([PAGE * HEAD, PAGE * 4], 1)
        of_keys.unflatten(1, (PAGE, HEAD))[pages, offsets] = keys.view(torch.uint8)
        of_scales.view(torch.float32)[pages, offsets] = scales[:, 0]

    def choose_keys(self, x, q_latent, positions, page_table):
        q, scales = tw.quantize(rotated(self.index_q(q_latent).unflatten(1, (-1, HEAD)), positions).flatten(1))
        q, ends = q.view(1, len(x), -1, HEAD), positions + 1
        weights = (self.index_weights(x) * scales).contiguous()
        scores = tw.index_scores(q, self.index_cache, weights, ends=ends[None], page_table=page_table)
        return tw.top_indices(scores, self.topk, ends=ends, page_table=page_table, page_size=PAGE)[:, None]


def check(layer, page_table, q, rows, slots, heads):
    """The relative error against ordinary attention in float32, with a key and a value for each head."""
    positions = torch.arange(len(rows), device=rows.device)
    own_slots = page_table[0, positions // PAGE] * PAGE + positions % PAGE
    is_chosen = torch.stack([torch.isin(own_slots, chosen) for chosen in slots])
    assert not is_chosen.triu(1).any()
    assert torch.equal(is_chosen.sum(1), (positions + 1).clamp_max(layer.topk))
    latent, rotary = rows.float().split([LATENT, ROTARY], 1)
    keys = torch.cat([latent @ layer.k_up.float(), rotary.expand(len(layer.k_up), -1, -1)], -1)
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.float().transpose(0, 1)[None], keys[None], (latent @ layer.v_up.float())[None], is_chosen, scale=SCALE
    )[0].transpose(0, 1)
    return (heads - expected).norm() / expected.norm()


def main(device, steps=2):
    sizes = FULL if device == "cuda" else SMALL
    torch.manual_seed(0)
    length = sizes.prompt + steps
    page_table = torch.randperm(length // PAGE + 2, dtype=torch.int32, device=device)[None]
    x = torch.randn(length, sizes.hidden, device=device).bfloat16()
    positions, calls = torch.arange(length, dtype=torch.int32, device=device), [sizes.prompt] + [1] * steps

    layer = Layer(sizes, page_table.numel(), device)
    with tw.simulate():  # no effect on GPU tensors
        results = [layer(*tokens, page_table) for tokens in zip(x.split(calls), positions.split(calls), strict=True)]

    error = check(layer, page_table, *map(torch.cat, zip(*(parts for _, parts in results), strict=True)))
    print(f"{sizes.prompt} tokens of prefill and {steps} of decoding on {device}: relative error {error:.3f}")
    assert error < 2**-4  # the cache holds FP8


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")

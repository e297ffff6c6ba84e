"""Times a Llama-shaped model with random weights under `sdpa` and under `tilewright`. It needs a Hopper GPU.

python examples/transformers_speed.py [--layers 32] [--rounds 5]
"""

import argparse
import time
from itertools import pairwise
from statistics import median

import torch
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig, StaticCache

import tilewright.compat.transformers  # noqa: F401

STEPS = 8
# Sequences, tokens in each, whether they are padded on the left, and the kind of cache.
CASES = [(1, 512, False, "dynamic"), (1, 8192, False, "dynamic"), (8, 1024, True, "dynamic"), (8, 1024, True, "static")]


def llama_8b(layers):
    config = LlamaConfig(
        vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_hidden_layers=layers,
        num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=131072,
    )  # fmt: skip
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def now():
    torch.cuda.synchronize()
    return time.perf_counter()


@torch.inference_mode()
def generate(model, sequences, length, padded, cache_kind):
    """The seconds of the prefill, and of each decoding step."""
    tokens = torch.randint(model.config.vocab_size, (sequences, length + STEPS), device="cuda")
    padding = torch.arange(sequences, device="cuda")[:, None] * (padded * length // (2 * sequences))
    real = torch.arange(length + STEPS, device="cuda") >= padding
    cache = StaticCache(model.config, 2048) if cache_kind == "static" else DynamicCache(config=model.config)
    times = [now()]
    for first, end in [(0, length), *((n, n + 1) for n in range(length, length + STEPS))]:
        model(tokens[:, first:end], attention_mask=real[:, :end], past_key_values=cache, logits_to_keep=1)
        times.append(now())
    return times[1] - times[0], median(after - before for before, after in pairwise(times[1:]))


def compare(model, rounds):
    print(f"{'':48}{'sdpa':>10}{'tilewright':>12}{'speed':>8}")
    for case in CASES:
        times = {"sdpa": [], "tilewright": []}
        for _ in range(rounds + 1):  # the first round warms up
            for name, found in times.items():
                model.set_attn_implementation(name)
                found.append(generate(model, *case))
        for place, phase in enumerate(("prefill", "decoding step")):
            theirs, ours = (1e3 * median(pair[place] for pair in found[1:]) for found in times.values())
            label = f"{case[0]} x {case[1]}{', padded' * case[2]}, {case[3]} cache: {phase}"
            print(f"{label:48}{theirs:7.2f} ms{ours:9.2f} ms{theirs / ours:8.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This needs a Hopper GPU.\n")
    compare(llama_8b(options.layers), options.rounds)

"""Times layers of Qwen3-30B-A3B's shape in Transformers, stock and after `tw.nn.convert`. It needs a Hopper GPU.

python examples/convert_speed.py [--layers 8] [--tokens 8192] [--rounds 5] [--compile]
"""

import argparse
import copy
import time
from statistics import median

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import tilewright as tw


def stock_and_converted(layers):
    """They share their random weights. The stock one has Transformers' fastest attention and experts of PyTorch's."""
    config = Qwen3MoeConfig(
        vocab_size=151936, hidden_size=2048, moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8,
        num_attention_heads=32, num_key_value_heads=4, head_dim=128, norm_topk_prob=True, num_hidden_layers=layers,
    )  # fmt: skip
    with torch.device("cuda"):
        stock = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="sdpa", experts_implementation="grouped_mm"
        )
    twin = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    return {"stock": stock, "converted": tw.nn.convert(twin)}


@torch.no_grad()
def prefill(model, tokens):
    return model.eval()(tokens, logits_to_keep=1, use_cache=False).logits


def training_step(model, tokens):
    """Forward, the loss and backward. An optimizer would do the same for both."""
    loss = model.train()(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    model.zero_grad()
    return loss


def measure(step, model, tokens):
    """Milliseconds, and the most gigabytes in use."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    step(model, tokens)
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start), torch.cuda.max_memory_allocated() / 1e9


def compare(models, tokens, rounds):
    for step in prefill, training_step:
        runs = [[measure(step, model, tokens) for model in models.values()] for _ in range(rounds + 1)]
        times = [median(run[place][0] for run in runs[1:]) for place in range(2)]  # the first round warms up
        figures = (
            f"{name} {ms:.1f} ms, {gb:.1f} GB" for name, ms, (_, gb) in zip(models, times, runs[-1], strict=True)
        )
        print(f"{step.__name__}: {'; '.join(figures)}; {times[0] / times[1]:.2f} times as fast", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--compile", action="store_true", help="put each layer of both under torch.compile")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This needs a Hopper GPU.\n")
    models = stock_and_converted(options.layers)
    for model in models.values() if options.compile else ():
        for layer in model.model.layers:
            layer.compile(dynamic=False)
    compare(models, torch.randint(151936, (2, options.tokens // 2), device="cuda"), options.rounds)

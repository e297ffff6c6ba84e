"""Small random models of each kind that the engines' plug-ins serve, and requests whose every token is forced."""

import json
import random
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY, LONGEST, FORCED = 2048, 4096, 48

_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2}
_COMMON |= {"max_position_embeddings": LONGEST, "tie_word_embeddings": False}
_GROUPED = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 256, "norm_topk_prob": True}
_LATENT = {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 256, "first_k_dense_replace": 2}
_LATENT |= {"n_routed_experts": 8, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "moe_layer_freq": 1}
_SLIDING = {"num_attention_heads": 16, "head_dim": 64, "sliding_window": 128, "max_position_embeddings": 131072}
_SLIDING |= {"swiglu_limit": 7.0}
_CAPPED = {"sliding_window": 200, "attn_logit_softcapping": 2.0, "tie_word_embeddings": True}
KINDS = {
    "dense": ("qwen3", _GROUPED),
    "windows_and_sinks": ("gpt_oss", _GROUPED | _SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 4}),
    "softcap": ("gemma2", _GROUPED | _CAPPED),
    "fp8": ("qwen3", _GROUPED),
    "experts": ("qwen3_moe", _GROUPED | _EXPERTS),
    "fp8_experts": ("qwen3_moe", _GROUPED | _EXPERTS),
    "mla": ("deepseek_v3", _LATENT),
    "sparse_mla": ("deepseek_v32", _LATENT | {"index_topk": 512}),
}


def build(kind, **changes):
    """In float32, with weights that bfloat16 holds exactly. They are so large that attention picks out some keys."""
    model_type, sizes = KINDS[kind]
    config = transformers.AutoConfig.for_model(model_type, **_COMMON | sizes | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    for name, weight in sorted(model.named_parameters()):
        values = torch.randn(weight.shape, generator=generator)
        if "norm" in name and name.endswith("weight"):
            values = values / 10 + (model_type != "gemma2")  # Gemma adds the one itself
        elif name.endswith("bias"):
            values /= 10
        elif name.endswith("sinks"):
            values += 4
        elif "embed_tokens" not in name or config.tie_word_embeddings:
            values /= weight.shape[-1] ** 0.5
        weight.data = (values * (2 if name.endswith(("q_norm.weight", "q_b_proj.weight")) else 1)).bfloat16().float()
    return model.eval()


def write(kind, folder):
    build(kind).bfloat16().save_pretrained(folder)
    if kind.startswith("fp8"):
        _quantize(Path(folder))


def _quantize(folder):
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        blocks = weights[name].float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        weights[name] = (blocks / scales).to(torch.float8_e4m3fn).reshape(weights[name].shape)
        weights[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    routers = [name.removesuffix(".weight") for name in weights if name.endswith("gate.weight")]
    scheme["modules_to_not_convert"] = routers
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))


def forced_token(position):
    """It follows from the position alone, which is all that SGLang's sampler knows."""
    return 3 + (position * position * 31 + position * 7919) % (VOCABULARY - 3)


def batches():
    """Two batches of (prompt, forced tokens). The second's prompts begin as the first's, for the prefix cache."""
    rng = random.Random(0)

    def tokens(count):
        return rng.choices(range(3, VOCABULARY), k=count)

    first = [tokens(length) for length in (2500, 1300, 400, 70, 17, 1)]
    second = [prompt + tokens(more) for prompt, more in zip(first, (3, 900, 40, 600, 1, 130), strict=True)]
    return [
        [(prompt, [forced_token(len(prompt) + step) for step in range(FORCED)]) for prompt in batch]
        for batch in (first, second)
    ]


@torch.no_grad()
def log_probabilities(model, outputs=None):
    """Transformers', of each request's forced tokens, or else of its list in `outputs`."""
    requests = [request for batch in batches() for request in batch]
    found = []
    for index, (prompt, forced) in enumerate(requests):
        ids = torch.tensor([prompt + (outputs[index] if outputs else forced)], device=model.device)
        logits = model(ids[:, :-1]).logits[0, len(prompt) - 1 :].float()
        found.append(logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0].tolist())
    return found


def distance(one, other):
    """The mean absolute difference of two runs' log-probabilities."""
    return (torch.tensor(one) - torch.tensor(other)).abs().mean().item()

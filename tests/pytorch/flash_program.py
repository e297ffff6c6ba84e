"""What test_processes.py starts under `tilewright run`: a program that knows FlashAttention, and not Tilewright.

Its arguments are the libraries to try. It prints how many attentions it asked FlashAttention for.
"""

import sys

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def assert_as_accurate(found, peer, exact):
    assert (found - exact).norm() <= 2 * (peer - exact).norm()


def try_transformers():
    import transformers
    from transformers.utils import import_utils

    if DEVICE == "cpu":  # Transformers looks for FlashAttention only beside a GPU
        import_utils.is_torch_cuda_available = lambda: True
    assert import_utils.is_flash_attn_2_available() and import_utils.is_flash_attn_3_available()

    config = transformers.LlamaConfig(
        vocab_size=96, hidden_size=128, intermediate_size=64, num_hidden_layers=1,
        num_attention_heads=2, num_key_value_heads=1, initializer_range=0.1,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(DEVICE).eval()
    tokens = torch.randint(96, (2, 20), device=DEVICE)
    real = torch.arange(20, device=DEVICE) >= torch.tensor([[0], [6]], device=DEVICE)

    def logits(implementation):
        if DEVICE == "cpu":  # the setter refuses FlashAttention here
            model.config._attn_implementation = implementation
        else:
            model.set_attn_implementation(implementation)
        return model(tokens, attention_mask=real).logits[real].float()

    *found, peer = (logits(name) for name in ("flash_attention_2", "flash_attention_3", "sdpa"))
    model.float()
    for ours in found:
        assert_as_accurate(ours, peer, logits("eager"))
    return len(found)


def try_diffusers():
    from diffusers import WanTransformer3DModel
    from diffusers.models import attention_dispatch

    if DEVICE == "cpu":  # Diffusers wraps FlashAttention-3 in an operator for GPUs alone
        attention_dispatch._wrapped_flash_attn_3.register_kernel("cpu")(
            attention_dispatch._wrapped_flash_attn_3._init_fn
        )

    model = WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=64, in_channels=4, out_channels=4,
        text_dim=16, freq_dim=16, ffn_dim=32, num_layers=1, rope_max_seq_len=16,
    ).eval()  # fmt: skip
    video, text = torch.randn(1, 4, 2, 8, 8), torch.randn(1, 7, 16)

    def sample(backend, dtype=torch.bfloat16):
        model.to(DEVICE, dtype).set_attention_backend(backend)
        return model(video.to(DEVICE, dtype), torch.tensor([500], device=DEVICE), text.to(DEVICE, dtype)).sample.float()

    *found, peer = (sample(backend) for backend in ("flash", "_flash_3", "native"))
    for ours in found:
        assert_as_accurate(ours, peer, sample("native", torch.float32))
    return 2 * len(found)  # over the video itself, and over the text


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        print(sum({"transformers": try_transformers, "diffusers": try_diffusers}[name]() for name in sys.argv[1:]))

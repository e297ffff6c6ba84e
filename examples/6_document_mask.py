"""Tutorial 6: a mask of your own, checked in the simulator.

python examples/6_document_mask.py

Several documents are packed into one sequence, and a token may see only the earlier tokens of its own. The mask is a
function of four indices, as for PyTorch's FlexAttention. It is traced once, and becomes part of our kernels.
"""

import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import scaled_dot_product_attention

import tilewright as tw

LENGTHS = [128, 40, 88]


def document_mask(documents):
    """`documents` is an argument of the kernel, so other documents compile nothing."""

    def keeps(sequence, head, query, key):
        return (documents[query] == documents[key]) & (key <= query)

    return keeps


def one_by_one(q, k, v):
    """The same, in plain PyTorch."""
    pieces = zip(*(x.transpose(1, 2).split(LENGTHS, 2) for x in (q, k, v)), strict=True)
    return torch.cat([scaled_dot_product_attention(*piece, is_causal=True) for piece in pieces], 2).transpose(1, 2)


if __name__ == "__main__":
    documents = torch.repeat_interleave(torch.tensor(LENGTHS))  # each token's document
    tokens = len(documents)

    # The block mask lists the blocks of 128 x 128 scores that hold any that count. The kernels skip the others.
    block_mask = create_block_mask(document_mask(documents), None, None, tokens, tokens, device="cpu")

    inputs = [torch.randn(1, tokens, 1, 64, dtype=torch.float16, requires_grad=True) for _ in range(3)]
    dout = torch.randn_like(inputs[0])

    # The GPU's own kernels run here on the CPU. A race, a deadlock or a stray access would raise an error.
    with tw.simulate():
        out = tw.attention(*inputs, block_mask=block_mask)
        found = out, *torch.autograd.grad(out, inputs, dout)

    wide = [x.detach().float().requires_grad_() for x in inputs]
    out = one_by_one(*wide)
    for ours, expected in zip(found, (out, *torch.autograd.grad(out, wide, dout.float())), strict=True):
        torch.testing.assert_close(ours.float(), expected, atol=1e-2, rtol=1e-2)
    print("The output and the gradients are right on the simulator.")

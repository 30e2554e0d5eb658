"""`TransformerBlock` against PyTorch's encoder and decoder layers, with their weights."""

import numpy as np
import pytest
import torch

import keras_attention as ka
from tests.helpers import ROOT, normal, padding, run_page
from tests.parity.helpers import linear_weights

WIDTH, HEADS, HIDDEN = 24, 3, 40


@pytest.mark.parametrize("is_decoder", [False, True])
@pytest.mark.parametrize(("activation", "norm_first"), [("relu", False), ("gelu", True)])
def test_pytorch_s_layers(is_decoder, activation, norm_first, check):
    torch.manual_seed(0)
    options = {"activation": activation, "norm_first": norm_first}
    kind = torch.nn.TransformerDecoderLayer if is_decoder else torch.nn.TransformerEncoderLayer
    theirs = kind(WIDTH, HEADS, HIDDEN, dropout=0.0, batch_first=True, **options)
    for weight in theirs.parameters():  # gains of 1 and biases of 0 would hide mistakes
        torch.nn.init.normal_(weight, std=0.3)

    from_torch = run_page(ROOT / "docs/migration.md")["from_torch"]
    own, *cross = (
        from_torch({name: x.numpy() for name, x in module.state_dict().items()}, HEADS)
        for module in theirs.children()
        if isinstance(module, torch.nn.MultiheadAttention)
    )
    ours = ka.TransformerBlock(own, HIDDEN, cross_attention=cross[0] if cross else None, **options)
    x, memory = normal(2, 9, WIDTH), normal(2, 7, WIDTH)
    real, memory_real = padding([9, 4], 9), padding([3, 7], 7)
    ours.build(x.shape, memory.shape if is_decoder else None)
    norms = [x for x in theirs.children() if isinstance(x, torch.nn.LayerNorm)]
    attention = [w for layer in (own, *cross) for w in layer.get_weights()]
    ours.set_weights(attention + linear_weights(*norms, theirs.linear1, theirs.linear2))

    if is_decoder:
        found = ours(x, memory, mask=real, memory_mask=memory_real)
        given = x, memory, ~np.tri(9, dtype=bool), np.zeros((9, 7), bool), ~real, ~memory_real
    else:
        found, given = ours(x, mask=real), (x, np.zeros((9, 9), bool), ~real)
    check(found, theirs(*map(torch.tensor, given)).detach().numpy(), real)

"""Attention and Transformer layers are captured, with their masks."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import ptpe_filter as pf
from tests.support.captures import assert_exact, assert_lasts
from tests.support.oracles import close, sampled

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:enable_nested_tensor")

ALLOWED = torch.tensor([[True, False, True], [False, False, False], [True, True, False]])
CAUSAL = nn.Transformer.generate_square_subsequent_mask(3, dtype=torch.float64)
PADDING = torch.tensor([[False, False, True]])


def embedding(*shape, dtype=torch.float64):
    layer = nn.Linear(3, math.prod(shape), dtype=dtype)
    return lambda x: layer(x).reshape(-1, *shape)


def encoder_layer(**settings):
    return nn.TransformerEncoderLayer(4, 2, 6, batch_first=True, dtype=torch.float64, **settings).eval()


@pytest.mark.parametrize(
    ("groups", "settings"),
    [
        (4, {}),
        (4, {"is_causal": True, "scale": 0.3}),
        (4, {"attn_mask": ALLOWED}),
        (4, {"attn_mask": CAUSAL + torch.arange(3)}),
        (2, {"enable_gqa": True}),
    ],
)
def test_scaled_dot_product_attention(groups, settings):
    query, key, value = embedding(4, 3, 2), embedding(groups, 3, 2), embedding(groups, 3, 2)
    assert_exact(lambda x: scaled_dot_product_attention(query(x), key(x), value(x), **settings), 3)


def test_a_learned_query_and_a_learned_bias_get_gradients():
    query, bias = nn.Parameter(torch.randn(1, 1, 2).double()), nn.Parameter(torch.randn(1, 3).double())
    tokens, x = embedding(3, 2), torch.randn(3).double()

    def f(x):
        return scaled_dot_product_attention(query, tokens(x), tokens(x), bias)

    found, expected = (torch.autograd.grad(y.sum(), (query, bias)) for y in (pf.propagate(f, x, 0).mean, f(x)))
    for pair in zip(found, expected, strict=True):
        close(*pair, 1e-6)


def test_a_mask_may_depend_on_the_inputs():
    tokens = embedding(3, 2)

    def attend(x, mask):
        return scaled_dot_product_attention(tokens(x), tokens(x), tokens(x), mask[..., None, :])

    def check(f, engine):
        transform = pf.Transform(f, engine=engine)
        for x in torch.tensor([[1.0, 2, 3], [1, -2, 3], [-1, -2, -3]]).double():
            close(transform(x.numpy(), 0, x.numpy()).mean, f(x, x).flatten())

    check(lambda x, u: attend(x, u > 0), "native")
    check(lambda x, u: attend(x, -x * x), "native")
    with pytest.warns(pf.FallbackWarning, match="chosen by the state"):
        check(lambda x, u: attend(x, x > 0), "torch")


def test_attention_inside_a_derivative():
    tokens = embedding(2, 3, 2)

    def energy(x):
        return scaled_dot_product_attention(tokens(x), tokens(x).sin(), tokens(x), is_causal=True).square().sum()

    assert_exact(lambda x: torch.autograd.grad(energy(x.requires_grad_()), x)[0], 3)


@pytest.mark.parametrize("form", ["weights", "no weights", "script"])
@pytest.mark.parametrize("masks", [{}, {"attn_mask": CAUSAL}, {"key_padding_mask": PADDING}])
def test_multi_head_attention(form, masks):
    layer, tokens = nn.MultiheadAttention(4, 2, 0.1, batch_first=True).double().eval(), embedding(3, 4)
    nn.init.normal_(layer.in_proj_bias)
    layer = torch.jit.script(layer) if form == "script" else layer

    def f(x):
        results = layer(z := tokens(x), z, z, need_weights=form != "no weights", **masks)
        return torch.cat([result.flatten(1) for result in results if result is not None], 1)

    assert_exact(f, 3)


@pytest.mark.parametrize("settings", [{}, {"norm_first": True, "activation": "gelu"}])
@pytest.mark.parametrize("scripted", [False, True])
def test_an_encoder_layer(settings, scripted):
    layer, tokens = encoder_layer(**settings), embedding(3, 4)
    for weight in layer.parameters():
        weight.data.normal_(std=0.5)
    layer = torch.jit.script(layer) if scripted else layer
    assert_exact(lambda x: torch.cat([layer(tokens(x)), layer(tokens(x), CAUSAL < 0, PADDING)]), 3)


def test_a_whole_transformer_with_masks():
    net, source, target = (
        nn.Transformer(4, 2, 2, 1, 6, batch_first=True).double().eval(),
        *map(embedding, (3, 3), (4, 4)),
    )
    masks = {"tgt_mask": CAUSAL, "src_key_padding_mask": PADDING, "memory_key_padding_mask": PADDING}
    assert_exact(lambda x: net(source(x), target(x), **masks)[:, -1], 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_transformer_in_a_model(dtype, tmp_path):
    net, tokens = nn.TransformerEncoder(encoder_layer(), 1).to(dtype).eval(), embedding(3, 4, dtype=dtype)

    def f(x):
        return net(tokens(x), CAUSAL.to(dtype))[:, -1, :3]

    x = np.array([0.4, -0.7, 1.1])
    out, (mean, cov, _) = pf.propagate(f, x, 0.01), sampled(lambda rows: f(rows.to(dtype)), x, 0.01 * np.eye(3))
    close(out.mean, mean, 0, 0.03 * np.sqrt(cov.max()))
    close(out.cov, cov, 0, 0.05 * cov.max())
    assert_lasts(f, 3, tmp_path / "model")


def test_dropout_in_attention_is_refused():
    layer, tokens = nn.MultiheadAttention(4, 2, 1e-9).double(), embedding(3, 4)
    for f in (
        lambda x: layer(z := tokens(x), z, z)[0],
        lambda x: layer(z := tokens(x), z, z, need_weights=False)[0],
        lambda x: scaled_dot_product_attention(z := tokens(x), z, z, dropout_p=1e-9),
    ):
        with pytest.raises(ValueError, match="eval"):
            pf.propagate(f, np.ones(3), 1)

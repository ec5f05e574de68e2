"""Recurrent layers, scans, mixtures of experts and flexible attention."""

import pytest
import torch
import transformers
from helpers import Function, by_stock_iree, close, compiled, kernels_of
from torch import nn
from torch._higher_order_ops.scan import scan
from torch.export import Dim
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from wave_lang import aot

LAYERS = {
    "lstm": lambda: nn.LSTM(5, 20, 2, bidirectional=True, batch_first=True),
    "projected": lambda: nn.LSTM(5, 20, proj_size=7, bias=False),
    "gru": lambda: nn.GRU(5, 33, 2, bidirectional=True),
    "rnn": lambda: nn.RNN(5, 8, 2, nonlinearity="relu", dropout=0.5).eval(),
    "f64": lambda: nn.GRU(5, 6, bidirectional=True).double(),
    "f64 lstm": lambda: nn.LSTM(5, 6, proj_size=3).double(),
}


def loaded(exported):
    return aot.load(exported.compile(None).map_memory())


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_recurrent_layer_takes_any_length_and_batch(name):
    layer = LAYERS[name]().requires_grad_(False)
    dtype, shapes = layer.weight_ih_l0.dtype, ({0: Dim("m", min=1), 1: Dim("n", min=1)},)
    exported = aot.export(layer, args=(torch.randn(4, 3, 5, dtype=dtype),), dynamic_shapes=shapes)
    assert (layer.mode.lower() in kernels_of(exported)) == (dtype == torch.float32)
    model = loaded(exported)
    for sizes in [(1, 1), (70, 13), (9, 41)]:
        x = torch.randn(*sizes, 5, dtype=dtype)
        close(model(x), layer(x))


def test_a_captured_layer_with_a_first_state_is_not_unrolled(tmp_path):
    layer = nn.LSTM(4, 16).requires_grad_(False)
    args = torch.randn(12, 2, 4), (torch.randn(1, 2, 16), torch.randn(1, 2, 16))
    exported = aot.export(torch.export.export(layer, args))
    assert len(exported.report()) < 8
    close(loaded(exported)(*args), layer(*args))
    close(by_stock_iree(exported, tmp_path)(*args), layer(*args))


def test_scan():
    def forward(linear, x):
        def step(state, row):
            state = torch.tanh(linear(state) + row)
            return state, state.sum(-1)

        return scan(step, torch.zeros(2, 3), x, reverse=True)

    model = Function(forward, nn.Linear(3, 3)).requires_grad_(False)
    found = compiled(model, torch.randn(5, 2, 3), shapes=({0: Dim("steps")},))
    x, state, sums = torch.randn(9, 2, 3), torch.zeros(2, 3), []
    for row in x.flip(0):
        state = torch.tanh(model.layers[0](state) + row)
        sums.insert(0, state.sum(-1))
    close(found(x), (state, torch.stack(sums)))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention():
    slopes, table = torch.rand(4), torch.randn(4, 12)
    mask = create_block_mask(lambda b, h, i, j: (i > j) & (i - j < 5), None, None, 12, 12, "cpu")

    def forward(q, k, v):
        def biased(score, b, h, i, j):
            return score + slopes[h] * (j - i) + table[h, j] + (i - j) * 0.1

        return flex_attention(q, k, v, biased, mask, enable_gqa=True)

    args = torch.randn(2, 4, 12, 16), *torch.randn(2, 2, 2, 12, 16)
    close(compiled(Function(forward), *args)(*args), forward(*args))


def test_narrow_attention_that_is_too_deep_for_the_kernel():
    def forward(q, k, v, bias):
        attend = torch.nn.functional.scaled_dot_product_attention
        return (
            attend(q, k, v, bias, scale=0.1),
            attend(q, k, v, bias > 0),
            attend(q, k, v, None, 0, True),
        )

    args = *torch.randn(3, 2, 2, 5, 260).half(), torch.randn(5, 5).half()
    args[3][2] = -1  # a row that sees nothing
    close(compiled(Function(forward), *args)(*args), forward(*args), 4e-3)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
@pytest.mark.sampled(2)
def test_a_mixture_of_experts(kind):
    sizes = {"hidden_size": 32, "intermediate_size": 40, "moe_intermediate_size": 24, "head_dim": 8}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    experts = {"num_local_experts": 6, "num_experts_per_tok": 2, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=50, **sizes, **counts, **experts)
    inner = transformers.AutoModel.from_config(config).eval().requires_grad_(False)
    model = Function(lambda own, ids: own(ids, use_cache=False)[0], inner)
    shapes = (({1: Dim("tokens", min=2, max=512)},),)
    exported = aot.export(model, args=(torch.randint(50, (1, 5)),), dynamic_shapes=shapes)
    assert sum(x.operator.startswith("experts") for x in exported.report()) == 2
    found = loaded(exported)
    for ids in (torch.randint(50, (1, 2)), torch.randint(50, (1, 300))):
        close(found(ids), model(ids))

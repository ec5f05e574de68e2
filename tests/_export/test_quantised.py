"""Weights of 4 to 8 bits: by `weight_format`, or as torchao and PT2E leave them."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, by_stock_iree, close, kernels_of, unverified
from torch import nn
from torch.export import Dim

from wave_lang import aot, errors
from wave_lang._library import blocks, hadamard, weight_rounding

ROWS = ({0: Dim.DYNAMIC},)


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize(("bits", "error"), [(4, 0.085), (6, 0.021), (8, 0.0055)])
def test_the_scales_that_are_searched_for(bits, error):
    weight = torch.randn(40, 100) * torch.logspace(-12, 12, 40)[:, None]
    weight[3] = 0
    scales = weight_rounding.searched_scales(weight, bits)
    found = blocks.dequantised(weight_rounding.rounded_words(weight, scales, bits), scales)
    if bits == weight_rounding.ROTATED_BITS:
        found = (found.unflatten(1, (-1, 32)) @ hadamard.rotation(found.device).T).flatten(1)
    found = found[:40, :100]
    sizes = weight.norm(dim=1, keepdim=True).clamp(min=1e-30)
    assert relative_error(found / sizes, weight / sizes) < error


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(5000, 72), nn.LayerNorm(72)
        self.gate, self.up, self.down = nn.Linear(72, 200), nn.Linear(72, 200), nn.Linear(200, 72)

    def forward(self, tokens):
        y = self.norm(x := self.table(tokens))
        return F.linear(x + self.down(F.silu(self.gate(y)) * self.up(y)), self.table.weight)


@pytest.mark.parametrize(
    ("weight_format", "error", "share"),
    [("int8", 0.02, 0.5), ("int4", 0.06, 0.42), ("bf16", 0.005, 0.6)],
)
def test_a_weight_format_stores_a_tied_table_once(weight_format, error, share, tmp_path):
    model = Tied().eval().requires_grad_(False)
    tokens = torch.randint(5000, (71,))
    exported = aot.export(
        model, args=(tokens[:5],), dynamic_shapes=ROWS, weight_format=weight_format
    )
    exported.compile(path := tmp_path / "model.vmfb")
    assert path.stat().st_size < share * sum(x.nbytes for x in model.parameters())
    loaded = aot.load(path)
    for given in (tokens, tokens[:1]):
        assert 1e-4 < relative_error(loaded(given), model(given)) < error
    if weight_format == "int4":
        assert kernels_of(exported).count("round_blocks quantised_linear") == 3
        assert relative_error(by_stock_iree(exported, tmp_path)(tokens), loaded(tokens)) < 0.005


def test_external_weights_are_rounded_at_load_and_nans_stay_in_their_rows():
    model, x = nn.Linear(40, 50).requires_grad_(False), torch.randn(4, 40)
    inside = unverified(aot.export(model, args=(x,), weight_format="int8"))
    aot.externalize_module_parameters(model)
    data = aot.export(model, args=(x,), weight_format="int8").compile(None).map_memory()
    assert relative_error(aot.load(data, parameters=model)(x), inside(x)) < 0.005
    x[1, 3], x[2] = torch.nan, 0
    assert inside(x).isnan().all(1).tolist() == [False, True, False, False]
    close(inside(x)[2], model.bias)


def test_a_huge_activation_does_not_drown_its_block():
    model, x = nn.Linear(64, 64).requires_grad_(False), torch.randn(64, 64)
    x[:, 5], model.weight[:, 5] = 200, 0.0
    found = unverified(aot.export(model, args=(x,), weight_format="int8"))(x)
    assert relative_error(found, model(x)) < 0.25


CONVOLUTIONS = {
    "3x3": (lambda: nn.Conv2d(64, 40, 3, padding=1), (2, 64, 9, 11)),
    "ragged, strided": (lambda: nn.Conv2d(40, 33, (3, 2), 2, (2, 0), (2, 1)), (2, 40, 9, 11)),
    "1x1, strided": (lambda: nn.Conv2d(32, 64, 1, 2, bias=False), (2, 32, 9, 11)),
    "1d": (lambda: nn.Conv1d(80, 48, 3, padding=1), (2, 80, 30)),
    "3d": (lambda: nn.Conv3d(32, 32, 3, padding=1), (2, 32, 3, 4, 5)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_is_rounded(name):
    layer, shape = CONVOLUTIONS[name]
    model, x = nn.Sequential(layer(), nn.SiLU()).requires_grad_(False), torch.randn(shape)
    weight_format, error = ("int4", 0.03) if name == "1d" else ("int8", 0.015)
    free = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC},)
    exported = aot.export(model, args=(x,), dynamic_shapes=free, weight_format=weight_format)
    loaded = aot.load(exported.compile(None).map_memory())
    assert "quantised_convolution" in kernels_of(exported)
    for given in (x, torch.cat([x, x], 2)[:1]):
        assert 1e-4 < relative_error(loaded(given), model(given)) < error


def test_experts_are_rounded_too():
    weight, ends = (
        nn.Parameter(torch.randn(3, 64, 48).bfloat16()),
        torch.tensor([9, 9, 70], dtype=torch.int32),
    )
    model = Function(
        lambda layers, x, ends: F.grouped_mm(x, layers[0], offs=ends), nn.ParameterList([weight])
    )
    x = torch.randn(70, 64).bfloat16()
    exported = aot.export(model.requires_grad_(False), args=(x, ends), weight_format="int4")
    loaded = aot.load(exported.compile(None).map_memory())
    expected = torch.cat([x[:9] @ weight[0], x[9:] @ weight[2]])
    assert 0.05 < relative_error(loaded(x, ends), expected) < 0.1


def test_a_weight_format_is_checked():
    model, args = nn.Linear(2, 2), (torch.ones(2),)
    with pytest.raises(errors.OptionError, match="int8, int4, bf16"):
        aot.export(model, args=args, weight_format="int3")
    with pytest.raises(errors.OptionError, match="both"):
        aot.export(model, args=args, weight_format="int8", weight_dtype=torch.int8)


def by_torchao(name):
    def quantise(model, _):
        from torchao import quantization as q

        group = q.PerGroup(64)
        configs = {
            "int8": q.Int8WeightOnlyConfig(),
            "int4": q.IntxWeightOnlyConfig(torch.int4, group),
            "int4 with zeros": q.IntxWeightOnlyConfig(torch.int4, group, q.MappingType.ASYMMETRIC),
            "dynamic": q.Int8DynamicActivationInt8WeightConfig(),
            "8da4w": q.Int8DynamicActivationIntxWeightConfig(torch.int4, group),
        }
        q.quantize_(model, configs[name])
        return model

    return quantise


def by_pt2e(is_dynamic):
    def quantise(model, x):
        from torchao.quantization.pt2e import quantize_pt2e as pt2e
        from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

        config = x86.get_default_x86_inductor_quantization_config(is_dynamic=is_dynamic)
        module = torch.export.export(model, (x,), dynamic_shapes=ROWS).module()
        (observed := pt2e.prepare_pt2e(module, x86.X86InductorQuantizer().set_global(config)))(x)
        return pt2e.convert_pt2e(observed)

    return quantise


DOTS = "round_blocks quantised_linear"
TOOLS = {
    "torchao int8": (by_torchao("int8"), "linear", 0.3),
    "torchao int4": (by_torchao("int4"), "quantised_linear", 0.2),
    "torchao int4 with zeros": (by_torchao("int4 with zeros"), "quantised_linear", 0.24),
    "torchao dynamic": (by_torchao("dynamic"), DOTS, 0.33),
    "torchao 8da4w": (by_torchao("8da4w"), DOTS, 0.2),
    "PT2E": (by_pt2e(False), DOTS, 0.33),
    "PT2E dynamic": (by_pt2e(True), DOTS, 0.33),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TOOLS)
def test_a_quantised_model_keeps_its_integers_and_scales(name, tmp_path):
    (quantise, kernels, share), x = TOOLS[name], torch.randn(9, 3, 512) + 0.5
    model = quantise(nn.Sequential(nn.Linear(512, 1000), nn.ReLU()).eval(), x)
    exported = aot.export(model, args=(x,), dynamic_shapes=ROWS)
    exported.compile(path := tmp_path / "model.vmfb")
    assert kernels_of(exported).endswith(kernels)
    assert path.stat().st_size < share * 512 * 1000 * 4
    close(aot.load(path)(x[:5]), model(x[:5]).detach())


@pytest.mark.filterwarnings("ignore")
def test_a_convolution_of_pt2e_keeps_its_integers_and_pads_with_its_zero():
    layers = nn.Conv2d(40, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 33, 1)
    x = torch.randn(3, 40, 7, 9) + 0.5
    model = by_pt2e(False)(nn.Sequential(*layers).eval(), x)
    exported = aot.export(model, args=(x,), dynamic_shapes=ROWS)
    assert kernels_of(exported).count("quantised_convolution") == 2
    assert relative_error(unverified(exported)(x[:2]), model(x[:2]).detach()) < 1e-3

"""A model's heavy operations become library kernels where that is right, and only there."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, close, compiled
from torch import nn
from torch.export import Dim
from torch.fx import Interpreter

from wave_lang import aot
from wave_lang._export.functional.program import decomposed
from wave_lang._export.fuse.model import rewrite_model
from wave_lang._torch.implementations import implementation_of
from wave_lang._torch.operator import KernelOperator

sdpa = F.scaled_dot_product_attention
ANY = Dim.DYNAMIC
FREE = {"reshape", "clone", "alias", "unsqueeze", "sym_size", "prepare"}


class WithReferences(Interpreter):
    def call_function(self, target, args, kwargs):
        operator = implementation_of(target, KernelOperator)
        return (operator.reference if operator else target)(*args, **kwargs)


def rewritten(model, args, shapes=None):
    return fused(torch.export.export(model, args, dynamic_shapes=shapes and (shapes,)))


def fused(program):
    program = decomposed(program, aot.current_aot_decompositions())
    rewrite_model(program)
    return program


def work_of(program):
    """The names of what it calls, with kernels in capitals."""
    targets = (node.target for node in program.graph.nodes if hasattr(node.target, "namespace"))
    called = [str(target).split(".")[:2] for target in targets]
    names = [name if space == "aten" else name.rpartition("_")[0] for space, name in called]
    pairs = zip(called, names, strict=True)
    return [x.upper() if space != "aten" else x for (space, _), x in pairs if x not in FREE]


def check(model, args, expected, tolerance=1e-4, shapes=None, others=()):
    """The new graph calls just `expected`. Its references and its VMFB are right."""
    model = model if isinstance(model, nn.Module) else Function(model)
    model = model.eval().requires_grad_(False)
    program = rewritten(model, args, shapes)
    assert " ".join(work_of(program)) == expected
    loaded = aot.load(aot.export(program).compile(None).map_memory())
    for given in (args, *others):
        close(loaded(*given), model(*given), tolerance)
    plain = WithReferences(program.module(check_guards=False)).run(*args)
    close(plain, model(*args), tolerance)


def trained(module):
    for name, tensor in module.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(0.5 if "var" in name else -1.5, 1.5)
    return module


def test_activations_and_residuals_are_fused():
    def spelled_out(x):
        return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.045 * x**3)))

    def model(f, drop, x, r):
        y = f(x)
        parts = [F.gelu(y), F.gelu(y, approximate="tanh"), F.silu(y), y.sigmoid(), y.tanh()]
        parts += [F.relu6(y), F.hardswish(y), F.leaky_relu(y), spelled_out(y), y.relu()]
        return r + drop(sum(parts[1:], parts[0]))

    layers = nn.Linear(70, 33), nn.Dropout()
    check(Function(model, *layers), (torch.randn(2, 5, 70) * 9, torch.randn(2, 5, 33)), "LINEAR")


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda f, x: torch.add(f(x), x, alpha=2) * x[:, :1] + f.bias, "LINEAR"),
        (lambda f, x: ((y := f(x)).relu(), y), "LINEAR relu"),
        (lambda f, x: (y := f(x)) + y.T, "LINEAR permute add"),
        (lambda f, x: f(x) + x[:2, None], "LINEAR slice add"),
        (lambda f, x: f(x) ** 1.5 + x.long(), "LINEAR"),
        (lambda f, x: F.elu(f(x)).sin() * (x.int() & 3), "LINEAR"),
        (lambda f, x: (f(x) * 4).floor().clamp(-9, 9).to(torch.int8), "LINEAR"),
        (lambda f, x: f(x).lgamma(), "LINEAR lgamma"),
        (lambda f, x: f(x).T * x[0], "LINEAR permute"),
        (lambda f, x: F.linear(x, x) + f(x.sum(0)), "sum LINEAR LINEAR"),
        (lambda f, x: torch.addmm(x, x, f.weight), "LINEAR"),
        (lambda f, x: torch.addmm(f.bias, x, f.weight, beta=2), "addmm"),
        (lambda f, x: x @ F.normalize(f.weight).T, "LINEAR"),
    ],
)
def test_only_what_keeps_each_element_in_its_place_is_fused(function, expected):
    check(Function(function, nn.Linear(12, 12)), (torch.randn(12, 12),), expected)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda f, g, x: F.silu(f(x)) * g(x), "LINEAR"),
        (lambda f, g, x: F.silu(f(x)) * g(x + 1), "add LINEAR LINEAR"),
        (lambda f, g, x: (f(x) * (y := g(x)), y), "LINEAR LINEAR"),
    ],
)
def test_a_gate_shares_its_kernel_unless_it_is_needed_apart(function, expected):
    model, x = Function(function, nn.Linear(40, 70), nn.Linear(40, 70)), torch.randn(2, 9, 40)
    check(model, (x,), expected, shapes=({0: ANY, 1: ANY},), others=[(torch.randn(5, 31, 40),)])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.half, 3e-3)])
def test_narrow_weights(dtype, tolerance):
    model = nn.Sequential(nn.Linear(2100, 40, bias=False), nn.LayerNorm(40)).to(dtype)
    check(model, (torch.randn(7, 2100).to(dtype),), "LINEAR ROWS", tolerance)


def test_f64_is_left_to_iree():
    check(nn.Linear(6, 5).double(), (torch.randn(3, 6).double(),), "linear", 1e-12)


def rms_norm(x):
    return x * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda f, x: f(x + 100), "ROWS"),
        (lambda f, x: rms_norm(x) * f.weight + x.softmax(-1) - x.log_softmax(-1), "ROWS"),
        (lambda f, x: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1).sqrt(), "ROWS"),
        (lambda f, x: x - x.mean(-1)[..., None, :], "mean sub"),
        (lambda f, x: x.softmax(-2), "_softmax"),
    ],
)
def test_norms_however_they_are_spelled(function, expected):
    model = Function(function, trained(nn.LayerNorm([7, 7], eps=0.1)))
    check(model, (torch.randn(2, 4, 7, 7),), expected)


@pytest.mark.parametrize(("rows", "expected"), [(1, "LINEAR"), (3, "LINEAR"), (9, "ROWS LINEAR")])
def test_a_norm_of_few_rows_joins_the_next_layer(rows, expected):
    layers = trained(nn.LayerNorm(1700)), nn.Linear(1700, 130)
    check(nn.Sequential(*layers), (torch.randn(rows, 1700) + 3,), expected)


def heads(queries=70, keys=90, batch=(2, 3)):
    return tuple(torch.randn(*batch, *size) for size in [(queries, 16), (keys, 16), (keys, 24)])


def rotated(x, angles):
    low, high = x.chunk(2, -1)
    return x * angles[0] + torch.cat([-high, low], -1) * angles[1]


@pytest.mark.parametrize("is_shared", [True, False])
def test_projections_are_merged_and_heads_are_read_in_place(is_shared):
    def attend(q, k, v, x, angles):
        projected = q(x), k(x), v(x if is_shared else x.flip(1))
        query, key, value = (y.unflatten(-1, (-1, 32)).transpose(1, 2) for y in projected)
        key = rotated(key, angles)[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)
        value = value.repeat_interleave(3, 1)
        return sdpa(rotated(query, angles), key, value, scale=0.3).transpose(1, 2).flatten(2)

    layers = nn.Linear(20, 192), nn.Linear(20, 64, bias=False), nn.Linear(20, 64)
    first, second = ((torch.randn(b, n, 20), torch.randn(2, n, 32)) for b, n in [(2, 5), (3, 70)])
    expected = "LINEAR ATTENTION" if is_shared else "LINEAR flip LINEAR ATTENTION"
    check(Function(attend, *layers), first, expected, 1e-4, ({0: ANY, 1: ANY}, {1: ANY}), [second])


@pytest.mark.parametrize("sizes", [(130, 130, (2, 3)), (70, 200, (2,)), (200, 70, ())])
@pytest.mark.sampled(2)
def test_causal_attention(sizes):
    check(lambda *qkv: sdpa(*qkv, is_causal=True), heads(*sizes), "ATTENTION")


@pytest.mark.parametrize("shape", [(70, 200), (2, 1, 1, 200), (2, 3, 70, 200)])
@pytest.mark.sampled(2)
def test_masks_that_hide_whole_rows_and_tiles(shape):
    mask = torch.rand(shape) < 0.7
    mask.view(-1, 200)[0] = False
    mask.view(-1, 200)[1, :64] = False
    short = mask & (torch.arange(200) < 65)
    qkv, expected = heads(70, 200), "arange add _to_copy mul amax ATTENTION"
    check(sdpa, (*qkv, mask), expected, others=[(*qkv, short), (*qkv, mask & False)])


def test_added_masks_and_grouped_heads():
    mask, (q, k, v) = torch.randn(70, 90), heads(batch=(2, 4))
    mask[0], mask[1], mask[2, :64] = -math.inf, torch.finfo().min, -math.inf
    check(lambda *x: sdpa(*x, enable_gqa=True), (q, k[:, :2], v[:, :2], mask), "ATTENTION")


def capped(q, k, v, bias):
    scores = (q @ k.mT / 4).tanh() * 5 + bias
    return scores.masked_fill(bias > 1, -math.inf).softmax(-1) @ v


def flattened(q, k, v, bias):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, (2, 3)) + bias
    return torch.bmm(scores.flatten(0, 1).softmax(-1), v.flatten(0, 1))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (capped, "ATTENTION"),
        (flattened, "ATTENTION"),
        (lambda q, k, v, b: ((p := (q @ k.mT).softmax(-1)) @ v, p), "permute matmul ROWS matmul"),
        (lambda q, k, v, b: (q @ k.mT).softmax(-2) @ v, "permute matmul _softmax matmul"),
        (lambda q, k, v, b: (q @ k.mT).mT.softmax(-1) @ v, "permute matmul ROWS matmul"),
    ],
)
def test_attention_that_is_spelled_out(function, expected):
    check(function, (*heads(70, 70), torch.randn(3, 70, 70)), expected)


def test_attention_that_the_kernel_does_not_take_is_still_right():
    check(sdpa, heads(9, 11, (2, 2, 2)), "scaled_dot_product_attention")


def test_a_transformer_layer_with_dynamic_batch_and_length():
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True, activation="gelu")
    model = Function(lambda f, x: f(x), layer).requires_grad_(False)
    loaded = compiled(model, torch.randn(2, 5, 32), shapes=({0: ANY, 1: ANY},))
    for x in (torch.randn(1, 1, 32), torch.randn(3, 77, 32)):
        close(loaded(x), model(x))


def test_a_residual_network_keeps_its_channels_last_at_any_size():
    def model(stem, main, short, depthwise, x):
        x = F.max_pool2d(stem(x), 3, 2, 1)
        return depthwise((main(x) + short(x)).relu()).sigmoid()

    def normed(*sizes, **options):
        return trained(nn.Sequential(nn.Conv2d(*sizes, **options), nn.BatchNorm2d(sizes[1])))

    layers = [normed(3, 16, 5, 2, 2), normed(16, 20, 3, padding=2, dilation=2), normed(16, 20, 1)]
    check(
        Function(model, *layers, nn.Conv2d(20, 20, (3, 2), padding=(1, 0), groups=20)),
        (torch.randn(2, 3, 30, 27),),
        "constant_pad_nd CONVOLUTION MAX_POOL constant_pad_nd CONVOLUTION LINEAR DEPTHWISE permute",
        shapes=({0: ANY, 2: ANY, 3: ANY},),
        others=[(torch.randn(3, 3, 21, 50),)],
    )


PADDED = "permute constant_pad_nd CONVOLUTION permute"


def padded(sides, filler):
    return nn.Sequential(nn.ConstantPad2d(sides, filler), nn.Conv2d(4, 8, 3, 2, 1))


@pytest.mark.parametrize(
    ("layer", "shape", "expected"),
    [
        (nn.Conv1d(5, 7, 3, 2, 1), (2, 5, 20), PADDED),
        (nn.Conv2d(4, 8, 3, groups=2), (1, 4, 6, 6), "permute CONVOLUTION permute"),
        (nn.Conv2d(4, 8, (3, 4), 2, 1).double(), (1, 4, 4, 3), "convolution"),
        (padded((0, 1, 2, 0), 0), (1, 4, 6, 6), PADDED),
        (padded((0, 1, 2, 0), 3), (1, 4, 6, 6), f"constant_pad_nd {PADDED}"),
        (nn.ConvTranspose2d(4, 8, 3), (1, 4, 6, 6), PADDED.replace("CONV", "TRANSPOSED_CONV")),
        (nn.MaxPool2d(2, ceil_mode=True), (1, 4, 7, 7), "max_pool2d_with_indices"),
        (nn.MaxPool2d(2, return_indices=True), (1, 4, 6, 6), "max_pool2d_with_indices"),
    ],
    ids=str,
)
@pytest.mark.sampled(2)
def test_other_windows(layer, shape, expected):
    dtype = next(layer.parameters(), torch.ones(1)).dtype
    check(layer, (torch.randn(shape, dtype=dtype),), expected)


class Cache(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.register_buffer("kept", torch.zeros(2, 9, 20))

    def forward(self, places, x):
        return self.write(self.kept, places, x) + 0


def assign(kept, places, x):
    kept[:, places] = x[0]
    return kept


@pytest.mark.parametrize(
    ("write", "is_in_place"),
    [
        (lambda kept, places, x: kept.index_copy_(1, places % 9, x * 2), True),
        (assign, True),
        (lambda kept, places, x: kept.clone() - kept.index_copy_(1, places % 9, x), True),
        (lambda kept, places, x: kept.index_add_(1, places % 9, x), False),
        (lambda kept, places, x: kept.index_copy(1, places % 9, x), False),
    ],
)
def test_a_cache_is_updated_in_place(write, is_in_place):
    model, args = Cache(write), (torch.tensor([4, -2]), torch.randn(2, 2, 20))
    program = torch.export.export(model, args, dynamic_shapes=({0: ANY}, {1: ANY}))
    found = work_of(fused(program))
    assert ("UPDATE" in found) == is_in_place
    loaded = aot.load(aot.export(program).compile(None).map_memory())
    for given in (args, (torch.tensor([0, 8, 4]), torch.randn(2, 3, 20))):
        close(loaded(*given), model(*given))
    if write is assign:
        with pytest.raises(ValueError, match="index of index_put is out of range for size 9"):
            loaded(torch.tensor([1, 9]), args[1])


def test_a_chain_of_transposes_and_reshapes_before_attention():
    def attend(x):
        shuffled = x.transpose(1, -1).reshape(x.shape)
        query = (shuffled[..., 1:2] + shuffled).transpose(1, -1).reshape(x.shape)
        return sdpa(query, x, x)

    model, x = Function(attend), torch.randn(2, 4, 6, 6)
    close(compiled(model, x)(x), model(x))

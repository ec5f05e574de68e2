"""PyTorch's functions of the same names, by kernels in both directions."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from wave_lang import _pytorch
from wave_lang._ir import dtypes
from wave_lang._library import training
from wave_lang._library.attention_training import additive, attention_layer
from wave_lang._torch.operator import KernelOperator, overload_named
from wave_lang.errors import ArgumentError

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_LAYERS: dict[str, Callable[..., KernelOperator]] = {
    "linear": training.linear_layer,
    "softmax": training.softmax_layer,
    "norm": training.norm_layer,
    "attention": attention_layer,
}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name_of(layer: str, dtype: torch.dtype, *variant: float) -> str:
    """`torch.compile` calls this as it is, and does not trace the making of a kernel."""
    return str(_LAYERS[layer](dtypes.FROM_TORCH[dtype], *variant).name)


def _require(condition: object, problem: str, cure: str) -> None:
    if not condition:
        raise ArgumentError(problem, cure)


def _require_floats(least_rank: int, **tensors: Tensor) -> None:
    for name, x in tensors.items():
        _require(isinstance(x, Tensor), f"argument '{name}' is no tensor", "pass one")
        _require(x.dtype in FLOATS, f"argument '{name}' is {x.dtype}", "pass f32, f16 or bf16")
        _require(
            x.ndim >= least_rank,
            f"argument '{name}' has {x.ndim} axes",
            f"give it {least_rank} or more",
        )


def _as_autocast(*tensors: Tensor) -> list[Tensor]:
    """In the dtype that autocast gives a matmul, if it is on."""
    device = tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return list(tensors)
    return [x.to(torch.get_autocast_dtype(device)) for x in tensors]


def _rows(x: Tensor, axes: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:-axes]), math.prod(x.shape[-axes:]))


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`."""
    _require_floats(1, input=input, weight=weight)
    x, *rest = _as_autocast(input, weight, *([] if bias is None else [bias]))
    y: Tensor = overload_named(_name_of("linear", x.dtype, bias is not None))(_rows(x), *rest)
    return y.reshape(*x.shape[:-1], y.shape[1])


def softmax(input: Tensor, dim: int = -1) -> Tensor:
    """A kernel is compiled for each length of `dim`."""
    _require_floats(1, input=input)
    x = input.transpose(dim, -1)
    y: Tensor = overload_named(_name_of("softmax", x.dtype))(_rows(x))
    return y.reshape(x.shape).transpose(dim, -1)


def _norm(
    x: Tensor, shape: Sequence[int], centres: bool, eps: float, **affine: Tensor | None
) -> Tensor:
    given = {name: p for name, p in affine.items() if p is not None}
    _require_floats(1, input=x, **given)
    shapes = [x.shape[-len(shape) :], *(p.shape for p in given.values())]
    _require(
        len(shape) and all(tuple(own) == tuple(shape) for own in shapes),
        "normalized_shape is not the shape of the input's last axes, the weight and the bias",
        "make them agree",
    )
    eps = _pytorch.guard_scalar(eps)
    name = _name_of("norm", x.dtype, centres, "weight" in given, "bias" in given, eps)
    rest = [p.reshape(-1).to(x.dtype) for p in given.values()]
    y: Tensor = overload_named(name)(_rows(x, len(shape)), *rest)[0]
    return y.reshape(x.shape)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return _norm(input, normalized_shape, True, eps, weight=weight, bias=bias)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _norm(input, normalized_shape, False, eps, weight=weight)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """With no dropout, and no gradient for the mask."""
    _require_floats(2 + enable_gqa, query=query, key=key, value=value)
    _require(not dropout_p, "dropout_p is not 0", "use PyTorch's attention for dropout")
    q, k, v = _as_autocast(query, key, value)
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    tensors, batch = [q, k, v], torch.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v)))
    if attn_mask is not None:
        is_fixed = not (attn_mask.requires_grad and torch.is_grad_enabled())
        _require(is_fixed, "attn_mask needs a gradient", "detach it, or use PyTorch's attention")
        tensors.append(additive(attn_mask, q.dtype).expand(*batch, q.shape[-2], k.shape[-2]))
    heads = (math.prod(batch[:-1]), batch[-1] if batch else 1)
    tensors = [x.expand(*batch, *x.shape[-2:]).reshape(*heads, *x.shape[-2:]) for x in tensors]
    known = _pytorch.guard_scalar
    scale = max(known(q.shape[-1]), 1) ** -0.5 if scale is None else known(scale)
    name = _name_of("attention", q.dtype, scale, is_causal, attn_mask is not None)
    y: Tensor = overload_named(name)(*tensors)[0]
    return y.reshape(*batch, *y.shape[-2:])

"""The backend on a GPU's graphs. They are traced on fake tensors, and their kernels simulated."""

import pytest
import torch
import torch.nn.functional as F
from helpers import close
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from wave_lang._export.backend import entry
from wave_lang._export.backend.composites import DECOMPOSITIONS
from wave_lang._jit.callable import KernelCallable, Place
from wave_lang._runtime import drivers

aten, CUDA = torch.ops.aten, torch.device("cuda", 0)


@pytest.fixture
def on_gpu(monkeypatch):
    """Gives a function's results, the kernels launched, and the operators that were left."""
    monkeypatch.setattr(drivers, "targets_for", lambda index: ("sm_80",))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    launched = []

    def place(kernel, outline, device):
        launched.append(kernel._name)
        return Place("sm_80", is_simulated=True)

    monkeypatch.setattr(KernelCallable, "_place_for", place)

    def call(function, *args):
        """A tensor with no axes is on the host."""
        with FakeTensorMode(shape_env=ShapeEnv()):
            fakes = [
                torch.empty_strided(
                    x.shape, x.stride(), dtype=x.dtype, device=CUDA if x.ndim else "cpu"
                )
                for x in args
            ]
        module = make_fx(function, DECOMPOSITIONS, tracing_mode="fake")(*fakes)
        entry._compile(module, fakes)
        for node in module.graph.nodes:
            is_made = node.op == "call_function" and not node.all_input_nodes
            assert not is_made or node.kwargs["device"] == CUDA, node.format_node()
            if "device" in node.kwargs:
                node.meta["device"] = node.kwargs["device"]
                node.update_kwarg("device", torch.device("cpu"))
        module.recompile()
        left = [x for x in module.graph.nodes if hasattr(x.target, "namespace")]
        return module(*args), " ".join(launched), left

    return call


def names(nodes):
    return {x.target.overloadpacket.__name__ for x in nodes}


ATTENTIONS = {
    "flash": lambda *x: aten._scaled_dot_product_flash_attention(*x, 0.0, True),
    "efficient": lambda *x: aten._scaled_dot_product_efficient_attention(
        *x, None, False, 0.0, True
    ),
    "cudnn": lambda *x: aten._scaled_dot_product_cudnn_attention(*x, None, False, 0.0, True),
}


@pytest.mark.parametrize("kind", ATTENTIONS)
def test_a_transformers_block_is_all_kernels(on_gpu, kind):
    def block(attend, x, scale, qkv, out):
        heads = F.linear(F.layer_norm(x, [32], scale), qkv).view(2, 40, 3, 2, 16)
        mixed = attend(*heads.permute(2, 0, 3, 1, 4)).transpose(1, 2).reshape(x.shape)
        y = x + F.gelu(F.linear(mixed, out))
        return [y, (y.sin() * x.narrow(0, 0, 1)).clamp(-1, 1)]

    args = [(torch.randn(x) / 4).half() for x in ([2, 40, 32], [32], [96, 32], [32, 32])]
    found, kernels, left = on_gpu(lambda *x: block(lambda *y: ATTENTIONS[kind](*y)[0], *x), *args)
    close(found, block(lambda *y: F.scaled_dot_product_attention(*y, is_causal=True), *args), 4e-3)
    assert {"attention", "linear", "rows", "elementwise"} <= set(kernels.split())
    assert names(left) <= {"view", "permute", "select", "slice", "squeeze", "reshape"}


def test_a_causal_mask_that_ends_at_the_last_key_is_left_to_pytorch(on_gpu):
    q, k = torch.randn(1, 2, 3, 16).half(), torch.randn(1, 2, 9, 16).half()
    with pytest.raises(NotImplementedError, match="_scaled_dot_product_flash_attention"):
        on_gpu(lambda q, k: [ATTENTIONS["flash"](q, k, k)[0]], q, k)


def test_what_only_the_cpu_has_kernels_for_is_left_and_new_tensors_are_on_the_card(on_gpu):
    def function(x, weight):
        y = F.max_pool2d(F.conv2d(x, weight).relu(), 2).flatten(1)
        steps = torch.arange(y.shape[1], device=x.device)
        return [
            y.sort(1)[0],
            y.sum(),
            torch.where(y > 0, y, -1.0) * steps,
            steps.narrow(0, 0, 5) ** 2.0,
        ]

    args = torch.randn(4, 3, 18, 18), torch.randn(8, 3, 3, 3)
    found, kernels, left = on_gpu(function, *args)
    close(found, function(*args), 1e-3)
    assert {"sort", "sum"} <= names(left) and "convolution" in kernels and "elementwise" in kernels


def test_tensors_on_the_host_reach_no_kernel(on_gpu):
    def function(x, weight, scale):
        y = (x @ weight) * (scale + 1)
        return [y.exp().cos(), y.cpu().tanh() + 1]

    args = torch.randn(64, 8), torch.randn(8, 64) / 8, torch.tensor(0.5)
    found, kernels, left = on_gpu(function, *args)
    close(found, function(*args))
    assert kernels.split() == ["linear", "elementwise"] and {"mul", "tanh"} <= names(left)
    assert [x.meta["device"].type for x in left if "device" in x.meta] == ["cpu"]

"""What `torch.export` would merge, drop or forget, and what is made of sizes and strides."""

import collections
import math
import os
import signal
import subprocess

import pytest
import torch
import torch.nn.functional as F
from helpers import DATA, Function, Holder, check_calls, close, compiled, same, unverified
from torch import nn
from torch.export import Dim

from wave_lang import aot
from wave_lang._runtime import host
from wave_lang.errors import ArgumentError, CompileError, ExportError, OptionError, WaveError

Pair = collections.namedtuple("Pair", "first second")


def test_one_example_for_two_arguments_or_for_a_buffer():
    model = Holder(lambda self, a, b, c: a - 2 * b + 3 * c - self.own, own=torch.ones(4))
    example, args = torch.zeros(4), tuple(torch.randn(3, 4))
    close(compiled(model, example, example, model.own)(*args), model(*args))


def test_arguments_that_pytorch_has_merged_must_be_equal():
    model, x = Function(lambda a, b: a - 2 * b), torch.tensor([1.0, math.nan])
    loaded = unverified(aot.export(torch.export.export(model, (x, x))))
    close(loaded(x, x.clone()), -x)
    with pytest.raises(ArgumentError, match="one tensor for both"):
        loaded(x, x + 1)


class Branching(nn.Module):
    def forward(self, x, more):
        rows = x.shape[0] + more["y"].shape[0]
        return x * 2 if x.shape[0] != 7 and rows % 5 != 0 else x * 3


@pytest.mark.parametrize("strict", [False, True])
def test_the_guards_of_a_pt2_file_hold(tmp_path, strict):
    shapes, y = ({0: Dim.AUTO}, {"y": {0: Dim.AUTO}}), {"y": torch.ones(2)}
    program = torch.export.export(
        Branching(), (torch.ones(4), y), dynamic_shapes=shapes, strict=strict
    )
    torch.export.save(program, tmp_path / "model.pt2")
    loaded = unverified(aot.export(torch.export.load(tmp_path / "model.pt2")))
    same(loaded(torch.ones(6), y), torch.full((6,), 2.0))
    for rows in (7, 8):
        with pytest.raises(ArgumentError, match="assumed"):
            loaded(torch.ones(rows), y)


@pytest.mark.parametrize("strict", [False, True])
def test_assignments_are_state_wherever_they_are_made(strict):
    def forward(self, x):
        found = x - self.last, self.inner.a, self.inner.plain + self.inner.b
        self.last = x
        self.inner.a, self.inner.b = self.inner.b + x, self.inner.a
        self.inner.plain = self.inner.plain + 1
        self.inner.unread = x.sum()
        return found

    model = Holder(
        forward, last=torch.zeros(4), inner=Holder(None, a=torch.ones(4), b=torch.zeros(4))
    )
    model.inner.plain = torch.zeros(4)
    loaded = unverified(aot.export(model, args=(torch.randn(4),), strict_export=strict))
    assert "plain" in vars(model.inner) and not model.last.any()
    for x in torch.randn(3, 4):
        close(loaded(x), model(x))


def test_state_that_grows_or_begins_as_none_is_refused():
    def growing(self, x):
        self.inner.past = torch.cat([self.inner.past, x])
        return self.inner.past.sum()

    def lazy(self, x):
        self.hidden = x * 2 if getattr(self, "hidden", None) is None else self.hidden + x
        return self.hidden

    for model in (Holder(growing, inner=Holder(None, past=torch.ones(2))), Holder(lazy)):
        with pytest.raises(ExportError, match=r"keeps tensors in '(inner\.past|hidden)'"):
            aot.export(model, args=(torch.ones(2),))


def test_a_count_in_python_is_refused_if_a_result_depends_on_it():
    def forward(self, x):
        self.calls += 1
        return x * (self.calls if self.is_used else 2)

    model, x = Holder(forward), torch.ones(2)
    model.calls, model.is_used = 0, True
    with pytest.raises(ExportError, match="keeps a Python number in 'calls'"):
        aot.export(model, args=(x,))
    model.is_used = False
    assert compiled(model, x)(x).tolist() == [2, 2] and model.calls == 0


def test_named_tuples_keep_their_names():
    def function(pair):
        local = collections.namedtuple("Local", "total best")
        return Pair(pair.first + 1, local(pair.second.sum(), pair.second.topk(2)))

    given = Pair(torch.randn(2), torch.randn(5))
    loaded = compiled(Function(function), given)
    found = loaded(collections.namedtuple("Other", "first second")(*given))
    close(found, function(given))
    assert type(found) is Pair and found.second._fields == ("total", "best")
    assert type(found.second.best) is torch.return_types.topk
    with pytest.raises(ArgumentError, match="not structured"):
        loaded(collections.namedtuple("Swapped", "second first")(*given))


def test_format_4_still_opens():
    """The file was written by the release that brought it in, and is never made again."""
    if not host.missing_features("x86-64-v2"):
        loaded = aot.load(DATA / "format-4.vmfb")
        found, again = (loaded(torch.tensor([1.0, 2.0])) for _ in range(2))
        assert found._fields == ("doubled", "noise") and found.doubled.tolist() == [2, 4]
        assert not torch.equal(found.noise, again.noise)


def test_floats_of_dynamic_sizes():
    def function(x):
        n = x.shape[2]
        return (
            F.interpolate(x, scale_factor=0.5, mode="bilinear"),
            F.interpolate(x, scale_factor=0.7),
            x[:, :, : math.ceil(n / 2)] + 0,
            x[:, :, : round(n / 4)] + 0,
            x[:, :, : torch.sym_int(n**0.5)] + 0,
            x * (n**-0.5) + math.floor(-n / 3) + math.trunc(-n / 3) + n / 7 // 0.5,
            x.half() / (n / 3),
        )

    calls = [(torch.randn(1, 2, n, n + 3),) for n in (12, 10, 21, 30)]
    check_calls(
        Function(function), *calls, shapes=({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},), tolerance=2e-3
    )


def test_computed_sizes_before_a_convolution():
    def function(conv, x):
        height, width = x.shape[2:]
        padded = F.pad(x, (0, (4 - width % 4) % 4, 0, (4 - height % 4) % 4))
        return conv(padded), conv(F.interpolate(x, scale_factor=1.5))

    calls = (torch.randn(1, 2, 21, 25),), (torch.randn(1, 2, 20, 18),)
    model = Function(function, nn.Conv2d(2, 2, 3, 2))
    check_calls(model, *calls, shapes=({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},))


def test_gathers_from_slices():
    def function(x, places):
        return (
            x[:, ::2].roll(1, -1),
            x[1:, 1:3].flip(1),
            x[::2, ::3][:, places],
            x.t()[::2].flip(0, 1),
        )

    check_calls(Function(function), (torch.randn(4, 4), torch.tensor([1, 0, 1])), tolerance=0)


def test_no_narrowing_cast_is_dropped():
    def function(linear, x):
        constants = torch.arange(2049, 2053), torch.tensor([0.1]), torch.full([4], 257.3), x + 257
        narrow = torch.bfloat16, torch.float16
        found = [x * 0 + y.to(dtype).float() for y in constants for dtype in narrow]
        found += [x.to(dtype) == torch.tensor([0.1]).to(dtype) for dtype in narrow]
        found += [x + torch.arange(17, 21).to(torch.float8_e4m3fn).float()]
        found += [
            torch.arange(2**24, 2**24 + 4).float().double(),
            torch.arange(254, 258).char() + 0,
        ]
        return found, linear(x[None]) * 0 + constants[0].bfloat16().float()

    check_calls(Function(function, nn.Linear(4, 4)), (torch.tensor([0.1, 0.3, 1, 2]),), tolerance=0)


def strided(linear, convolution, x, image):
    features = convolution(image.contiguous(memory_format=torch.channels_last))
    return (
        linear(x.as_strided((4, 512), (512, 1))),
        linear(x).as_strided((3, 5), (2, 7), 3),
        features.as_strided((4, 6), (1, 8)),
        convolution(image)[1].as_strided((4, 6), (1, 8)),
        F.adaptive_avg_pool2d(features, 1),
    )


@torch.no_grad()
def test_as_strided_sees_pytorchs_layout_and_costs_no_kernel():
    model = Function(strided, nn.Linear(512, 512), nn.Conv2d(3, 8, 3))
    args = torch.randn(4, 512), torch.randn(2, 3, 6, 6)
    check_calls(model, args)
    close(torch.compile(model, backend="wave")(*args), model(*args))
    data = aot.export(model, args=args, weight_dtype=torch.int8).compile(None, verify=False)
    assert len(data.map_memory()) < model.layers[0].weight.nbytes / 2


def test_a_strided_copy_with_as_many_elements_as_its_source():
    check_calls(Function(lambda x: torch.as_strided_copy(x, (2, 2), (1, 1))), (torch.randn(4),))


def test_export_in_a_forked_child():
    model, x = (
        nn.Sequential(nn.Linear(512, 512), nn.GELU()).requires_grad_(False),
        torch.ones(4, 512),
    )
    expected = compiled(model, x)(x)
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(200)
        try:
            found = aot.load(aot.export(model, args=(x,)).compile(None).map_memory())(x)
            os._exit(found.tolist() != expected.tolist())
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


class Plain(aot.CompiledModule):
    def main(self, x=aot.AbstractTensor(3)):
        return x


@pytest.mark.parametrize(
    "option",
    [
        {"args": (torch.ones(3),)},
        {"kwargs": {"x": 1}},
        {"dynamic_shapes": ({0: Dim.AUTO},)},
        {"strict_export": True},
        {"function_name": "other"},
        {"arg_device": {0: aot.DeviceAffinity(0)}},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_argument_of_export_that_cannot_be_honoured_is_refused(option):
    for model in (Plain, aot.FxProgramsBuilder(nn.ReLU())):
        with pytest.raises(OptionError, match=f"{next(iter(option))} is given for"):
            aot.export(model, **option)


def test_a_compiled_module_takes_a_name_and_options():
    layer = nn.Linear(512, 512)

    class Layer(aot.CompiledModule):
        project = aot.jittable(layer)

        def main(self, x=aot.AbstractTensor(2, 512)):
            return self.project(x)

    exported = aot.export(Layer, module_name="mine", weight_dtype=torch.int8)
    assert exported.mlir_module.attributes["sym_name"].value == "mine"
    assert len(exported.compile(None).map_memory()) < layer.weight.nbytes / 2
    with pytest.raises(WaveError, match="no pass 'fuse'"):
        aot.jittable(layer, passes=["fuse"])


def test_a_failure_names_the_models_line_or_the_lack_of_memory(monkeypatch):
    def function(x):
        return x if x.sum() > 0 else -x

    with pytest.raises(ExportError, match=r"(?s)test_capture.py:\d+: .*return x if x.sum.*Fix"):
        aot.export(Function(function), args=(torch.ones(2),))
    with pytest.raises(ExportError, match="out of memory"):
        aot.export(
            Holder(lambda m, x: m.w + x, w=torch.ones(1).expand(2**60)), args=(torch.ones(1),)
        )
    exported = aot.export(nn.ReLU(), args=(torch.ones(2),))
    monkeypatch.setattr("wave_lang._export.pipeline.plan", lambda *_, **__: {}["key"])
    with pytest.raises(CompileError, match=r"(?s)cannot be compiled.*KeyError.*Fix"):
        exported.compile(None)


@pytest.mark.parametrize(
    ("said", "message"),
    [
        (f"{__file__}:1:1: error: no pattern", r"(?s)capture.py:1: IREE's.*\| .*no pattern.*Fix"),
        ("LLVM ERROR: out of memory", r"(?s)ran out of memory.*Fix"),
    ],
)
def test_what_iree_says_is_never_the_whole_message(said, message, monkeypatch):
    exported = aot.export(nn.ReLU(), args=(torch.ones(2),))
    failure = subprocess.CompletedProcess([], 1, b"", said.encode())
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: failure)
    with pytest.raises(CompileError, match=message):
        exported.compile(None)

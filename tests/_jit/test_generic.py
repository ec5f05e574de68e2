import copy
import dataclasses
import enum
import json
import math
import pickle
import warnings
from collections.abc import Callable
from typing import Literal, Optional, TypeVar

import numpy as np
import pytest
import torch
from helpers import K, M, N, build, close, run, same

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang import errors
from wave_lang._jit import dispatch
from wave_lang._jit.saved import load_kernel
from wave_lang.errors import ArgumentError, KernelWarning, OptionError, SignatureError
from wave_lang.kernel.wave.wave_sim import wave_sim

T = TypeVar("T")
Row = tkl.Memory[N, tkl.f32]


def affine(
    x: tkl.Memory[M, N, T],
    out: tkl.Memory[M, N, T],
    bias: tkl.Memory[N, T] | None = None,
    scale: T = 1.0,
    *,
    relu: bool = False,
):
    y = tkw.read(x) * scale
    if bias is not None:
        y += tkw.read(bias)
    tkw.write(tkw.maximum(y, 0) if relu else y, out)


kernel = tkw.wave()(affine)


@tkw.wave()
def doubled(x: tkl.Memory[N], out: tkl.Memory[N]):
    tkw.write(tkw.cast(tkw.read(x), out.dtype) * 2, out)


@pytest.mark.parametrize("own", [kernel, wave_sim()(affine)], ids=["compiled", "interpreted"])
def test_each_call_gets_its_own_specialisation(own):
    x, bias = torch.randn(3, 5), torch.randn(5)
    for _ in range(2):
        own(x, out := torch.empty(3, 5))
        same(out, x)
        own(x, out, bias, 2.0, relu=True)
        close(out, (x * 2 + bias).relu())
        own(out=out, relu=True, scale=-1.0, x=x)
        same(out, (-x).relu())
        own(x.double(), out := out.double(), bias=bias.double())
        same(out, x.double() + bias.double())
    assert len(own._kernels) == 4


def test_a_memory_with_no_dtype_takes_its_arguments():
    x = torch.arange(5, dtype=torch.int32)
    same(run(doubled, x, shape=5), x * 2.0)
    same(run(doubled, x.half(), shape=5, dtype=torch.int64), x.long() * 2)
    assert copy.deepcopy(doubled) is pickle.loads(pickle.dumps(doubled)) is doubled


class Mode(enum.Enum):
    ADD = 1


def seen_by(annotation, *values):
    seen = []

    @wave_sim()
    def look(out: Row, value: annotation):
        seen.append(value)
        tkw.write(0.0, out)

    for value in values:
        look(torch.empty(1), value)
    return list(dict.fromkeys(map(repr, seen)))


def test_values_that_are_equal_but_not_alike_are_told_apart():
    values = [1, True, 1.0, 0.0, -0.0, (1,), (1.0,), "1", None, math.nan]
    assert seen_by(tkl.constexpr, *values) == list(map(repr, values))


@pytest.mark.parametrize(
    ("annotation", "good", "seen", "bad"),
    [
        (bool, np.True_, True, 1),
        (int, np.int64(1), 1, True),
        (float, 2, 2.0, "2"),
        (float | int, 2, 2, None),
        (Optional[str], None, None, b"a"),  # noqa: UP045
        (Literal["sum", "max"], "max", "max", "min"),
        (Mode, Mode.ADD, Mode.ADD, 1),
        (tuple[int, ...], (1, 2), (1, 2), [1, 2]),
        (Callable[[int], int], abs, abs, 3),
        (tkl.DataType, torch.float16, tkl.f16, "f16"),
        (tkl.constexpr, Mode, Mode, torch.ones(1)),
    ],
)
def test_a_constant_is_checked_against_its_annotation(annotation, good, seen, bad):
    assert seen_by(annotation, good) == [repr(seen)]
    with pytest.raises(ArgumentError, match="argument 'value' of look is"):
        seen_by(annotation, good, bad)


@pytest.mark.parametrize(
    "annotation", [torch.Tensor, tkl.Memory, list[int], Row | int, TypeVar("U", int, float)]
)
def test_annotations_that_mean_nothing_are_refused(annotation):
    with pytest.raises(SignatureError, match="value"):
        seen_by(annotation)


X, OUT = torch.ones(2, 3), torch.ones(2, 3)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X,), {}, "'out' of affine is missing"),
        ((X, None), {}, "'out' of affine is None"),
        ((X.numpy(), OUT), {}, "'x' of affine is of type ndarray"),
        ((X, OUT, None, 1.0, True), {}, r"4 arguments by position(?s:.*)scale, \*, relu"),
        ((X, OUT), {"gelu": True}, "no parameter 'gelu'"),
        ((X, OUT), {"x": X}, "two values for 'x'"),
        ((X, OUT.half()), {}, "'out' .* shares T with argument 'x'"),
        ((X.cfloat(), OUT.cfloat()), {}, "complex64, which no kernel takes"),
        ((X, OUT, X), {}, r"'bias' of affine has shape \(2, 3\)"),
    ],
)
def test_a_bad_call_names_the_argument(args, kwargs, message):
    kernel(X, OUT)
    with pytest.raises(ArgumentError, match=message):
        kernel(*args, **kwargs)


def test_a_variable_may_list_its_dtypes_and_a_constant_may_name_it():
    Half, Out = TypeVar("Half", tkl.f16, tkl.bf16), TypeVar("dtype")

    @wave_sim()
    def convert(x: "tkl.Memory[N, Half]", out: "tkl.Memory[N, Out] | None", dtype: tkl.DataType):
        tkw.write(tkw.cast(tkw.read(x), dtype), out)

    convert(torch.ones(2).half(), out := torch.zeros(2).int(), torch.int32)
    assert out.tolist() == [1, 1]
    with pytest.raises(ArgumentError, match=r"'x' of convert cannot be of f32(?s:.*)f16, bf16"):
        convert(torch.ones(2), out, tkl.i32)
    with pytest.raises(ArgumentError, match=r"'out' .* is declared i64"):
        convert(torch.ones(2).half(), out, tkl.i64)


def test_a_variable_serves_as_a_dtype_and_a_number_may_be_optional():
    @wave_sim()
    def fill(value: tkl.f32 | None, out: tkl.Memory[N, T]):
        tkw.write(tkl.Register[N, T](7) if value is None else tkw.cast(value, T), out)

    assert [run(fill, x, shape=1, dtype=torch.int16).item() for x in (None, 2.5)] == [7, 2]


def test_a_change_to_what_a_constant_holds_is_followed():
    @dataclasses.dataclass(eq=False)
    class Settings:
        shift: float

    @wave_sim()
    def apply(x: Row, function: tkl.constexpr, settings: Settings, out: Row):
        tkw.write(function(tkw.read(x)) + settings.shift, out)

    def times(tile):
        return tile * factor

    settings = Settings(0.0)
    for factor, settings.shift in ((2.0, 0.0), (3.0, 0.0), (3.0, 1.0)):
        assert run(apply, torch.ones(1), times, settings, shape=1) == factor + settings.shift


def test_a_constant_that_keeps_changing_gets_one_warning_and_a_bound(monkeypatch):
    monkeypatch.setattr(dispatch, "MOST_SPECIALISATIONS", 4)

    @wave_sim()
    def fill(value: float, out: Row):
        tkw.write(value, out)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", KernelWarning)
        assert [run(fill, n, shape=1).item() for n in range(20)] == list(range(20))
    (warning,) = caught
    assert "value: tkl.f32" in str(warning.message) and warning.filename.endswith("helpers.py")
    assert len(fill._table.entries) == 4


@tkw.wave([tkw.TilingConstraint(N, tkl.sym.STEP)])
def powers(x: tkl.Memory[M, N, tkl.f32], out: tkl.Memory[M, K, tkl.f32], K: int, STEP: int = 8):
    @tkw.iterate(N, init_args=[tkl.Register[M, tkl.f32](0.0)])
    def total(acc):
        return tkw.sum(tkw.read(x), acc, dim=N)

    assert isinstance(STEP, int)
    tkw.write(total * tkw.self_index(K, tkl.f32) + sum(range(K)) / math.sqrt(K), out)


def expected_powers(x, k):
    return x.sum(1, keepdim=True) * torch.arange(k) + sum(range(k)) / k**0.5


def test_an_integer_constant_is_the_value_of_its_symbol():
    x = torch.randn(3, 20)
    for k, step in ((4, 8), (2, 16)):
        powers(x, out := torch.empty(3, k), k, STEP=step)
        close(out, expected_powers(x, k))
    with pytest.raises(ArgumentError, match="K = 2"):
        powers(x, out, 4)
    with pytest.raises(errors.ConstraintError, match="tile size"):
        powers(x, out, 2, STEP=0)
    with pytest.raises(OptionError, match="K, which is a constant"):
        build(powers, subs={K: 2}, dynamic=[M, N, K])


def test_wave_compile_takes_the_specialisation_from_subs(any_target):
    x, bias, out = torch.randn(3, 5), torch.randn(5), torch.empty(3, 5)
    subs = {N: 5, T: torch.float32, "bias": True, "relu": True}
    compiled = build(kernel, any_target, subs, [M])
    compiled(x, out, bias)
    close(out, (x + bias).relu())
    compiled(x, out, bias=bias, scale=2.0, relu=True)
    close(out, (2 * x + bias).relu())
    with pytest.raises(ArgumentError, match="specialised to relu=True"):
        compiled(x, out, bias, relu=False)


def test_wave_compile_falls_back_on_defaults_and_its_result_can_be_saved(tmp_path):
    compiled = build(kernel, subs={"T": tkl.f64}, dynamic=[M, N])
    x, out = torch.randn(2, 3, 5).double()
    with pytest.raises(ArgumentError, match='"bias": True'):
        compiled(x, out, bias=x[0])
    compiled.save(tmp_path / "affine")
    load_kernel(tmp_path / "affine")(x, out, 3.0)
    same(out, x * 3)
    with pytest.raises(OptionError, match=r'"T": tkl\.f32'):
        build(kernel, dynamic=[M, N])
    with pytest.raises(OptionError, match="constant 'K' of powers has no value"):
        build(powers, dynamic=[M, N])


def test_specialisations_are_tuned_apart_and_a_constant_can_be_tuned(tmp_path, monkeypatch):
    monkeypatch.setenv("WAVE_TUNING_FILE", str(file := tmp_path / "tuning.json"))

    @tkw.wave()
    def fill(out: Row, value: int, label: str = "a"):
        tkw.write(value, out)

    for label in "ab":
        options = {"space": {"value": [4]}, "seconds": 1e-3, "progress": None}
        tkw.tune(fill, torch.empty(5), 8, label=label, **options)
    data = json.loads(file.read_text())
    assert len({entry["kernel"] for entry in data["entries"]}) == 2
    data["entries"][0]["choice"]["subs"] = {"value": 4}  # so that it shows where the entry is used
    file.write_text(json.dumps(data))
    for value, label, expected in ((8, "a", 4), (8, "b", 8), (9, "a", 9)):
        fill(out := torch.empty(5), value, label)
        assert out[0] == expected

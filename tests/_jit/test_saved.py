"""Saved kernels, and launches through the drivers of GPUs."""

import ctypes
import json
import re
import zipfile
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import DATA, K, M, N, build, close, gemm, gemm_tiling, output_of, python, run, same

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang import errors
from wave_lang._codegen.gpu import launch as gpu_launch
from wave_lang._codegen.gpu.simulator.grid import simulate
from wave_lang._jit import arguments
from wave_lang._runtime import drivers, host, vulkan
from wave_lang.kernel.wave.compile import WaveCompileOptions, load_kernel, wave_compile
from wave_lang.kernel.wave.scheduling.schedule import SchedulingType
from wave_lang.kernel.wave.utils.run_utils import set_default_run_config


@tkw.wave()
def scale(x: tkl.Memory[M, N, tkl.f32], factor: tkl.f32, out: tkl.Memory[M, N, tkl.f32]):
    tkw.write(tkw.read(x) * factor, out)


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
def test_a_saved_kernel_runs_without_irees_compiler(target, tmp_path):
    build(scale, target, dynamic=[M, N]).save(tmp_path / "scale")
    source = """
        import sys, torch
        sys.modules["iree.compiler"] = None
        from wave_lang.kernel.wave.compile import load_kernel

        kernel = load_kernel(sys.argv[1])
        for columns in (8, 5):
            x, out = torch.randn(2, 70, columns)
            kernel(x, factor=3.0, out=out)
            print(torch.equal(out, x * 3))
    """
    assert output_of(python(source, tmp_path / "scale")) == "True\nTrue"


def test_a_saved_kernel_takes_numpys_arrays(tmp_path):
    built, x = build(scale, dynamic=[M, N]), np.arange(24, dtype="f4").reshape(4, 6)
    run(built, torch.from_numpy(x).T, 2.0, shape=(6, 4))
    built.save(tmp_path / "scale")
    kernel = load_kernel(tmp_path / "scale")
    for given in (x, x.T, x[::-1], np.broadcast_to(x, x.shape)):
        kernel(given, np.float32(3), out := np.empty(given.shape, "f4"))
        assert (out == given * 3).all()
    kernel(both := x.copy(), factor=2, out=both)
    assert (both == x * 2).all()
    for args, problem in [
        ((x.astype("f8"), 2.0, both), "'x' of scale has dtype float64, but is declared f32"),
        ((x, 2.0, np.broadcast_to(both, x.shape)), "'out' of scale is written, but is read-only"),
        ((x, 2.0, both[:3]), "M = 3, but the others have M = 4"),
        ((x[0], 2.0, both), r"is declared \[M, N\]"),
        ((x, "2", both), "'factor' of scale is '2'"),
        ((x, 2.0), "'out' is missing"),
        ((x, 2.0, torch.ones(4, 6, requires_grad=True)), "requires grad"),
    ]:
        with pytest.raises(errors.ArgumentError, match=problem):
            kernel(*args)
    with pytest.raises(errors.ArgumentError, match="is of type ndarray"):
        built(x, 2.0, both)


def test_it_has_the_variants_that_were_called_for(tmp_path):
    kernel, x = build(scale, dynamic=[M, N]), torch.randn(4, 6)
    kernel.save(tmp_path / "before")
    run(kernel, x.T, 2.0, shape=(6, 4))
    kernel.save(tmp_path / "after")
    same(run(load_kernel(tmp_path / "after"), x.T, 2.0, shape=(6, 4)), x.T * 2)
    with pytest.raises(errors.ArgumentError, match="no code for tensors of these strides"):
        run(load_kernel(tmp_path / "before"), x.T, 2.0, shape=(6, 4))
    with pytest.raises(errors.ArgumentError, match=r"'out' of scale .* M = 5"):
        run(load_kernel(tmp_path / "before"), x, 2.0, shape=(5, 6))


def test_a_damaged_or_newer_file_is_refused(tmp_path):
    path = tmp_path / "scale"
    build(scale, "sm_80", dynamic=[M, N]).save(path)
    data = path.read_bytes()
    for damaged in (b"", data[:-30], data[:200] + bytes(40) + data[240:]):
        path.write_bytes(damaged)
        with pytest.raises(errors.LoadError, match="truncated, damaged or not a saved kernel"):
            load_kernel(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("kernel.json", '{"format": 9}')
    with pytest.raises(errors.LoadError, match="has format 9"):
        load_kernel(path)


def test_format_1_still_opens(card):
    """The files are never made again. They hold `scale`, with M and N dynamic."""
    x = torch.randn(70, 5)
    runs_here = {
        "cpu": not host.missing_features("x86-64-v2"),
        "vulkan": vulkan.first_device().lanes == 8,
    }
    for name, runs in runs_here.items():
        with nullcontext() if runs else pytest.raises((errors.LoadError, errors.LaunchError)):
            same(run(load_kernel(DATA / f"format-1.{name}.kernel"), x, 2.0, shape=x.shape), x * 2)
    run(load_kernel(DATA / "format-1.sm_80.kernel"), x, 2.0, shape=x.shape)
    assert card.calls[-2] == "cuLaunchKernel" and b".entry wave_scale(" in card.image


def test_format_2_still_opens(card):
    """The file is never made again. It holds `gemm(tkl.f16)`, with M, N and K dynamic."""
    kernel, card.tensors = load_kernel(DATA / "format-2.sm_90a.kernel"), 3
    a, b = torch.ones(70, 48).half(), torch.ones(40, 48).half()
    run(kernel, a, b, shape=(70, 40))
    assert b"wgmma.mma_async" in card.image and b"tensor_map_1[128]" in card.image
    assert [x[2:6] for x in card.maps] == [
        (a.data_ptr(), (48, 70), (96,), (32, 64)),
        (b.data_ptr(), (48, 40), (96,), (32, 64)),
    ]
    run(kernel, a[:, :0], b[:, :0], shape=(70, 40))
    assert b"tensor_map" not in card.image and len(card.maps) == len(card.launches) == 2


@pytest.mark.skipif(host.missing_features("x86-64-v2"), reason="the file is for x86")
def test_format_4_still_opens():
    """The file is never made again. It adds a u64 scalar to a vector of u32, into one of u64."""
    out = np.empty(3, np.uint64)
    load_kernel(DATA / "format-4.cpu.kernel")(np.array([0, 1, 2**32 - 1], np.uint32), 2**63, out)
    assert out.tolist() == [2**63, 2**63 + 1, 2**63 + 2**32 - 1]


def test_format_5_still_opens(card, precision):
    """The file is never made again. It holds `gemm()`, with M, N and K dynamic, also in TF32."""
    kernel, x = load_kernel(DATA / "format-5.sm_80.kernel"), torch.ones(8, 8)
    for setting in ("highest", "high"):
        precision(setting)
        run(kernel, x, x, shape=(8, 8))
        assert (b"tf32" in card.image) == (setting == "high")


@pytest.mark.parametrize("target", ["cpu", "sm_90", "sm_90a"])
def test_a_file_has_the_newest_format(target, tmp_path):
    build(scale, target, {M: 4, N: 4}).save(tmp_path / target)
    fields = json.loads(zipfile.ZipFile(tmp_path / target).read("kernel.json"))
    assert (fields["format"], "maps" in fields["variants"][0]) == (5, target != "cpu")


def test_a_gpu_kernel_refuses_cpu_tensors():
    kernel = wave_compile(WaveCompileOptions(dynamic_symbols=[M, N], target="gfx942"), scale)
    with pytest.raises(
        errors.ArgumentError, match=r"(?s)'x' .* compiled for gfx942.*simulate=True"
    ):
        run(kernel, torch.ones(2, 2), 2.0, shape=(2, 2))


def test_only_the_alignment_of_rows_tells_variants_apart(monkeypatch):
    kernel, added = build(scale, "sm_80", dynamic=[M, N]), []
    monkeypatch.setattr(gpu_launch.Variant, "__init__", _noting(gpu_launch.Variant.__init__, added))
    for shape, start in (((3, 8), 0), ((70, 64), 0), ((5, 7), 0), ((9, 130), 0), ((3, 8), 1)):
        x = torch.randn(start + shape[0] * shape[1])[start:].view(shape)
        same(run(kernel, x, 2.0, shape=shape), x * 2)
    assert len(added) == 2


def _noting(function, calls):
    return lambda *args: calls.append(function(*args))


class Card:
    """Stands in for a driver, as C functions with its signatures. CPU tensors pass for its own."""

    STREAM, FUNCTION = 0x7F00_0000_1234, 0x7F00_0000_5678

    def __init__(self):
        self.calls, self.image, self.launches, self.status, self.count = [], b"", [], 0, 0
        self.tensors, self.maps, self.passed_maps = 2, [], 0

    def __getattr__(self, name):
        pointer, number = ctypes.c_void_p, ctypes.c_uint
        signature, function = {
            "ModuleLoadData": ([pointer, ctypes.c_char_p], lambda _, x: vars(self).update(image=x)),
            "ModuleGetFunction": (
                [ctypes.POINTER(pointer)],
                lambda x: x.__setitem__(0, self.FUNCTION),
            ),
            "LaunchKernel": (
                [pointer, *[number] * 7, pointer, ctypes.POINTER(pointer), pointer],
                self._launch,
            ),
            "OccupancyMaxActiveBlocksPerMultiprocessor": (
                [ctypes.POINTER(ctypes.c_int)],
                lambda x: x.__setitem__(0, 1),
            ),
            "TensorMapEncodeTiled": (
                [pointer, number, number, pointer]
                + [ctypes.POINTER(x) for x in [ctypes.c_uint64] * 2 + [number] * 2]
                + [number] * 4,
                self._encode,
            ),
        }.get(re.sub("^(cu|hipModule(?=Launch)|hip)", "", name), ([], lambda: None))

        def entry(*values):
            self.calls.append(name)
            function(*values)
            return self.status * ("Launch" in name)

        address = ctypes.cast(kept := ctypes.CFUNCTYPE(ctypes.c_int, *signature)(entry), pointer)
        untyped = ctypes.CFUNCTYPE(ctypes.c_int)(address.value)
        untyped.argtypes, untyped.kept = None, kept
        return untyped

    def _encode(self, place, kind, rank, address, sizes, strides, box, steps, *modes):
        """A map is its number in the list."""
        assert place % 64 == 0
        ctypes.memset(place, len(self.maps), 128)
        arrays = sizes[:rank], strides[: rank - 1], box[:rank], steps[:rank]
        self.maps.append((kind, rank, address, *map(tuple, arrays), *modes))

    def _launch(self, function, *rest):
        *shape, stream, places, extra = rest
        assert (function, stream, extra) == (self.FUNCTION, self.STREAM, None)
        kinds = [ctypes.c_uint64] * self.tensors + [ctypes.c_uint32] * self.count
        kinds += [ctypes.c_uint8] * self.passed_maps
        self.launches.append(
            (shape, [kind.from_address(places[i]).value for i, kind in enumerate(kinds)])
        )


@pytest.fixture
def card(monkeypatch):
    card = Card()
    monkeypatch.setattr(drivers, "_library", lambda is_amd: card)
    monkeypatch.setattr(arguments, "_misplaced", lambda *_: None)
    monkeypatch.setattr(gpu_launch, "_device_index", lambda tensor: 0)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=Card.STREAM)
    )
    return card


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_a_launch_passes_what_the_code_takes_on_the_current_stream(card, target):
    kernel = wave_compile(WaveCompileOptions(dynamic_symbols=[M, N], target=target), scale)
    kinds = re.findall(r"\.param \.\w(\d+)", kernel.isa) or [
        8 * int(x)
        for x in re.findall(
            r"\.size: +(\d+)\n +\.value_kind: +(?:global_buffer|by_value)", kernel.isa
        )
    ]
    card.count = len(kinds) - 2
    assert list(map(int, kinds)) == [64, 64] + [32] * card.count

    x, out = torch.randn(2, 70, 8)
    for _ in range(2):
        kernel(x, -2.5, out)
    assert sum("ModuleLoadData" in name for name in card.calls) == 1
    assert not any("Sync" in name or "Memcpy" in name for name in card.calls)
    (workgroups, *shape), (*pointers,) = card.launches[1]
    assert pointers[:2] == [x.data_ptr(), out.data_ptr()]
    assert shape == [1, 1, kernel.report().threads, 1, 1, 0]
    simulate(kernel.asm, {"x": x, "out": out}, ["out"], pointers[2:], (workgroups, 1), False)
    same(out, x * -2.5)

    card.status = 700
    with pytest.raises(errors.LaunchError, match="wave_scale with status 700"):
        kernel(x, 1.0, out)


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_launch_on_hopper_passes_tensor_maps(card, is_saved, tmp_path):
    options = WaveCompileOptions(dynamic_symbols=[M, N, K], target="sm_90a")
    kernel = compiled = wave_compile(options, gemm(tkl.f16))
    if is_saved:
        compiled.save(tmp_path / "gemm")
        kernel = load_kernel(tmp_path / "gemm")
    declared = re.findall(r"\.param (\.u64|\.b32|\.align 64 \.b8 \w+\[128\])", compiled.isa)
    card.tensors, card.count, card.passed_maps = 3, 6, 2
    assert declared == [".u64"] * 3 + [".b32"] * 6 + [
        f".align 64 .b8 tensor_map_{i}[128]" for i in (0, 1)
    ]

    (a, other, b), c = torch.randn(3, 72, 40).half(), torch.empty(72, 72)
    for left in (a, other, a):  # the later calls take a shortcut
        kernel(left, b, c)
        (workgroups, *shape), values = card.launches[-1]
        tensors, maps = {"a": left, "b": b, "c": c}, [card.maps[i] for i in values[9:]]
        simulate(compiled.asm, tensors, ["c"], values[3:9], (workgroups, 1), False, maps)
        close(c, left.float() @ b.float().T)
    assert shape == [1, 1, 128, 1, 1, compiled.report().shared_bytes] and len(card.maps) == 3


def test_a_persistent_launch_has_as_many_workgroups_as_the_card_holds(card, monkeypatch, tmp_path):
    found = SimpleNamespace(multi_processor_count=3)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: found)
    compiled = build(gemm(tkl.f16), "sm_90a", dynamic=[M, N, K], schedule=SchedulingType.PREFETCH)
    compiled.save(tmp_path / "gemm")
    kernel, a = load_kernel(tmp_path / "gemm"), torch.ones(200, 8).half()
    for rows in (200, 200, 70):
        run(kernel, a[:rows], a[:64], shape=(rows, 64))
    assert [(shape[0], shape[3]) for shape, _ in card.launches] == [(3, 160), (3, 160), (2, 160)]


@pytest.mark.parametrize(
    ("capability", "targets"),
    [
        ((7, 0), ""),
        ((8, 0), "sm_80 sm_75"),
        ((9, 0), "sm_90 sm_89 sm_86 sm_80 sm_75 sm_90a"),
        ((10, 0), "sm_100 sm_90 sm_89 sm_86 sm_80 sm_75"),
    ],
)
def test_hoppers_code_runs_only_there_and_is_never_the_default(capability, targets, monkeypatch):
    found = SimpleNamespace(major=capability[0], minor=capability[1])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: found)
    monkeypatch.setattr(torch.version, "hip", None)
    assert drivers.targets_for.__wrapped__(0) == tuple(targets.split())


def test_a_repeated_launch_still_checks_what_may_differ(card):
    kernel = wave_compile(WaveCompileOptions(dynamic_symbols=[M, N], target="sm_80"), scale)
    x, y, out = torch.randn(3, 4, 8)
    kernel(x, 2.0, out)
    kernel(y, 2.0, out)
    assert card.launches[-1][1] == [y.data_ptr(), out.data_ptr()] and out._version == 2
    kernel(out, 2.0, out)
    assert card.launches[-1][1][0] != out.data_ptr()  # an input that is written is copied first
    with pytest.raises(errors.ArgumentError, match="requires grad"):
        kernel(x, 2.0, out.clone().requires_grad_())


def test_with_a_gpu_in_sight_cpu_tensors_still_run_on_the_cpu(monkeypatch):
    monkeypatch.setattr(drivers, "visible_target", lambda: "gfx942")
    options = set_default_run_config(WaveCompileOptions(dynamic_symbols=[M, N, K]))
    a, b = torch.randn(2, 9, 9)
    for depth, word in ((32, "amdgpu.mfma"), (1024, "vector.load")):  # the second is too large
        kernel = wave_compile(options, gemm(constraints=gemm_tiling(k=depth)))
        assert word in kernel.asm and ("gpu." in kernel.asm) == (depth == 32)
        close(run(kernel, a, b, shape=(9, 9)), a @ b.T)

"""Damage anywhere in a compiled file is refused, or changes nothing."""

import io
import random
import zipfile

import pytest
import torch
from helpers import N, adder, build, run, same
from sampling import SEED
from torch import nn

from wave_lang import aot
from wave_lang._cli.main import main
from wave_lang.errors import LoadError
from wave_lang.kernel.wave.compile import load_kernel
from wave_lang.runtime import Launchable


def flipped(data, bit):
    copy = bytearray(data)
    copy[bit // 8] ^= 1 << bit % 8
    return bytes(copy)


def bits_of(data, count):
    """Every bit that no checksum covers, and some of the others."""
    covered = set()
    for member in zipfile.ZipFile(io.BytesIO(data)).infolist():
        at = member.header_offset
        start = at + 30 + sum(int.from_bytes(data[at + i :][:2], "little") for i in (26, 28))
        covered.update(range(8 * start, 8 * (start + member.compress_size)))
    others = sorted(set(range(8 * len(data))) - covered)
    return others, random.Random(SEED).sample(sorted(covered), count)


@pytest.fixture(scope="module")
def linear():
    model, x = nn.Linear(64, 64), torch.randn(2, 64)
    return x, bytes(aot.export(model, args=(x,)).compile(None).map_memory())


def test_each_flipped_bit_of_a_vmfb_is_refused_or_harmless(linear):
    x, data = linear
    expected, (uncovered, covered) = aot.load(data)(x), bits_of(data, 300)
    for bit in covered:
        with pytest.raises(LoadError, match="checksum"):
            aot.load(flipped(data, bit))
    for bit in uncovered:
        try:
            loaded = aot.load(flipped(data, bit))
        except LoadError:
            continue
        assert loaded(x).equal(expected), bit


def test_a_vmfb_whose_parts_have_moved_is_refused(linear):
    data, repacked = linear[1], io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(repacked, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name))
    cut = data[:9000] + data[9064:]
    for changed in (repacked.getvalue(), cut, data + data, bytes(64) + data, data[:-1], b""):
        with pytest.raises(LoadError, match="damaged"):
            aot.load(changed)


def test_every_reader_of_a_vmfb_checks_it(linear, tmp_path, capsys):
    x, data = linear
    (path := tmp_path / "model.vmfb").write_bytes(flipped(data, 4 * len(data)))
    for command in ("inspect", "bench"):
        assert main([command, str(path)]) == 1
        assert "checksum" in capsys.readouterr().err
    source = (
        "func.func @main(%x: tensor<2x64xf32>) -> tensor<2x64xf32> { return %x: tensor<2x64xf32> }"
    )
    Launchable.jit_compile(source, entry_point="main", file_cache_dir=tmp_path / "cache")(x)
    (cached,) = (tmp_path / "cache").glob("*.vmfb")
    cached.write_bytes(flipped(cached.read_bytes(), 4000))
    with pytest.raises(LoadError, match="checksum"):
        Launchable.from_file_cache_only(tmp_path / "cache", entry_point="main")(x)


def test_each_flipped_bit_of_a_saved_kernel_is_refused_or_harmless(tmp_path):
    x, path = torch.randn(5), tmp_path / "add.kernel"
    build(adder((N,)), subs={N: 5}).save(path)
    data = path.read_bytes()
    uncovered, covered = bits_of(data, 100)
    for bit in (*uncovered, *covered):
        path.write_bytes(flipped(data, bit))
        try:
            kernel = load_kernel(path)
        except LoadError:
            continue
        same(run(kernel, x, x, shape=5), x + x)

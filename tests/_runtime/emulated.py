"""Runs Arm's plans under qemu, on the launcher's own code."""

import fcntl
import struct
import subprocess
from dataclasses import astuple
from pathlib import Path

import torch
from helpers import ROOT

from wave_lang._runtime import vmfb
from wave_lang._runtime.arrays import bytes_of
from wave_lang._runtime.contents import contents_of, translated
from wave_lang._runtime.plan import STORED_SCOPE
from wave_lang._runtime.stored_weights import weights_for


def built_walker(folder):
    """Test processes share it."""
    sources = [Path(__file__).with_name("walk_plan.cpp"), *sorted((ROOT / "csrc").glob("*.cpp"))]
    program = folder / "walker"
    with open(folder / "walker.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not program.exists():
            flags = ["-std=c++17", "-fwrapv", "-pthread", f"-I{ROOT / 'csrc'}", "-o", program]
            subprocess.run(["aarch64-linux-gnu-g++", *flags, *sources, "-ldl"], check=True)
    return program


def _encoded(value):
    """A list has its length first, and a tuple has not."""
    if isinstance(value, list | tuple):
        return _encoded(len(value)) * isinstance(value, list) + b"".join(map(_encoded, value))
    if isinstance(value, torch.Tensor):
        return _encoded((bytes_of(value).data, list(value.shape)))
    if isinstance(value, int | float):
        return struct.pack("<q" if isinstance(value, int) else "<d", value)
    data = value.encode() if isinstance(value, str) else bytes(value)
    return _encoded(len(data)) + data


class OnArm:
    """A VMFB: a model's, by its plan for Arm, or a kernel's, by its bytecode."""

    def __init__(self, walker, path, is_model=True, rank=0):
        image, weights = vmfb.read(path, "it"), {}
        if is_model:
            plan = [x for x in contents_of(image, "it").plans if x.cpu == "aarch64"][rank]
            segments, weights = list(map(image.bytes_at, plan.segments)), weights_for(plan, image)
        else:
            plan, segments = translated(image, "it")
        self.walker, self.exports = walker, plan.exports
        self.plan = _encoded(
            (
                plan.steps,
                segments[plan.code].cast("i").tolist(),
                list(map(astuple, plan.functions)),
                [plan.initializer],
                (plan.global_bytes, plan.global_references),
                segments,
                [(STORED_SCOPE, key, data) for key, data in weights.items()],
                list(plan.kernels.items()),
            )
        )

    def run(self, calls, like):
        """Each call is a function's name and its arguments. `like` has a tensor for each result."""
        job = self.plan + b"".join(_encoded((self.exports[name], *args)) for name, *args in calls)
        command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", self.walker]
        done = subprocess.run(command, input=job, capture_output=True, timeout=200)
        assert done.returncode == 0, done.stderr
        found, rest = [torch.empty(x.shape, dtype=x.dtype) for x in like], done.stdout
        for x in found:
            assert struct.unpack_from("<q", rest) == (x.nbytes,)
            bytes_of(x).data[:], rest = rest[8 : 8 + x.nbytes], rest[8 + x.nbytes :]
        assert not rest
        return found

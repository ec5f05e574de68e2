"""Runs AMD's machine code in tinygrad's emulator, and compares with the interpreter.

It takes the library's kernels and generated ones. A kernel with an instruction that the emulator
lacks is counted apart. Any wrong result fails the check. The emulator needs `clang`.
"""

import argparse
import ctypes
import random
import re
import struct
import sys
import warnings
from collections import Counter
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from unittest import mock

import amd_instructions
import torch

from wave_lang._codegen.gpu import assembly, launch
from wave_lang._codegen.gpu.simulator import grid
from wave_lang.errors import ConstraintError

TESTS = Path(__file__).parents[1] / "tests"
sys.path += [str(TESTS), str(TESTS / "_codegen")]
import differential  # noqa: E402
import gpu_cases  # noqa: E402
import test_generated  # noqa: E402
import test_generated_products  # noqa: E402
from template_cases import CASES, OURS, Library  # noqa: E402

ARCHITECTURES = {"gfx1100": "rdna3", "gfx1201": "rdna4", "gfx950": "cdna"}
# The emulator has these, but not as AMD's manuals define them.
_MISMODELLED = re.compile(r"v_mfma_\w+_32x32x\w+")
# The first scalar registers, in order: the descriptor's bit that asks for each, and its words.
_USER_REGISTERS = {"segment": 4, "dispatch": 2, "queue": 2, "arguments": 2, "id": 2, "scratch": 2}


class NotEmulated(Exception):
    pass


@cache
def emulator():
    from test.mockgpu.amd import emu

    amd_instructions.add_to(emu)
    return emu


def emulate(binary, text, tensors, written, constants, shape, waits, maps):
    from tinygrad.runtime.support.elf import elf_loader

    if waits:
        raise NotEmulated("workgroups that wait for each other")
    binary = assembly.assembled(binary)
    if found := _MISMODELLED.search(binary.isa):
        raise NotEmulated(found[0])
    image, sections, _ = elf_loader(binary.image)
    code = ctypes.create_string_buffer(bytes(image), len(image) + 256)
    at = next(x.header.sh_addr for x in sections if x.name == ".rodata")
    shared, private, size, entry, rsrc2, wanted = struct.unpack_from("III4xq28xIH", image, at)
    if private:
        raise NotEmulated("spills, for which the emulator's waves share one buffer")
    pointers = [x.data_ptr() for x in tensors.values()]
    given = struct.pack(f"{len(pointers)}Q{len(constants)}I", *pointers, *constants)
    arguments = ctypes.create_string_buffer(given, max(size, len(given)) + 64)
    address, registers = ctypes.addressof(arguments), []
    for bit, (name, count) in enumerate(_USER_REGISTERS.items()):
        own = [address & 0xFFFFFFFF, address >> 32] if name == "arguments" else [0] * count
        registers += own * (wanted >> bit & 1)
    rsrc2 |= -(-shared // 512) << 15
    sizes = shape[0], 1, 1, binary.threads, 1, 1
    start, arch = ctypes.addressof(code) + at + entry, ARCHITECTURES[binary.target]
    try:
        emulator().run_asm(start, len(image), *sizes, address, rsrc2, private, arch, registers)
    except Exception as error:
        raise NotEmulated(re.sub(r"\(.*", "", str(error), flags=re.DOTALL)[-90:]) from None


def generated(module, seed, target):
    rng = random.Random(seed)
    differential.compare(target, module.problem(seed, rng), rng, **differential.gpu_options(rng))


def checks_for(target, seeds):
    checks = {
        name: partial(case, Library(OURS, target))
        for name, case in (CASES | gpu_cases.CASES).items()
    }
    for module in (test_generated, test_generated_products):
        for seed in range(seeds):
            checks[f"{module.__name__} {seed}"] = partial(generated, module, seed, target)
    return checks


def outcome(target, seeds, name):
    run, check = launch.Variant.run, checks_for(target, seeds)[name]

    def emulated(variant, *arguments):
        with mock.patch.object(grid, "simulate", partial(emulate, variant.binary)):
            return run(variant, *arguments)

    torch.manual_seed(0)
    try:
        with mock.patch.object(launch.Variant, "run", emulated):
            check()
    except NotEmulated as reason:
        return "not emulated", str(reason)
    except ConstraintError as error:
        return "too large", error.problem
    except AssertionError as error:
        return "WRONG", " ".join(str(error).split())[:200]
    return "right", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", help="of tinygrad")
    parser.add_argument("--targets", nargs="+", choices=ARCHITECTURES, default=ARCHITECTURES)
    parser.add_argument("--seeds", type=int, default=10, help="for each generator")
    parser.add_argument("--only", default="", help="the cases that have this in their names")
    args = parser.parse_args()
    sys.path.insert(0, args.checkout)
    warnings.filterwarnings("ignore", ".*outside its shape")
    counts, worker = Counter(), ProcessPoolExecutor(1)
    for target in args.targets:
        for name in (x for x in checks_for(target, args.seeds) if re.search(args.only, x)):
            try:
                verdict, reason = worker.submit(outcome, target, args.seeds, name).result()
            except BrokenExecutor:
                verdict, reason, worker = "CRASHED", "", ProcessPoolExecutor(1)
            counts[target, verdict] += 1
            print(target, name, verdict, reason, sep=" | ", flush=True)
    for (target, verdict), count in counts.items():
        print(f"{target}: {count} {verdict}")
    return any(verdict.isupper() for _, verdict in counts)


if __name__ == "__main__":
    sys.exit(main())

"""Checks the PTX interpreter against ZLUDA's tests, whose expected values come from NVIDIA's cards.

Usage: python release/ptx_suite.py CHECKOUT_OF_ZLUDA. A test that uses what our kernels never do is
refused by the interpreter, and is listed apart. Any wrong value fails the check.
"""

import re
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

from wave_lang._codegen.gpu.simulator.grid import Shape, simulate_ptx
from wave_lang.errors import CompileError, SimulationError

_TYPE = r"[iuf](?:8|16|32|64)"
_TEST = re.compile(r"^test_ptx(_warp|_with_32)?!\(\s*(\w+),(.*?)\);", re.DOTALL | re.MULTILINE)
_SHARED_BYTES, _WARP_TEST_THREADS, _SLACK = 1024, 64, 4096


def dtype_of(name):
    return np.dtype(f"{name[0]}{int(name[1:]) // 8}")


def number(text, dtype):
    """Of a literal of Rust's, or of one of its few spellings of special values."""
    if found := re.fullmatch(r"f\d+::from_(bits|f32)\((.*)\)", text):
        own = dtype if found[1] == "f32" else np.dtype(f"u{dtype.itemsize}")
        return np.array(number(found[2], own), own).view(dtype)
    if found := re.fullmatch(rf"(?:std::)?{_TYPE}::(\w+)(\(\))?", text):
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        special = {"nan": np.nan, "inf": np.inf, "neg": -np.inf, "max": limits.max}
        return (special | {"min": limits.min})[found[1][:3].lower()]
    suffix = r"[iu]\d+$" if "0x" in text else rf"{_TYPE}$"
    digits = re.sub(suffix, "", text).replace("_", "")
    return float(digits) if dtype.kind == "f" else int(digits, 0 if digits[1:2].isalpha() else 10)


def array(text):
    items = re.sub(r"\s", "", text).rstrip(",")
    items, _, count = items.partition(";")
    names = re.findall(rf"({_TYPE})(?=::|,|$)", items)
    dtype = dtype_of(min(names, key=lambda x: x[0] == "f" and "0x" in items, default="i32"))
    return np.array([number(x, dtype) for x in items.split(",")] * int(count or 1), dtype)


def outcome(source, values, threads):
    try:
        *inputs, expected = map(array, re.findall(r"\[(.*?)\]", values, re.DOTALL))
    except (KeyError, ValueError, OverflowError):
        return "has values that are computed in Rust", ""
    # Some tests count on the room that an allocation on a card has after its end.
    arrays = (np.pad(x.view("u1"), (0, _SLACK)) for x in (*inputs, np.zeros_like(expected)))
    tensors = {f"tensor {i}": torch.tensor(x) for i, x in enumerate(arrays)}
    found = [*tensors.values()][-1].numpy()[: expected.nbytes].view(expected.dtype)
    try:
        simulate_ptx(
            source, tensors, list(tensors), [], Shape((1, 1, 1), (threads, 1, 1), _SHARED_BYTES)
        )
    except SimulationError as error:
        return "breaks a rule", error.problem
    except CompileError as error:
        return "is refused", error.problem
    if np.array_equal(found, expected, equal_nan=True):
        return "agrees", ""
    # The manual bounds the error of these, and fixes no bits.
    if ".approx" in source and np.allclose(found, expected, rtol=2e-6, atol=2e-6):
        return "agrees within an approximation's error", ""
    return "IS WRONG", f"{found}, not {expected}"


def main(checkout):
    folder, results = Path(checkout, "ptx/src/test/spirv_run"), defaultdict(list)
    listing = re.sub(r"//.*", "", (folder / "mod.rs").read_text())
    for kind, name, values in _TEST.findall(listing):
        threads = _WARP_TEST_THREADS if kind == "_warp" else 1
        verdict, reason = outcome((folder / f"{name}.ptx").read_text(), values, threads)
        results[verdict].append(f"\n    {name}: {reason}" if reason else f" {name}")
    for verdict, names in results.items():
        print(f"{len(names)} {verdict}:{''.join(names)}")
    return "IS WRONG" in results or "agrees" not in results


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 2 else __doc__)

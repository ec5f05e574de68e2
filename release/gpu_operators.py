"""Exports PyTorch's OpInfo entries for an NVIDIA card, and runs their PTX on the mock driver.

The rules are those of `benchmarks/operators.py`. Any crash or wrong result fails the check.
"""

import argparse
import logging
import sys
import warnings
from collections import Counter
from functools import partialmethod
from pathlib import Path

import pytest
import torch

from wave_lang import aot

sys.path += [str(Path(__file__).parents[1] / name) for name in ("benchmarks", "tests")]
import mock_gpu
import operators


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--target", default="sm_80")
    parser.add_argument("--samples", type=int, default=3, help="at most this many of each entry's")
    parser.add_argument("--dynamic", action="store_true", help="every size that can be")
    parser.add_argument("--dtype", choices=operators.DTYPES, default="f32")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    patch, counts = pytest.MonkeyPatch(), Counter()
    gpu = mock_gpu.plug_in(patch, 120)
    for_target = partialmethod(aot.ExportOutput.compile, target=args.target, verify=False)
    patch.setattr(aot.ExportOutput, "compile", for_target)
    for name in args.names or operators.ENTRIES:
        if operators.DTYPES[args.dtype] in operators.ENTRIES[name].supported_dtypes("cpu"):
            gpu.errors.clear()
            found = operators.check(name, args.samples, operators.Mode(args.dtype, args.dynamic))
            counts[found["status"]] += 1
            print(name, found["status"], repr(found["detail"]), *gpu.errors[:1], flush=True)
    print(dict(counts))
    return bool(counts["crash"] or counts["wrong"])


if __name__ == "__main__":
    sys.exit(main())

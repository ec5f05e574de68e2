"""Which kernels of an exported f16 or bf16 model use matrix instructions, from their assembly."""

import argparse
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import models
import torch

from wave_lang import aot

MATRIX = re.compile(r"mma\.sync|wgmma\.mma_async|v_mfma|v_wmma")
PRODUCT = re.compile("linear|product|matmul|matvec|conv|attention")
ENTRY = re.compile(r"(?m)^(?:\.visible \.entry |\s*\.globl\s+(?=\S+\s*\n\s*\.p2align\s+8))([\w$]+)")


def kernels_of(name, dtype, target):
    """Each one's name and assembly."""
    case = getattr(models, name)()
    inputs = next(reversed(case.runs.values()))[0]
    inputs = [x.to(dtype).repeat(2, 1, 1, 1) if x.is_floating_point() else x for x in inputs]
    exported = aot.export(case.model.to(dtype), args=tuple(inputs))
    with tempfile.TemporaryDirectory() as folder:
        exported.session.set_flags(f"--iree-hal-dump-executable-files-to={folder}")
        exported.compile(None, target=target, verify=False)
        for path in (x for x in Path(folder).iterdir() if x.suffix in (".ptx", ".rocmasm")):
            parts = ENTRY.split(path.read_text())
            yield from zip(parts[1::2], parts[2::2], strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["minilm", "resnet50", "smollm2"])
    parser.add_argument("--targets", nargs="+", default=["sm_80", "gfx942"])
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="float16")
    args, missed = parser.parse_args(), 0
    for name in args.models:
        for target in args.targets:
            found = Counter(
                (kind[0], bool(MATRIX.search(code)))
                for symbol, code in kernels_of(name, getattr(torch, args.dtype), target)
                if (kind := PRODUCT.search(symbol))
            )
            kinds = dict.fromkeys(kind for kind, _ in sorted(found))
            counts = (f"{x} {found[x, True]} of {found[x, True] + found[x, False]}" for x in kinds)
            print(name, args.dtype, f"{target}:", ", ".join(counts), flush=True)
            missed += not found or sum(found[x, False] for x in kinds)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()

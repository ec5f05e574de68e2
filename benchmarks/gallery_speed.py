"""Checks each kernel of examples/kernels against PyTorch, then times both in the same run.

Usage: python benchmarks/gallery_speed.py [kernel ...]
"""

import importlib
import sys
from pathlib import Path

from timing import main, race, report

sys.path.append(str(Path(__file__).parent.parent / "examples" / "kernels"))
gallery = importlib.import_module("gallery")

GOALS = {
    "adamw": 1.1,
    "attention": 0.8,
    "depthwise": 1.2,
    "matmul": 0.9,
    "moe": 1.1,
    "rms_norm": 1.2,
    "rope": 1.2,
    "selective_scan": 3.0,
    "sort": 1.2,
    "swiglu": 1.2,
    "top_k": 1.2,
}


def suite_of(name):
    def suite():
        for case in importlib.import_module(name).cases():
            gallery.check(case)
            report(case.name, *race([case.ours, case.peer], rounds=9), GOALS.get(name, 1.0))

    suite.__name__ = name
    return suite


if __name__ == "__main__":
    main(__doc__, map(suite_of, gallery.NAMES))

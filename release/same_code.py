"""Shows that a refactoring leaves the generated code as it was.

Run it before the change, which fills FOLDER, and again afterwards, which compares with that. It
covers the MLIR of each library kernel for each target, and the machine code of a few small models.
"""

import argparse
import copy
import difflib
import hashlib
import re
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

from wave_lang import aot
from wave_lang.errors import WaveError
from wave_lang.kernel.wave.compile import wave_compile
from wave_lang.kernel.wave.scheduling.schedule import SchedulingType

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers import GPUS
from template_cases import CASES, OURS, Library

CPUS = ["x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64"]
TARGETS = [*CPUS, *GPUS, "vulkan"]
WITHOUT_PATHS = ["--iree-hal-executable-debug-level=0", "--iree-llvmcpu-debug-symbols=false"]


def choice_of(target):
    return {"target": "cpu", "target_cpu": target} if target in CPUS else {"target": target}


class Recorder(Library):
    """Keeps each kernel that a case compiles."""

    def __init__(self):
        super().__init__(OURS, "interpreter")
        self.kernels = []

    def compile(self, options, kernel, schedule=None):
        self.kernels.append((copy.copy(options), kernel, schedule))
        return super().compile(options, kernel)


def kernel_code(name, targets):
    CASES[name](recorder := Recorder())
    for number, (options, kernel, schedule) in enumerate(recorder.kernels):
        options.compile_to_mlir = True
        if schedule is None:
            options.schedule = list(SchedulingType)[(len(name) + number) % 5]
        for target in targets:
            vars(options).update({"target_cpu": None} | choice_of(target))
            try:
                text = wave_compile(options, kernel, schedule).asm
            except WaveError as error:
                text = error.problem
            yield f"{name} {number} {target}", re.sub(r"[^ \"]+\.py:\d+", "LINE", text)


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys, self.rows = nn.Linear(16, 16), nn.Buffer(torch.zeros(64, 16))

    def forward(self, x):
        self.rows.index_copy_(0, x.argmax(1), self.keys(x))
        return self.rows.cumsum(0).sort().values


def models():
    image = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
    return {
        "model of text": (nn.TransformerEncoderLayer(32, 2, 64), torch.ones(9, 2, 32)),
        "model of images": (image, torch.ones(2, 3, 12, 12)),
        "model with state": (Cache(), torch.ones(3, 16)),
    }


def model_code(_, targets):
    """Always of all, as their kernels are numbered from one count."""
    for name, (model, x) in models().items():
        shapes = ({0: torch.export.Dim.AUTO},)
        yield from machine_code(
            name, aot.export(model.eval(), args=(x,), dynamic_shapes=shapes), targets
        )


def machine_code(name, exported, targets):
    for target in (x for x in targets if x in ("x86-64-v3", "gfx942", "sm_90")):
        with tempfile.TemporaryDirectory() as folder:
            dump = f"--iree-hal-dump-executable-binaries-to={folder}"
            exported.session.set_flags(dump, *WITHOUT_PATHS)
            exported.compile(None, verify=False, **choice_of(target))
            digests = (hashlib.sha256(x.read_bytes()).hexdigest() for x in Path(folder).iterdir())
            yield f"{name} {target}", "\n".join(sorted(digests))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--only", nargs="+", default=[""], help="words in the names of cases")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    counts = dict.fromkeys(["recorded", "the same", "changed"], 0)
    for name in (
        x for x in [*CASES, "model of each kind"] if any(word in x for word in options.only)
    ):
        torch.manual_seed(0)
        for label, text in (kernel_code if name in CASES else model_code)(name, options.targets):
            if not (path := options.folder / f"{label}.txt").exists():
                path.write_text(text)
                counts["recorded"] += 1
            elif (old := path.read_text()) == text:
                counts["the same"] += 1
            else:
                lines = difflib.unified_diff(old.splitlines(), text.splitlines(), label, "now", n=0)
                print(*list(lines)[:12], sep="\n")
                counts["changed"] += 1
    print(", ".join(f"{count} {word}" for word, count in counts.items()))
    sys.exit(bool(counts["changed"]))


if __name__ == "__main__":
    main()

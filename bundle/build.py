"""Packs the GPU tests and benchmarks into one file, for a machine that has a card and PyTorch.

Each test is a call of a library kernel, with the results that the interpreter gave for it here.
"""

import argparse
import copy
import json
import shutil
import sys
import tempfile
import zipapp
from pathlib import Path

import architectures
import torch

import wave_lang.kernel.lang as tkl
from wave_lang import aot
from wave_lang._codegen.gpu.hardware import GPUS
from wave_lang._library.gemms import Gemm, grouped_workgroups
from wave_lang.errors import ConstraintError
from wave_lang.kernel.wave import MMAType
from wave_lang.kernel.wave.compile import WaveCompileOptions, wave_compile
from wave_lang.kernel.wave.scheduling.schedule import SchedulingType
from wave_lang.kernel.wave.templates.attention_common import AttentionShape
from wave_lang.kernel.wave.templates.vanilla_attention import get_bhsd_attention_kernel

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))
import gpu_cases  # noqa: E402
import hopper_cases  # noqa: E402
from template_cases import CASES, OURS, Library  # noqa: E402

TARGETS = [
    *("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"),
    *("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_90a", "sm_100", "sm_120"),
]
MMA = MMAType.F32_16x16x16_F16
# Tiles, waves and copies of each shared tile. The first is the library's default.
GEMM_TILINGS = [
    ((64, 64, 32), (2, 2), None),
    ((128, 128, 32), (2, 2), 4),
    ((128, 128, 64), (2, 2), 2),
    ((128, 256, 64), (4, 2), None),
    ((128, 256, 64), (4, 2), 4),
]
ATTENTION_TILES = [(64, 64), (128, 64), (128, 128)]
HOPPER_CASES = {
    f"hopper {name}": case
    for name, (case, _) in (hopper_cases.CASES | hopper_cases.LIBRARY_CASES).items()
}


class Recorder(Library):
    """Saves each kernel that a case calls, with its arguments before and after."""

    def __init__(self, folder, targets):
        super().__init__(OURS, "interpreter")
        self.folder, self.targets, self.calls, self.case = folder, targets, [], ""
        self.kind = None
        """The schedule, if they are not to take turns."""

    def compile(self, options, kernel, schedule=None):
        interpreted = super().compile(copy.copy(options), kernel)

        def copies(arguments):
            return [x.clone() if isinstance(x, torch.Tensor) else x for x in arguments]

        def call(*arguments):
            stem, before = f"test{len(self.calls)}", copies(arguments)
            interpreted(*arguments)
            torch.save((before, copies(arguments)), self.folder / f"{stem}.pt")
            for target in self.targets:
                options.target, options.simulate = target, True
                options.use_global_to_shared = target == "gfx950"
                if schedule is None:
                    options.schedule = self.kind or list(SchedulingType)[len(self.calls) % 5]
                compiled = wave_compile(options, kernel, schedule)
                compiled(*copies(before))  # which adds the variant for these strides
                compiled.save(self.folder / f"{stem}.{target}")
            name = f"{self.case}, {options.schedule.name}"
            self.calls.append({"kind": "test", "name": name, "file": stem})

        return call


def timed_kernels():
    """The kind of work, its sizes, a label, the kernel and its options."""
    for size in (4096, 256, 1024, 8192):
        for tiles, waves, copies in GEMM_TILINGS:
            form = Gemm(
                [size] * 3, MMA, tiles, waves, output_dtype=tkl.f16, more=grouped_workgroups(8)
            )
            options = {"subs": form.subs(), "multi_buffer_count": copies}
            yield (
                "gemm",
                [size] * 3,
                f"{tiles} x{copies}" if copies else f"{tiles}",
                form.kernel(),
                options,
            )
    for heads, tokens, depth in ((2, 256, 64), (8, 1024, 64), (32, 4096, 64), (32, 4096, 128)):
        for queries, keys in ATTENTION_TILES:
            shape = AttentionShape(
                heads, heads, depth, depth, 1, query_seq_len=tokens, kv_seq_len=tokens
            )
            kernel, subs, _ = get_bhsd_attention_kernel(shape, (MMA, MMA), False)
            subs |= {tkl.sym.BLOCK_M: queries, tkl.sym.BLOCK_K2: keys, tkl.sym.BLOCK_N: depth}
            yield "attention", [1, heads, tokens, depth], f"{queries, keys}", kernel, {"subs": subs}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "wave-gpu.pyz")
    parser.add_argument("--targets", nargs="+", choices=GPUS, default=TARGETS)
    parser.add_argument(
        "--only",
        nargs="+",
        default=[""],
        help="the tests, models and kernels that have any of these in their names",
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (data := folder / "data").mkdir()
        recorder = Recorder(data, args.targets)
        cases = CASES | ({} if "vulkan" in args.targets else gpu_cases.CASES)
        cases |= HOPPER_CASES if "sm_90a" in args.targets else {}
        for recorder.case in (case for case in cases if any(word in case for word in args.only)):
            print(recorder.case, flush=True)
            torch.manual_seed(0)
            recorder.targets = ["sm_90a"] if recorder.case in HOPPER_CASES else args.targets
            for kind in [None, *[SchedulingType.PREFETCH] * (recorder.case in HOPPER_CASES)]:
                recorder.kind = kind
                cases[recorder.case](recorder)
        jobs, cards = recorder.calls, [x for x in args.targets if x != "vulkan"]
        for model in (x for x in architectures.MODELS if any(word in x for word in args.only)):
            print(model, flush=True)
            save_model(model, cards, data / model)
            jobs.append({"kind": "model", "name": model, "file": model})
        for kind, sizes, label, kernel, options in timed_kernels():
            if any(word in f"{kind} {sizes}" for word in args.only):
                print(title := f"{kind} {sizes} {label}", flush=True)
                stem = f"kernel{len(jobs)}"
                for target in args.targets if max(sizes) <= 256 else cards:
                    save_timed(kernel, options, target, data / f"{stem}.{target}")
                job = {"kind": "kernel", "name": title, "file": stem}
                jobs.append(job | {"kernel": kind, "sizes": sizes})
        (data / "index.json").write_text(json.dumps(jobs))
        shutil.copytree(
            ROOT / "wave_lang",
            folder / "wave_lang",
            ignore=shutil.ignore_patterns("*.so", "__pycache__"),
        )
        shutil.copy(architectures.__file__, folder)
        shutil.copy(Path(__file__).with_name("main.py"), folder / "__main__.py")
        args.output.parent.mkdir(parents=True, exist_ok=True)
        zipapp.create_archive(folder, args.output, compressed=True)
    print(f"{args.output}: {args.output.stat().st_size / 1e6:.1f} MB. Run it with python.")


def save_model(name, targets, stem):
    """Without its weights."""
    aot.externalize_module_parameters(model := architectures.seeded(name))
    for target in targets:
        exported = aot.export(model, args=model.example())
        exported.compile(stem.with_suffix(f".{target}"), target=target, verify=False)


def save_timed(kernel, options, target, path):
    """A tiling that the target has no room for is left out."""
    more = {"schedule": SchedulingType.PREFETCH, "use_global_to_shared": target == "gfx950"}
    try:
        wave_compile(WaveCompileOptions(target=target, **options, **more), kernel).save(path)
    except ConstraintError as error:
        print(f"  not for {target}: {error.problem}")


if __name__ == "__main__":
    main()

"""The GPU code that we generate, beside AMD's Wave's for the same kernels. It needs no GPU.

Wave 3.9.1 is installed in an environment of its own, and each compiler runs `--measure` in a fresh
process with its cache off.
"""

import argparse
import gc
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

PEER = [
    "torch==2.13.0",
    "wave-lang==3.9.1",
    "iree-base-compiler==3.9.0",
    "iree-base-runtime==3.9.0",
]
KERNELS = {
    "GEMM 4096³, tile 64x64x32": {
        "tiles": (64, 64, 32),
        "waves": (2, 2),
        "schedule": "NONE",
        "mfma": 8,
    },
    "GEMM, 128x256x64, PREFETCH": {
        "tiles": (128, 256, 64),
        "waves": (4, 2),
        "schedule": "PREFETCH",
        "mfma": 64,
    },
    "Attention 8x1024x64": {"schedule": "NONE", "mfma": 64},
}
COUNTED = {"mfma": "v_mfma", "ds_read": "ds_read", "ds_write": "ds_write"}
COUNTED |= {"global_load": "(?:global|buffer)_load", "barrier": "s_barrier"}


def compile_kernel(name, target, **more):
    """With whichever `wave_lang` is installed."""
    import wave_lang.kernel.lang as tkl
    from wave_lang.kernel.wave.compile import WaveCompileOptions, wave_compile
    from wave_lang.kernel.wave.constraints import MMAType
    from wave_lang.kernel.wave.scheduling.schedule import SchedulingType
    from wave_lang.kernel.wave.templates.attention_common import AttentionShape
    from wave_lang.kernel.wave.templates.gemm import get_gemm_kernel
    from wave_lang.kernel.wave.templates.vanilla_attention import get_vanilla_attention_kernel
    from wave_lang.kernel.wave.utils.general_utils import get_default_scheduling_params

    form, mma = KERNELS[name], MMAType.F32_16x16x16_F16
    if "tiles" in form:
        tiling = {"block_shape": form["tiles"], "waves_per_block": form["waves"]}
        kernel, subs, _ = get_gemm_kernel((4096,) * 3, False, mma, **tiling)
    else:
        shape = AttentionShape(8, 8, 64, 64, query_seq_len=1024, kv_seq_len=1024)
        kernel, subs, _ = get_vanilla_attention_kernel(shape, (mma, mma), False)
        subs |= {tkl.sym.BLOCK_M: 128, tkl.sym.BLOCK_N: 64, tkl.sym.BLOCK_K2: 64}
    subs |= get_default_scheduling_params()
    schedule = SchedulingType[form["schedule"]]
    options = WaveCompileOptions(
        subs=subs, target=target, schedule=schedule, canonicalize=True, **more
    )
    gc.collect()  # or the garbage of the imports is collected on the clock
    start = time.perf_counter()
    return wave_compile(options, kernel), time.perf_counter() - start


def loop_of(isa):
    """From the label of the last backward branch to that branch."""
    for branch in reversed(list(re.finditer(r"s_c?branch\w* (\.LBB\w+)", isa))):
        if (label := isa.find(f"\n{branch[1]}:")) < branch.start():
            return isa[label : branch.end()]
    raise ValueError("the kernel has no loop")


def measure(name):
    _, front = compile_kernel(name, "gfx942", compile_to_mlir=True)
    with tempfile.TemporaryDirectory() as folder:
        _, total = compile_kernel(name, "gfx942")
        compile_kernel(name, "gfx942", dump_intermediates=folder)
        isa = next(Path(folder).rglob("*.rocmasm")).read_text()
    keys = {"VGPRs": "vgpr_count", "spills": "vgpr_spill_count", "LDS": "group_segment_fixed_size"}
    keys["threads"] = "max_flat_workgroup_size"
    found = {label: int(re.search(rf"\.{key}:\s+(\d+)", isa)[1]) for label, key in keys.items()}
    # Waves on each of a gfx942's SIMDs, which has 512 registers and a quarter of 64 KiB of LDS.
    waves = found.pop("threads") // 64
    groups = min(
        min(512 // (-(-found["VGPRs"] // 8) * 8), 8) * 4 // waves, (64 << 10) // found["LDS"]
    )
    found["occupancy"] = groups * waves / 4
    counts = {label: len(re.findall(rf"\t{x}", loop_of(isa))) for label, x in COUNTED.items()}
    steps = counts["mfma"] / KERNELS[name]["mfma"]  # LLVM may have unrolled the loop
    found |= {label: count / steps for label, count in counts.items()}
    return {"front s": front, "total s": total, **found}


def measured_by(python, name, rounds):
    env = {**os.environ, "WAVE_CACHE_ON": "0"}
    command = [python, "-I", __file__, "--measure", name]
    runs = (subprocess.check_output(command, env=env, text=True) for _ in range(rounds))
    results = [json.loads(output.splitlines()[-1]) for output in runs]
    return {key: statistics.median(result[key] for result in results) for key in results[0]}


def peer_in(folder):
    python = folder / "bin" / "python"
    if not (folder / "installed").exists():
        print(f"Installing Wave in {folder} ...", file=sys.stderr)
        venv.create(folder, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEER], check=True)
        (folder / "installed").touch()
    return python


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, default=Path(__file__).parents[1] / "build" / "wave")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", choices=KERNELS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(args.measure)))
        return
    pythons = {"Wave": peer_in(args.peer), "ours": sys.executable}
    for name in KERNELS:
        results = {who: measured_by(python, name, args.rounds) for who, python in pythons.items()}
        print(f"\n{name:<28}" + "".join(f"{key:>12}" for key in results["ours"]))
        for who, result in results.items():
            print(
                f"  {who + ', gfx942':<26}"
                + "".join(f"{x:>12.5g}" for x in (round(x, 2) for x in result.values()))
            )
        print(
            f"  front end: {results['Wave']['front s'] / results['ours']['front s']:.1f}x as fast"
        )
        for target in ("gfx950", "gfx1201", "sm_80", "sm_90", "sm_90a"):
            report = compile_kernel(name, target)[0].report()
            used = f"{report.registers} registers, {report.spills} spills"
            conflicts = max(report.bank_conflicts.values(), default=1)
            print(f"  {target}: {used}, {report.shared_bytes} bytes, conflicts {conflicts:.2f}")


if __name__ == "__main__":
    main()

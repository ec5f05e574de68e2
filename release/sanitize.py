"""Runs the tests of calls, and a server's stress, with launchers that are built for the sanitizers.

Arguments are passed to pytest, in place of the usual files.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TESTS = ["_jit/test_calls", "_jit/test_saved", "_ir/test_index", "_runtime/test_plans"]
TESTS += ["_export/test_state", *(f"_language/test_{x}" for x in ("limits", "memory", "while"))]
EXPORT = "import served, sys; [served.export(x, i == 1) for i, x in enumerate(sys.argv[1:])]"
SECONDS = "20"


def runtime(name: str) -> str:
    return subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()


def sanitized(copy: Path, sanitizers: str, library: str) -> dict[str, str]:
    """Builds the launcher in a copy of the sources, and gives the environment that runs it."""
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "_native*.so"))
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
    flags = {**os.environ, "CXXFLAGS": f"-g -fsanitize={sanitizers} -fno-sanitize-recover=all"}
    subprocess.run([*install, built := copy.with_suffix(".built"), copy], env=flags, check=True)
    (launcher,) = built.rglob("_native*.so")
    assert f"__{library}_".encode() in launcher.read_bytes()
    shutil.copy(launcher, copy / "wave_lang/_runtime")
    return {
        **os.environ,
        "PYTHONPATH": str(copy),
        "PYTHONMALLOC": "malloc",
        "OPENBLAS_NUM_THREADS": "1",
        "LD_PRELOAD": f"{runtime(f'lib{library}.so')} {runtime('libstdc++.so')}",
        # Python leaks at exit, and IREE's compiler, a child, is not under test.
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0:malloc_context_size=0",
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, served = Path(name), ROOT / "tests/_runtime"
        files = [folder / "pure.vmfb", folder / "stateful.vmfb"]
        subprocess.run([sys.executable, "-c", EXPORT, *files], cwd=served, check=True)
        stress = [sys.executable, served / "served.py", *files, "--seconds", SECONDS]

        environment = sanitized(copy := folder / "address", "address,undefined", "asan")
        tests = sys.argv[1:] or [f"tests/{x}.py" for x in TESTS]
        pytest = [sys.executable, "-m", "pytest", "--quiet", "--capture=sys", *tests]
        for command in (pytest, stress, [*stress, "--torch"]):
            subprocess.run(command, cwd=copy, env=environment, check=True)

        # ThreadSanitizer cannot follow a fork or OpenMP, and needs addresses that are not random.
        environment = sanitized(copy := folder / "thread", "thread", "tsan")
        # glibc frees the storage of a thread that has ended under a lock that it cannot see.
        (known := folder / "suppressions").write_text("race:_dl_deallocate_tls\n")
        environment["TSAN_OPTIONS"] = f"halt_on_error=1:suppressions={known}"
        preload = f"LD_PRELOAD={environment.pop('LD_PRELOAD')}"
        command = ["setarch", "--addr-no-randomize", "env", preload, *stress, "--no-forks"]
        subprocess.run(command, cwd=copy, env=environment, check=True)


if __name__ == "__main__":
    main()

"""Runs the tests of calls with a launcher that is built for AddressSanitizer and UBSan.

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
TESTS = ["_jit/test_calls", "_jit/test_saved", "_ir/test_index"]
TESTS += [f"_language/test_{x}" for x in ("limits", "memory", "while")]
FLAGS = "-g -fsanitize=address,undefined -fno-sanitize-recover=all"


def runtime(name: str) -> str:
    return subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        copy = Path(name, "source")
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "_native*.so"))
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
        flags = {**os.environ, "CXXFLAGS": FLAGS}
        subprocess.run([*install, Path(name, "built"), copy], env=flags, check=True)
        (launcher,) = Path(name, "built").rglob("_native*.so")
        assert b"__asan_report" in launcher.read_bytes()
        shutil.copy(launcher, copy / "wave_lang/_runtime")
        environment = {
            **os.environ,
            "PYTHONPATH": str(copy),
            "PYTHONMALLOC": "malloc",
            "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
            # Python leaks at exit, and IREE's compiler, a child, is not under test.
            "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0:malloc_context_size=0",
        }
        command = [sys.executable, "-m", "pytest", "--quiet", "--capture=sys"]
        tests = sys.argv[1:] or [f"tests/{x}.py" for x in TESTS]
        return subprocess.call([*command, *tests], cwd=copy, env=environment)


if __name__ == "__main__":
    sys.exit(main())

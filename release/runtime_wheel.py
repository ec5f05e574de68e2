"""Builds the small wheel, which holds only what loads and runs compiled files."""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = [
    *("CMakeLists.txt", "LICENSE", "README.md", "setup.py", "csrc/**/*.*"),
    *("wave_lang/*.py", "wave_lang/py.typed", "wave_lang/_runtime/**/*.py", "wave_lang/**/*.pyi"),
    *(f"wave_lang/{x}/__init__.py" for x in ("aot", "kernel", "kernel/wave", "support")),
    *("wave_lang/_cli/*.py", "wave_lang/kernel/wave/compile.py", "wave_lang/support/logging.py"),
]


def gather(folder: Path) -> None:
    """Makes it a project that pip can build."""
    for source in (x for pattern in SOURCES for x in ROOT.glob(pattern)):
        (copy := folder / source.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy)
    shutil.copy(ROOT / "release/runtime/pyproject.toml", folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "dist", help="default: dist")
    output = parser.parse_args().output.resolve()
    with tempfile.TemporaryDirectory() as folder:
        gather(Path(folder))
        command = ["pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", str(output), folder]
        subprocess.run([sys.executable, "-m", *command], check=True)
    print(*output.glob("wave_lang_portable_runtime-*.whl"), sep="\n")


if __name__ == "__main__":
    main()

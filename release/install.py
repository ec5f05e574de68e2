"""Installs the last commit as a wheel, an sdist and a git URL, and runs the main job with each.

It uses the oldest dependencies that pyproject.toml allows, or the newest, or each in turn. Then it
installs the small wheel in an empty environment, and runs the job's model there.
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
VERSIONS = """
import importlib.metadata, sys, wave_lang
assert wave_lang.__file__.startswith(sys.prefix), wave_lang.__file__
versions = (f"{name} {importlib.metadata.version(name)}" for name in sys.argv[1:])
print("Python", sys.version.split()[0], *versions)
"""
SERVER = """
import importlib.util, numpy
from wave_lang import aot
assert not any(map(importlib.util.find_spec, ["torch", "sympy", "iree.compiler"]))
ids = numpy.array([[101, 7592, 2088, 102]])
numpy.savez("inputs.npz", input_ids=ids, attention_mask=numpy.ones_like(ids))
numpy.save("served.npy", aot.load("minilm.vmfb")(ids, numpy.ones_like(ids)))
"""
AGREEMENT = """
import numpy, semantic_search as job, torch
model = job.Embedder(job.load(job.transformers.AutoModel).eval(), job.torch_masked_mean)
expected = model(*map(torch.from_numpy, numpy.load("inputs.npz").values())).detach().numpy()
difference = max(abs(numpy.load(x) - expected).max() for x in ("served.npy", "command.npy"))
assert difference < 1e-4
print(f"Largest difference from PyTorch: {difference:.1e}")
"""
FLOORS = dict(re.match(r"([\w-]+)>=([\d.]+)", x).groups() for x in PROJECT["dependencies"])


def run(*command: object, cwd: Path) -> str:
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    environment["WAVE_CACHE_ON"] = "0"
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\nThis failed: {' '.join(done.args)}")
    return done.stdout


def check(python: str, pins: list[str], folder: Path) -> None:
    def own(*command: object) -> str:
        return run(folder / "venv/bin" / str(command[0]), *command[1:], cwd=folder)

    clone, dist = folder / "clone", folder / "dist"
    for old in (clone, dist):
        shutil.rmtree(old, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    run("git", "clone", ROOT, clone, cwd=folder)
    run(python, "-m", "venv", "venv", cwd=folder)
    own("pip", "install", "build")
    own("python", "-m", "build", "--outdir", dist, clone)
    job = shutil.copy(clone / "examples/semantic_search.py", folder)
    sources = {
        "wheel": next(dist.glob("*.whl")).as_uri(),
        "sdist": next(dist.glob("*.tar.gz")).as_uri(),
        "git": f"git+file://localhost{clone}",  # an old pip needs the host
    }
    for form, url in sources.items():
        own("pip", "uninstall", "--yes", PROJECT["name"])
        own("pip", "install", f"{PROJECT['name']}[examples] @ {url}", *pins)
        own("wave-lang", "--help")
        output = own("python", job)
        if not re.search(r"^ +0\.\d+  Tiling a loop", output, re.MULTILINE):
            sys.exit(f"{output}\nThe job did not rank the sentences.")
        own("wave-lang", "inspect", "minilm.vmfb")
        print(f"{form}: {own('python', '-c', VERSIONS, *FLOORS).strip()}")
        print(" ", re.search("Largest difference.*", output)[0], flush=True)
    check_runtime(python, clone, folder)
    print(" ", own("python", "-c", AGREEMENT).strip(), flush=True)


def check_runtime(python: str, clone: Path, folder: Path) -> None:
    """`folder` has `minilm.vmfb`, and gets its results."""
    tools, dist = folder / "server/bin", folder / "dist"
    run(python, "-m", "venv", "--clear", "server", cwd=folder)
    run(tools / "python", clone / "release/runtime_wheel.py", "--output", dist, cwd=folder)
    (wheel,) = dist.glob("*_runtime-*.whl")
    run(tools / "pip", "install", wheel, cwd=folder)
    run(tools / "python", "-c", SERVER, cwd=folder)
    run(tools / "wave-lang", "run", "minilm.vmfb", "inputs.npz", "-o", "command.npy", cwd=folder)
    print(f"the small wheel: {wheel.stat().st_size / 1e6:.1f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--oldest", metavar="PYTHON", help="with the oldest dependencies")
    parser.add_argument("--newest", metavar="PYTHON", help="with the newest")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the environments")
    args = parser.parse_args()
    if not (args.oldest or args.newest):
        parser.error("give --oldest, --newest or both")
    pins = {"oldest": [f"{name}=={floor}" for name, floor in FLOORS.items()], "newest": []}
    for end in pins:
        if given := getattr(args, end):
            python = shutil.which(given) or parser.error(f"there is no {given}")
            with tempfile.TemporaryDirectory() as folder:
                check(os.path.abspath(python), pins[end], Path(args.keep or folder, end).resolve())


if __name__ == "__main__":
    main()

"""Wave's own templates, from its wheel and unchanged, on this compiler."""

import ast
import importlib
import inspect
import subprocess
import sys
import types
import zipfile

import pytest
from template_cases import CASES, Library

OURS = "wave_lang.kernel.wave.templates"
THEIRS = "wave_lang.kernel.wave.templates_of_wave"  # a sibling, for their relative imports


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("wheel")
    wheel = ["wave-lang==3.9.1", "--no-deps", "--only-binary=:all:", "--python-version=3.11"]
    command = [sys.executable, "-m", "pip", "download", "-q", "-d", root, *wheel]
    subprocess.run([*command, "--platform=manylinux_2_28_x86_64"], check=True)
    inner = OURS.replace(".", "/")
    with zipfile.ZipFile(next(root.glob("*.whl"))) as archive:
        archive.extractall(root, [name for name in archive.namelist() if name.startswith(inner)])
    package = sys.modules[THEIRS] = types.ModuleType(THEIRS)
    package.__path__ = [str(root / inner)]
    return root / inner


def public_definitions(folder):
    for path in sorted(folder.glob("*.py")):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
                yield path.stem, node.name


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(4)
def test_their_template(name, folder):
    CASES[name](Library(THEIRS, is_ours=False))


def test_the_cases_cover_all_25_factories(folder):
    names = {f"{module}.{name}" for module, name in public_definitions(folder)}
    factories = {name for name in names if not name.endswith(("Shape", "shapes"))}
    assert len(factories) == 25
    assert factories == {name.split()[0] for name in CASES}


def test_our_templates_take_the_same_arguments(folder):
    for module, name in public_definitions(folder):
        theirs, ours = (
            inspect.signature(getattr(importlib.import_module(f"{package}.{module}"), name))
            for package in (THEIRS, OURS)
        )
        wanted, found = (
            [(p.name, p.default) for p in s.parameters.values()] for s in (theirs, ours)
        )
        assert found[: len(wanted)] == wanted, name

"""The kernels of `examples/kernels`, on small inputs."""

import importlib

import pytest
from helpers import ROOT

FOLDER = ROOT / "examples" / "kernels"


@pytest.mark.parametrize("name", sorted({x.stem for x in FOLDER.glob("*.py")} - {"gallery"}))
@pytest.mark.sampled(2)
def test_it_agrees_with_pytorch(name, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    cases = list(importlib.import_module(name).cases(small=True))
    assert cases
    for case in cases:
        importlib.import_module("gallery").check(case)

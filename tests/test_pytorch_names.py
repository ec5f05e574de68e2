"""PyTorch's private names are in one module, and one that goes missing breaks only its feature."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import adder

from wave_lang import _pytorch, aot
from wave_lang.errors import WaveError

PACKAGE = Path(_pytorch.__file__).parent
SOURCES = {
    str(path.relative_to(PACKAGE)): list(ast.walk(ast.parse(path.read_text())))
    for path in sorted(PACKAGE.rglob("*.py"))
}
OTHERS = {name: nodes for name, nodes in SOURCES.items() if name != "_pytorch.py"}
PRIVATE_PATH = re.compile(r"functorch\b|torch(?!\.ops\.|\.aten\.)(\.\w+)*\.(_(?!_)|experimental\b)")


@pytest.fixture(scope="module")
def program():
    return torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))


def spelt(node):
    """The dotted paths and the attributes that a node names."""
    match node:
        case ast.Import(names):
            return [x.name for x in names]
        case ast.ImportFrom(module, names):
            return [f"{module}.{x.name}" for x in names]
        case ast.Attribute(attr=name):
            return [ast.unparse(node), name]
        case ast.Constant(str(text)):
            return [text]
    return []


def defined(node):
    """The attribute of one of our own classes that a node defines."""
    match node:
        case ast.Attribute(ast.Name("self"), name, ast.Store()):
            return name
        case ast.FunctionDef(name) | ast.AnnAssign(ast.Name(name)):
            return name
    return None


def test_no_other_module_spells_a_private_name(program):
    node = program.graph.output_node()
    objects = program, program.graph_module, program.graph, node, torch.ops.aten.add.Tensor
    theirs = {x for owner in (*objects, torch.ones(1)) for x in dir(owner) if re.match("_[a-z]", x)}
    ours = {defined(node) for nodes in OTHERS.values() for node in nodes}
    attributes = theirs - ours - set(torch.ops.aten) - {"_conj", "_conj_physical"}
    assert {"_schema", "_erased", "_buffers", "_guards_code"} <= attributes
    found = {
        f"{file}:{node.lineno}: {name}"
        for file, nodes in OTHERS.items()
        for node in nodes
        for name in spelt(node)
        if name in attributes or PRIVATE_PATH.match(name)
    }
    assert not found, "\n".join(sorted(found))


def test_every_name_exists():
    used = {
        (node.value.id, node.attr)
        for nodes in OTHERS.values()
        for node in nodes
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)
    }
    modules = {"pytree": _pytorch.pytree, "sympy_functions": _pytorch.sympy_functions}
    for name in _pytorch._PLACES:
        getattr(_pytorch, name)
    for owner, name in used:
        if owner in modules:
            getattr(modules[owner], name)


def test_every_attribute_exists(program):
    add, norm = torch.ops.aten.add.Tensor, torch.nn.BatchNorm1d(2)
    assert (_pytorch.schema_of(add).name, _pytorch.overload_name(add)) == ("aten::add", "Tensor")
    assert _pytorch.is_erased(program.graph.output_node()) is False
    assert _pytorch.own_parameters(norm)["weight"] is norm.weight
    assert _pytorch.own_buffers(norm)["running_mean"] is norm.running_mean
    assert _pytorch.non_persistent_buffers(norm) == set()
    assert set(_pytorch.module_tables()) <= set(vars(norm))
    assert getattr(torch.ones(1).add_(1), _pytorch.version_attribute()) == 1
    assert _pytorch.guards_code(program) == []
    assert _pytorch.with_own_tables(program).state_dict is not program.state_dict
    module = torch.fx.symbolic_trace(torch.nn.ReLU())
    assert (
        _pytorch.with_graph_module(program, module, program.graph_signature).graph_module is module
    )
    with _pytorch.replace_hook(module, print), _pytorch.patch_copy_removal(print):
        pass


def test_a_missing_attribute_is_named():
    with pytest.raises(WaveError, match=r"this needs object\._schema, which PyTorch .* does not"):
        _pytorch.schema_of(object())


@pytest.mark.parametrize("name", ["config", "pop_mode_temporarily"])
def test_an_export_names_what_is_missing(name, monkeypatch):
    """The second is needed only within a rule, whose other failures refuse the operator."""
    monkeypatch.delitem(vars(_pytorch), name, raising=False)
    monkeypatch.setitem(_pytorch._PLACES, name, ("torch._gone", name))
    with pytest.raises(WaveError, match=rf"this needs torch\._gone\.{name}, which PyTorch"):
        aot.export(torch.nn.Softplus(), args=(torch.ones(2),))


def test_a_direct_call_names_what_is_missing(monkeypatch):
    monkeypatch.delitem(vars(_pytorch), "is_tracing", raising=False)
    monkeypatch.delattr(torch._C, "_is_tracing")
    with pytest.raises(WaveError, match=r"this needs torch\._C\._is_tracing, which PyTorch"):
        adder()(torch.ones(2, 3), torch.ones(2, 3), torch.ones(2, 3))


WITH_NO_NAMES = """
import importlib, pkgutil, sys
import pytest, torch
import wave_lang
from wave_lang import _pytorch

assert not vars(_pytorch).keys() & _pytorch._PLACES.keys(), "a name is used on import"

def missing(owner, name):
    raise _pytorch._missing(name)

_pytorch._imported = _pytorch._attribute = missing

for found in pkgutil.walk_packages(wave_lang.__path__, "wave_lang.", onerror=sys.exit):
    if "._" not in found.name:
        importlib.import_module(found.name)
for module in "wave_lang._export.backend.entry", "wave_lang.dynamo.backends.base":
    assert callable(importlib.import_module(module).backend)

from wave_lang import aot
from wave_lang.errors import WaveError

with pytest.raises(WaveError, match="this needs .*, which PyTorch .* does not have"):
    aot.export(torch.nn.ReLU(), args=(torch.ones(2),))
"""


def test_imports_need_no_private_name():
    done = subprocess.run([sys.executable, "-c", WITH_NO_NAMES], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

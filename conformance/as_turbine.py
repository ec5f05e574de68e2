"""A pytest plug-in that runs the tests of iree-turbine's repository on this package, unedited.

Usage, in a checkout of iree-turbine at v3.9.0, with `parameterized` installed:

    PYTHONPATH=<this folder> pytest -p as_turbine --continue-on-collection-errors \
        tests/aot tests/runtime tests/ops tests/transforms tests/dynamo

It makes `iree.turbine` mean `wave_lang`. The sample operators that those tests import from
`iree/turbine/ops` are loaded from the checkout, and so run on our `CustomOp`.
"""

import importlib
import importlib.abc
import importlib.util
import sys
import types
from pathlib import Path

import iree

from wave_lang._turbine import device
from wave_lang._turbine.custom_ops import eager, templates

THEIRS, OURS = "iree.turbine", "wave_lang"
SAMPLES = ("_jinja_test_ops", "_str_format_test_ops", "conv_fwd", "insert_slice")


class Renamed(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        if name in (f"{THEIRS}.ops.{sample}" for sample in SAMPLES):
            return importlib.util.spec_from_file_location(
                name, Path(*name.split(".")).resolve().with_suffix(".py")
            )
        is_theirs = f"{name}.".startswith(f"{THEIRS}.")
        return importlib.util.spec_from_loader(name, self) if is_theirs else None

    def exec_module(self, module):
        name = module.__name__
        sys.modules[name] = importlib.import_module(name.replace(THEIRS, OURS, 1))


sys.meta_path.insert(0, Renamed())
iree.turbine = importlib.import_module(THEIRS)
iree.turbine.ops = importlib.import_module(f"{THEIRS}.ops")
for sample in SAMPLES:
    setattr(iree.turbine.ops, sample, importlib.import_module(f"{THEIRS}.ops.{sample}"))

# One test counts compiles through a private function.
sys.modules[f"{THEIRS}.runtime.op_reg.compiler"] = types.SimpleNamespace(
    _testing_get_cache_size=lambda: len(eager.COMPILED)
)
# IREE has since dropped an operation that two of the sample templates use.
read = templates._FileLoader._text
templates._FileLoader._text = lambda *x: read(*x).replace("linalg.add", "linalg.elementwise <add>")
# Their test of devices imports this private name.
vars(importlib.import_module(f"{OURS}.runtime.device"))["_CURRENT_THREAD"] = device._CURRENT_THREAD

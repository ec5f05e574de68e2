"""The sources of the small wheel are enough to load and run files. `release/` builds it."""

import os
import runpy
import shutil
import subprocess
import sys
import textwrap

import pytest
from helpers import DATA, ROOT

from wave_lang._runtime import _native, host

SCRIPT = """
    import os, sys
    # An editable install would find the rest of the package.
    sys.meta_path = [x for x in sys.meta_path if "editable" not in repr(x).lower()]
    sys.modules.update(dict.fromkeys("torch sympy iree.compiler jinja2 gguf rich".split()))
    import numpy as np
    from wave_lang import aot, errors
    from wave_lang._cli.main import main
    from wave_lang.kernel.wave.compile import load_kernel

    assert aot.__file__.startswith(os.getcwd())
    data, x = sys.argv[1], np.ones((1, 2), "f4")
    for name in ("format-1.irpa", "format-1.safetensors"):
        model = aot.load(f"{data}/format-3.vmfb", parameters=f"{data}/{name}")
        assert model.step(x[0]).tolist() == [1, 5]
    load_kernel(f"{data}/format-1.cpu.kernel")(x, 3.0, x)
    assert x.tolist() == [[3, 3]]
    np.save("x.npy", np.eye(3, 40, dtype="f4"))
    for command in ("run {} x.npy -o y.npy", "inspect {}", "bench {} --profile", "export {}"):
        status = main([word.format(f"{data}/format-5.vmfb") for word in command.split()])
        assert status == command.startswith("export")
    assert np.load("y.npy")[1, :3].tolist() == [1, 8, 4]
    for_gpu = f"{data}/format-1.sm_80.kernel"
    for absent in ("from wave_lang.kernel.wave import wave", "load_kernel(for_gpu)"):
        try:
            exec(absent)
        except (ImportError, errors.LoadError) as error:
            print(error, file=sys.stderr)
"""


@pytest.mark.skipif(host.missing_features("x86-64-v2"), reason="the files are for x86")
def test_they_need_no_pytorch_and_say_what_does(tmp_path):
    runpy.run_path(ROOT / "release" / "runtime_wheel.py")["gather"](tmp_path)
    shutil.copy(_native.__file__, tmp_path / "wave_lang" / "_runtime")
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(SCRIPT), DATA],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Fix: install wave-lang-portable") == 3

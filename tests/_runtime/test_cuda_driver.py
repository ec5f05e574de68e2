"""Runs the cases of `cuda_models.py`, with a mock in place of CUDA's driver."""

import subprocess
from pathlib import Path

import pytest
from helpers import output_of, python

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    "cases",
    [
        "threads_empty_batches_and_memory many_inputs_of_irees_dispatch",
        "an_empty_batch_in_the_library many_tensors_of_a_kernel slices_for_a_kernel",
    ],
)
def test_on_a_mock_driver(cases, tmp_path):
    command = ["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so", HERE / "cuda_driver.c"]
    subprocess.run(command, check=True)
    script = """
        import sys, cuda_models
        for name in sys.argv[1:]:
            getattr(cuda_models, name)()
            print(name)
    """
    process = python(script, *cases.split(), LD_LIBRARY_PATH=str(tmp_path), PYTHONPATH=[HERE])
    assert output_of(process).split() == cases.split()

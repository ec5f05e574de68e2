"""The README's main job, and the other examples."""

import os
import re
import runpy
from pathlib import Path

import pytest
from helpers import output_of, python

EXAMPLE = Path(__file__).parents[1] / "examples" / "semantic_search.py"
SCRIPT = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"


def difference(output):
    return float(re.search(r"Largest difference from PyTorch: (\S+)", output)[1])


def test_minilm_ranks_real_sentences(tmp_path):
    output = output_of(python(SCRIPT, EXAMPLE, "--output", tmp_path / "model.vmfb"), timeout=600)
    if "no network" in output and not os.environ.get("CI"):
        pytest.skip("MiniLM cannot be downloaded")
    ranking = re.findall(r"^ +-?\d\.\d{3}  (.*)$", output, re.MULTILINE)
    assert len(ranking) == 8
    assert ranking[0].startswith("Tiling a loop")
    assert difference(output) < 1e-4
    assert "Speed-up over PyTorch" in output
    compiled = (tmp_path / "model.vmfb").read_bytes()
    assert all(
        name in compiled for name in (b"wave_masked_mean", b"wave_attention", b"wave_linear")
    )


def test_without_a_network_the_kernel_runs_alone(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    output = output_of(python(SCRIPT, EXAMPLE, **offline))
    assert "no network" in output
    assert difference(output) < 1e-4


def test_weights_without_a_tokenizer_are_not_taken_for_a_download(monkeypatch):
    example = runpy.run_path(EXAMPLE)
    held = {"config.json": "a", "model.safetensors": "b"}
    monkeypatch.setattr(example["hub"], "try_to_load_from_cache", lambda _, name: held.get(name))
    assert not example["is_cached"]()
    held |= {"tokenizer.json": "c", "tokenizer_config.json": "d"}
    assert example["is_cached"]()


def test_training_follows_pytorchs_losses():
    output = output_of(python(SCRIPT, EXAMPLE.with_name("train.py"), "--steps", 11))
    first, last = (list(map(float, x)) for x in re.findall(r"\d +(\S+) +(\d\.\d+) +\d+ ms", output))
    assert last[0] == pytest.approx(last[1], abs=1e-3) and last[0] < first[0] - 1

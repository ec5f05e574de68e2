"""Random operators of an exported model draw their seed from PyTorch's generator."""

import os

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, close, same, unverified

from wave_lang import aot


def draw(x):
    def step(i, rows):
        return i + 1, torch.cat([rows[1:], torch.rand(1, 4)])

    _, rows = torch.while_loop(lambda i, _: i < 3, step, (torch.tensor(0), torch.zeros(3, 4)))
    narrow = torch.rand_like(x, dtype=torch.bfloat16)
    return torch.rand_like(x), torch.rand_like(x), torch.randn_like(x), F.dropout(x), narrow, rows


@pytest.fixture(scope="module")
def model():
    programs, x = aot.FxProgramsBuilder(Function(draw)), torch.ones(100_000)
    programs.export_program(lambda m, x: m(x), args=(x,), name="main")
    programs.export_program(lambda m, x: x + 1, args=(x,), name="plain")
    return unverified(aot.export(programs)), x


def test_a_seed_repeats_the_numbers_and_each_call_has_others(model):
    loaded, x = model
    runs = []
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        runs.append([loaded(x), loaded(x)])
    same(runs[0], runs[2])
    for other in (runs[0][1], runs[1][0]):
        assert not any(map(torch.equal, runs[0][0], other))
    state = torch.get_rng_state()
    loaded.plain(x)
    same(torch.get_rng_state(), state)


def test_the_numbers_are_independent_and_well_spread(model):
    loaded, x = model
    a, b, normal, dropped, narrow, rows = loaded(x)
    series = torch.stack([a, b, a.roll(1), normal, dropped, narrow.float(), loaded(x)[0]])
    close(series.corrcoef(), torch.eye(7), 0.02)
    close(series.mean(1), torch.tensor([0.5, 0.5, 0.5, 0, 1, 0.5, 0.5]), 0.02)
    close(series.var(1), torch.tensor([1, 1, 1, 12, 12, 1, 1]) / 12, 0.02)
    assert a.min() >= 0 and a.max() < 1 and narrow.max() < 1 and len(rows.unique()) == 12


def test_forked_workers_differ(model):
    loaded, x = model
    loaded(x)
    reader, writer = os.pipe()
    for worker in range(2):
        if not (child := os.fork()):
            try:
                torch.set_num_threads(1)  # as a DataLoader does
                torch.manual_seed(worker)
                os.write(writer, loaded(x)[0][:4].numpy().tobytes())
            finally:
                os._exit(0)
        os.waitpid(child, 0)
    os.close(writer)
    data = os.read(reader, 32)
    os.close(reader)
    assert len(data) == 32 and data[:16] != data[16:]

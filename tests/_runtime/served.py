"""A model with all that a server meets, and what it should give, in NumPy.

As a script it calls a VMFB of that model from many threads, among forks and errors, for a time.
It imports no PyTorch, so that the launcher's own threads do the work, unless `--torch` is given.
"""

import argparse
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

WORDS, WIDTH, SLOTS = 500, 192, 64
TABLE, WEIGHT = (
    np.random.default_rng(seed).standard_normal((rows, WIDTH), np.float32) / 8
    for seed, rows in enumerate((WORDS, WIDTH))
)


def export(path, has_state):
    """`main` fails midway on an index that is too large, and `remember` on a slot that is."""
    import torch

    from wave_lang import aot

    model, rows = torch.nn.Module(), ({0: torch.export.Dim("rows", min=1)},)
    for name, x in {
        "table": TABLE,
        "weight": WEIGHT,
        "cache": np.zeros((SLOTS, WIDTH), "f4"),
    }.items():
        model.register_buffer(name, torch.from_numpy(x))
    model.register_buffer("calls", torch.tensor(100))
    programs, ids = aot.FxProgramsBuilder(model), torch.arange(5)

    @programs.export_program(args=(ids, ids.clone()), dynamic_shapes=rows * 2)
    def main(model, ids, picks):
        hidden = (model.table[ids] @ model.weight.T).relu()
        return {"hidden": hidden, "picked": hidden[picks].cumsum(1)}

    def remember(model, ids, slots):
        model.cache.index_copy_(0, slots, model.table[ids])
        model.calls += 1
        return model.cache.sum(0), model.calls

    if has_state:
        programs.export_program(remember, args=(ids[:1].clone(), ids[:1].clone()))
    aot.export(programs).compile(path)
    return path


def check_main(model, random, most_rows):
    from wave_lang.errors import ArgumentError

    rows = random.integers(1, random.choice([8, most_rows]))
    ids, picks = random.integers(WORDS, size=rows), random.integers(rows, size=rows)
    if is_wrong := random.random() < 0.2:
        picks[-1] = rows
    try:
        found = model(ids, picks)
    except ArgumentError as error:
        assert is_wrong and "out of range" in str(error)
        return
    assert not is_wrong
    np.testing.assert_allclose(found["hidden"], HIDDEN[ids], atol=1e-4)
    np.testing.assert_allclose(found["picked"], HIDDEN[ids[picks]].cumsum(1), atol=1e-3)


HIDDEN = np.maximum(np.einsum("ik,jk", TABLE, WEIGHT), 0)


class Conversation:
    """A session, and what its state should be."""

    def __init__(self, model):
        self.session, self.cache, self.calls = model.session(), np.zeros((SLOTS, WIDTH)), 100

    def check(self, random):
        from wave_lang.errors import ArgumentError

        word, slot = random.integers(WORDS, size=1), random.integers(SLOTS + 8, size=1)
        if random.random() < 0.05:
            self.session.reset()
            self.cache[:], self.calls = 0, 100
        try:
            total, calls = self.session.remember(word, slot)
        except ArgumentError:
            assert slot >= SLOTS
            return
        self.cache[slot], self.calls = TABLE[word], self.calls + 1
        np.testing.assert_allclose(total, self.cache.sum(0), atol=1e-4)
        assert calls == self.calls


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def stress(pure, stateful, seconds, forks):
    """Gives the number of calls, and the memory after each quarter of the time."""
    shared, memory = stateful.session(), []

    def serve(seed, until):
        random, conversation, calls = np.random.default_rng(seed), Conversation(stateful), 0
        while not calls or time.monotonic() < until:
            check_main(pure, random, 1500)
            conversation.check(random)
            shared.remember(np.array([3]), np.array([0]))
            calls += 3
            if forks and seed % 16 == 0:
                in_child(conversation, random)
        return calls

    def in_child(conversation, random):
        if not (child := os.fork()):
            status = 1
            try:
                check_main(pure, random, 1500)
                conversation.check(random)
                np.testing.assert_allclose(
                    shared.remember(np.array([3]), np.array([0]))[0], TABLE[3]
                )
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0

    calls = 0
    with ThreadPoolExecutor(16) as pool:
        for quarter in range(4):
            ends = [time.monotonic() + seconds / 4] * 16
            calls += sum(pool.map(serve, range(16 * quarter, 16 * quarter + 16), ends))
            serve(1, time.monotonic() + seconds / 20)  # alone, a call has helpers
            memory.append(resident_megabytes())
    return calls, memory


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs=2, help="without state, and with it")
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--torch", action="store_true")
    parser.add_argument("--no-forks", action="store_true")
    options = parser.parse_args()
    if options.torch:
        import torch

        torch.set_num_threads(2)
    from wave_lang import aot

    assert options.torch == ("torch" in sys.modules)
    models = (aot.load(path, threads=2 if options.torch else 4) for path in options.files)
    calls, memory = stress(*models, options.seconds, not options.no_forks)
    print(calls, *map(round, memory))

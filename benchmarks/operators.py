"""Exports every f32 entry of PyTorch's OpInfo database, and compares it with eager PyTorch.

An entry passes if each of its samples that `torch.export` can capture gives PyTorch's values.
"""

import argparse
import gc
import json
import logging
import multiprocessing
import os
import random
import sys
import time
import warnings
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from wave_lang import aot
from wave_lang.errors import ArgumentError, CompileError, ExportError

BATCH = 24
"""Samples that share one model, to spare compiles."""
SECONDS = 900
ENTRIES = {
    ".".join(filter(None, (op.name, op.variant_test_name))): op
    for op in op_db
    if torch.float32 in op.supported_dtypes("cpu")
}
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
WORST_FIRST = ["crash", "wrong", "refused", "unchecked", "pass", "not exportable"]


class Mode(NamedTuple):
    dtype: str = "f32"
    dynamic: bool = False


PLAIN = Mode()


def _rebuilt(left, values, right):
    """Vectors have no one sign, so factors are compared by their product and their lengths."""
    count = values.shape[-1]
    product = left[..., :count] * values[..., None, :] @ right[..., :count, :]
    return [values, product, left.mT @ left, right @ right.mT]


REBUILT = {
    "linalg.eigh": lambda values, vectors: _rebuilt(vectors, values, vectors.mT),
    "linalg.svd": _rebuilt,
    "svd": lambda left, values, right: _rebuilt(left, values, right.mT),
}


class Calls(torch.nn.Module):
    def __init__(self, function, samples):
        super().__init__()
        self.calls = [(function, *pytree.tree_flatten(sample)) for sample in samples]

    def forward(self, tensors):
        rest, results = iter(tensors), []
        for function, leaves, tree in self.calls:
            args, kwargs = tree.unflatten([next(rest) if torch.is_tensor(x) else x for x in leaves])
            results.append(pytree.tree_leaves(function(*args, **kwargs)))
        return results

    def tensors(self):
        leaves = (x for _, own, _ in self.calls for x in own)
        return [x.detach().clone() for x in leaves if torch.is_tensor(x)]


def unseeded(op):
    """OpInfo seeds the generator around a random operator, which no graph can record."""

    def call(*args, **kwargs):
        names = getattr(op.op, "__globals__", {})
        before, names["wrapper_set_seed"] = (
            names.get("wrapper_set_seed"),
            lambda f, *a, **k: f(*a, **k),
        )
        try:
            return op.op(*args, **kwargs)
        finally:
            names["wrapper_set_seed"] = before

    return call


def compare(op, model, actual, mode):
    state = torch.get_rng_state()
    expected = model(model.tensors())
    is_defined = torch.equal(state, torch.get_rng_state()) and "empty" not in op.name
    for number, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
        if op.name in REBUILT:
            found, wanted = REBUILT[op.name](*found), REBUILT[op.name](*wanted)
        if mode.dtype == "bf16" and op.name in ("mode", "topk"):
            found, wanted = (
                found[:1],
                wanted[:1],
            )  # equal elements are common, and any may be chosen
        if is_defined:
            wanted = [x.resolve_conj() if torch.is_tensor(x) else x for x in wanted]
            if mode.dtype == "bf16":
                _assert_close_in_bf16(found, wanted, lambda n=number: _in_f32(model)[n])
            else:
                torch.testing.assert_close(
                    found, wanted, rtol=1e-4, atol=_tolerance(wanted), equal_nan=True
                )
        else:
            assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in wanted]
    return "pass" if is_defined else "unchecked"


def _in_f32(model):
    return model([x.float() if x.dtype == torch.bfloat16 else x for x in model.tensors()])


def _assert_close_in_bf16(found, wanted, exact):
    """Within 3%, or 1% of the largest value, of PyTorch's result or else of that in f32."""
    limits = {"rtol": 2**-5, "atol": 100 * max(_tolerance(wanted), 1e-4 * _largest(wanted))}
    try:
        torch.testing.assert_close(found, wanted, equal_nan=True, **limits)
    except AssertionError:
        rounded = [x.to(y.dtype) for x, y in zip(exact(), wanted, strict=True)]
        torch.testing.assert_close(found, rounded, equal_nan=True, **limits)


def _tolerance(results):
    """1e-4, or for a tensor of large values 1e-5 of the largest, as sums cancel."""
    return max(1e-4, 1e-5 * _largest(results))


def _largest(results):
    floats = [
        x for x in results if torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())
    ]
    sizes = (x.abs().nan_to_num(0, 0, 0).max().item() for x in floats if x.numel())
    return min(max(sizes, default=0), 1e3)


def attempt(op, samples, mode):
    model = Calls(unseeded(op), samples)
    automatic = [dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in model.tensors()]
    shapes = (automatic,) if mode.dynamic else None
    try:
        program = torch.export.export(model, (model.tensors(),), None, dynamic_shapes=shapes)
    except Exception as error:
        return "not exportable", repr(error)
    try:
        loaded = aot.load(aot.export(program).compile(None).map_memory())
    except (CompileError, ExportError) as error:
        signs = {"IREE's compiler": "crash", "disagrees with PyTorch": "wrong"}
        return next((x for s, x in signs.items() if s in error.problem), "refused"), error.problem
    except Exception as error:
        return "crash", repr(error)
    try:
        return compare(op, model, loaded(model.tensors()), mode), ""
    except ArgumentError as error:
        return "refused", error.problem
    except Exception as error:
        return "wrong", repr(error)


def outcomes(op, samples, mode):
    """A batch that fails is halved, until one sample shows how. Of a refused one, two are tried."""
    status, detail = attempt(op, samples, mode)
    if status in ("pass", "unchecked") or len(samples) == 1:
        shown = pytree.tree_map_only(torch.Tensor, lambda x: list(x.shape), samples[0])
        yield status, len(samples), detail and f"{detail[:1500]} <- {shown}"
    elif status == "refused":
        yield from outcomes(op, samples[:1], mode)
        yield from outcomes(op, samples[-1:], mode)
        yield status, len(samples), detail
    else:
        found = []
        for half in (samples[: len(samples) // 2], samples[len(samples) // 2 :]):
            for outcome in outcomes(op, half, mode):
                found.append(outcome[0])
                yield outcome
        if status != "not exportable" and status not in found:
            yield status, len(samples), f"only in a batch: {detail[:1500]}"


def check(name, most=None, mode=PLAIN):
    op, start = ENTRIES[name], time.perf_counter()
    torch.manual_seed(0)
    samples = [((x.input, *x.args), x.kwargs) for x in op.sample_inputs("cpu", DTYPES[mode.dtype])]
    if most and len(samples) > most:
        samples = random.Random(0).sample(samples, most)
    batches = (samples[first : first + BATCH] for first in range(0, len(samples), BATCH))
    found = []
    for outcome in (x for batch in batches for x in outcomes(op, batch, mode)):
        found.append(outcome)
        is_hopeless = [x[0] for x in found] == ["not exportable"] * BATCH
        if outcome[0] in ("crash", "wrong") or is_hopeless:
            break
        if outcome[0] == "refused" and outcome[1] > 1:
            break
    status, _, detail = min(
        found or [("not exportable", 0, "")], key=lambda x: WORST_FIRST.index(x[0])
    )
    passed = sum(count for own, count, _ in found if own == "pass")
    seconds = round(time.perf_counter() - start, 1)
    return {"name": name, "status": status, "passed": passed, "seconds": seconds, "detail": detail}


def _work(name, most, mode, pipe):
    torch.set_num_threads(1)
    pipe.send(check(name, most, mode))


def check_all(names, most, jobs, mode):
    """Each in a process of its own, so that a crash is a result too."""
    waiting, running, context = list(reversed(names)), {}, multiprocessing.get_context("fork")
    while waiting or running:
        while waiting and len(running) < jobs:
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=_work, args=(waiting[-1], most, mode, writer))
            process.start()
            writer.close()
            running[reader] = waiting.pop(), process, time.monotonic()
        for _, process, start in running.values():
            if time.monotonic() - start > SECONDS:
                process.kill()
        for reader in wait(list(running), timeout=10):
            name, process, _ = running.pop(reader)
            try:
                yield reader.recv()
            except EOFError:
                process.join()
                yield {
                    "name": name,
                    "status": "crash",
                    "passed": 0,
                    "detail": f"exit {process.exitcode}",
                }
            process.join()


def table(results):
    counts = Counter(x["status"] for x in results)
    total = len(results) - counts["not exportable"]

    def names(status):
        return ", ".join(f"`{x['name']}`" for x in results if x["status"] == status) or "None"

    rows = [
        ("not exportable", "Not counted, as `torch.export` cannot capture them"),
        ("unchecked", "Run, but random or uninitialised, so only shapes and dtypes are compared"),
        ("refused", "Refused, for some samples or all"),
        ("wrong", "Wrong"),
        ("crash", "Crash"),
    ]
    return "\n".join(
        [
            f"Of {total} entries, {counts['pass']} pass ({counts['pass'] / total:.0%}), on "
            f"{sum(x['passed'] for x in results if x['status'] == 'pass'):,} samples. "
            "These are the others.",
            "",
            "| Result | Entries | Names |",
            "|---|---|---|",
            *(
                f"| {label} | {counts[status]} | {names(status)} |"
                for status, label in reversed(rows)
            ),
            "",
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--samples", type=int, help="at most this many of each entry's")
    parser.add_argument("--dynamic", action="store_true", help="every size that can be")
    parser.add_argument("--dtype", choices=DTYPES, default="f32")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--log", type=Path, help="keep results here, and skip the entries in it")
    parser.add_argument("--write", type=Path, help="put the table at the end of this page")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)

    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    results = {x["name"]: x for x in map(json.loads, lines)}
    mode, dtype = Mode(options.dtype, options.dynamic), DTYPES[options.dtype]
    names = (name for name, op in ENTRIES.items() if dtype in op.supported_dtypes("cpu"))
    names = options.names or [name for name in names if name not in results]
    # Once here, so that no worker pays for the imports.
    aot.export(Calls(torch.add, [((torch.ones(1), 1), {})]), args=([torch.ones(1)],)).compile(None)
    gc.freeze()
    for done, result in enumerate(check_all(names, options.samples, options.jobs, mode), 1):
        results[result["name"]] = result
        print(
            f"{done}/{len(names)} {result['name']}: {result['status']} {result['detail'][:200]!r}",
            file=sys.stderr,
        )
        if options.log:
            with options.log.open("a") as file:
                print(json.dumps(result), file=file)
    text = table(sorted(results.values(), key=lambda x: x["name"].lower()))
    print(text.partition("\n")[0])
    if options.write:
        heading = "## The table\n\n"
        options.write.write_text(options.write.read_text().partition(heading)[0] + heading + text)


if __name__ == "__main__":
    main()

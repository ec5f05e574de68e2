"""No value is overwritten while it is still needed, and a cache's plain update makes no copy."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import Function, Holder, check_calls, close, same, unverified
from test_generated_state import accumulate
from torch.export import Dim

from wave_lang import aot
from wave_lang._codegen.iree_compile import COMMON_FLAGS
from wave_lang.aot import IREE, AbstractIndex, AbstractTensor


def test_changed_arguments_keep_their_old_values_for_those_who_need_them():
    def function(a, b, c, d, e):
        old_a, old_d, doubled = a.clone(), d.clone(), b * 2
        a.relu_()
        b.copy_(c)
        c.add_(1)
        d.add_(c)
        e.copy_(e.flip(0))
        return old_a * 2, doubled, old_d, e

    calls = [tuple(x.clone() for x in torch.randn(5, n)) for n in (4, 3000)]
    check_calls(Function(function), *calls, shapes=({0: Dim.AUTO},) * 5)


def test_arguments_of_every_dtype_are_changed_in_place():
    dtypes = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
    dtypes += [torch.bfloat16, torch.float16, torch.float64]

    def function(*args):
        return [x.add_(x.flip(0)) * 2 for x in args]

    calls = [tuple(torch.arange(n).to(dtype) for dtype in dtypes) for n in (3, 70)]
    check_calls(Function(function), *calls, shapes=({0: Dim.AUTO},) * len(dtypes), tolerance=0)


def test_buffers_that_are_copied_to_each_other():
    def forward(self, x):
        y = x + self.copied + 10 * self.late + self.left - 3 * self.right
        self.copied.copy_(self.fixed * 1)
        self.late.copy_(self.early)
        self.early.copy_(x)
        old = self.left.clone()
        self.left.copy_(self.right)
        self.right.copy_(old)
        return y

    buffers = {name: torch.zeros(4) for name in ("copied", "early", "late", "right")}
    model = Holder(forward, fixed=torch.arange(4.0), left=torch.arange(4.0), **buffers)
    check_calls(model, *[(torch.randn(4),) for _ in range(4)])


@pytest.mark.parametrize("captured", ["by us", "as an entry point", "by PyTorch"])
def test_buffers_take_old_shared_narrowed_and_broadcast_values(captured):
    def forward(self, x):
        self.late.copy_(self.early)
        self.early.add_(x)
        if captured == "by PyTorch":  # whose own decomposition fails on the rest
            return self.late * 1
        self.twin.copy_(self.early)
        self.narrow.copy_(x + 256)
        self.rows.copy_(x)
        return self.late + self.twin, self.narrow.float(), self.rows.sum(0)

    buffers = {name: torch.zeros(4) for name in ("early", "late", "twin")}
    model = Holder(forward, **buffers, narrow=torch.zeros(4).bfloat16(), rows=torch.zeros(3, 4))
    args = (torch.ones(4),)
    if captured == "by us":
        exported = aot.export(model, args=args)
    elif captured == "by PyTorch":
        exported = aot.export(torch.export.export(model, args).run_decompositions({}))
    else:
        programs = aot.FxProgramsBuilder(model)
        programs.export_program(lambda m, x: m(x), args=args, name="main")
        exported = aot.export(programs)
    loaded = aot.load(exported.compile(None).map_memory())
    for x in torch.randn(3, 4):
        close(loaded(x), model(x))


def test_a_snapshot_of_a_cache():
    programs = aot.FxProgramsBuilder(Holder(None, cache=torch.arange(4.0), snapshot=torch.zeros(4)))
    row = torch.tensor([1]), torch.tensor([9.0])
    programs.export_program(lambda m: m.snapshot.copy_(m.cache), name="save")
    programs.export_program(lambda m: m.cache.copy_(m.snapshot), name="restore")
    programs.export_program(lambda m, i, x: m.cache.index_copy_(0, i, x), args=row, name="put")
    programs.export_program(lambda m, i, x: m.cache.index_copy(0, i, -x), args=row, name="peek")
    programs.export_program(lambda m: torch.stack([m.cache, m.snapshot]), name="read")
    loaded = unverified(aot.export(programs))
    loaded.save(), loaded.put(*row)
    assert loaded.peek(*row).tolist() == [0, -9, 2, 3]
    assert loaded.read().tolist() == [[0, 9, 2, 3], [0, 1, 2, 3]]
    loaded.restore(), loaded.put(torch.tensor([0]), torch.tensor([7.0]))
    assert loaded.read().tolist() == [[7, 1, 2, 3], [0, 1, 2, 3]]


def test_a_cache_is_updated_from_itself_and_its_old_value_is_returned():
    def forward(self, place, row):
        old = self.cache.clone()
        self.cache.index_copy_(0, place, row)
        self.shifted.index_copy_(0, torch.arange(1, 4), self.shifted[:-1].clone())
        return old[-2:], old, self.shifted + 0

    model = Holder(forward, cache=torch.zeros(512, 256), shifted=torch.randn(4, 4))
    check_calls(model, *[(torch.tensor([511]), torch.full((1, 256), n + 1.0)) for n in range(300)])


def accumulating(x, w):
    h = x.relu()
    y = h.clone()
    accumulate(h, w, y)
    mask = torch.ones(1, 10, 13)
    return y, torch.stack((mask.cumsum(1), mask.cumsum(2)), -1)


def test_writes_to_a_clone_or_to_a_shared_constant():
    check_calls(Function(accumulating), (torch.randn(300, 600), torch.randn(600, 600) / 30))


@pytest.mark.parametrize("value", [0, 1])
def test_scatters_into_equal_constants_of_every_dtype(value):
    dtypes = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64]
    dtypes += [torch.int64, torch.uint8, torch.bool]

    def function(first, second, x):
        tables = ((torch.full([6], value).to(dtype), x.to(dtype)) for dtype in dtypes)
        return [table.index_put((at,), y) for table, y in tables for at in (first, second)]

    places = torch.tensor([[0, 2], [1, 5]])
    check_calls(Function(function), (*map(torch.clone, places), torch.tensor([0.0, 3.0])))


def test_stock_iree_compiles_the_saved_mlir_to_the_same(tmp_path):
    def forward(self, x, w):
        y = self.late + 0
        self.late.copy_(self.early)
        self.early.copy_(x)
        return y, *accumulating(x, w)

    model = Holder(forward, early=torch.zeros(70, 200), late=torch.zeros(70, 200))
    calls = [(torch.randn(70, 200), torch.randn(200, 200) / 30) for _ in range(3)]
    aot.export(model, args=calls[0]).save_mlir(tmp_path / "model.mlir")
    flags = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
    flags += ["--iree-llvmcpu-target-cpu=host", *COMMON_FLAGS]
    command = [Path(sys.executable).with_name("iree-compile"), tmp_path / "model.mlir", *flags]
    loaded = aot.load(subprocess.run(command, check=True, capture_output=True).stdout)
    for call in calls:
        close(loaded(*call), model(*call))


def test_the_globals_of_a_compiled_module():
    class Delay(aot.CompiledModule):
        early = aot.export_global(torch.zeros(4), mutable=True)
        late = aot.export_global(torch.zeros(4), mutable=True)
        count = aot.export_global(AbstractIndex, mutable=True)
        last_count = aot.export_global(AbstractIndex, mutable=True)

        def main(self, x=AbstractTensor(1)):
            old = IREE.tensor_reshape(self.early, 2, 2)
            found = self.late, self.last_count
            self.late, self.last_count = self.early, self.count
            self.early = IREE.tensor_update(self.early, x, self.count)
            self.count = self.count + 1
            return *found, old

    loaded = unverified(aot.export(Delay))
    *_, (late, count, old) = (loaded(torch.tensor([x])) for x in (1.0, 2.0, 3.0))
    assert (late.tolist(), count, old.tolist()) == ([1, 0, 0, 0], 1, [[1, 2], [0, 0]])


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.sampled(2))])
def test_the_backend_returns_no_alias_where_pytorch_returns_a_copy(dynamic):
    def function(x, y):
        old, turned, flat = x.clone(), y.t().clone().t(), y.flatten().clone().view(y.shape)
        x.add_(1)
        return old, turned, flat, y.t().contiguous().t()

    x, y = torch.randn(3, 4), torch.randn(3, 4)
    expected = function(x.clone(), y.clone())
    found = torch.compile(function, backend="wave", dynamic=dynamic)(x, y)
    x.zero_(), y.zero_()
    same(found, expected)


ROWS = 4096


def by_index_copy(self, place, x):
    self.cache.index_copy_(1, place, x)
    return self.cache[:, :8].sum(1)


def by_layer(self, place, x):
    for layer in range(2):
        self.cache[layer, 5:6] = x[layer]
        x = x + self.cache[layer, :8].sum(0)
    return x


def by_accumulating(self, place, x):
    self.cache[:, place] += x
    self.cache.index_add_(1, place, x)
    return self.cache[:, :8].sum(1)


@pytest.mark.parametrize("update", [by_index_copy, by_layer, by_accumulating])
def test_a_cache_is_updated_in_place(update):
    """Nothing as large as the cache is allocated by a call."""
    model, args = (
        Holder(update, cache=torch.zeros(2, ROWS, 8)),
        (torch.tensor([5]), torch.randn(2, 1, 8)),
    )
    exported = aot.export(model, args=args)
    loaded = unverified(exported)
    for _ in range(2):
        close(loaded(*args), model(*args))
    assert largest_allocation(exported) < model.cache.nbytes


def largest_allocation(exported):
    from wave_lang._codegen.iree_compile import vmfb_of
    from wave_lang._export import pipeline
    from wave_lang._export.compile import target as _target

    module, target = exported._export.module.clone(), _target.choose()
    pipeline.plan(module, target, library_too=True)
    text = vmfb_of(module.text(), [*target.flags, "--compile-to=stream"], "the model").decode()
    body = text[text.index("@main$async(") :]
    return max(map(int, re.findall(r"stream\.resource\.alloca.*\{%c(\d+)", body)))

"""Each tensor that an exported kernel writes has memory of its own, however alike they begin."""

import pytest
import torch
from helpers import Function, M, N, compiled, same

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw

Tile = tkl.Memory[M, N, tkl.f32]


@tkw.torch_op
@tkw.wave()
def fresh(x: Tile, a: Tile, b: Tile):
    tkw.write(tkw.read(x) + 1.0, a)
    tkw.write(tkw.read(x) + 2.0, b)


@tkw.torch_op
@tkw.wave()
def zeroed(x: Tile, a: Tile, b: Tile):
    i, j = map(tkw.IndexMapping.iterator, range(2))
    shifted = tkw.IndexMapping(2, inputs={M: i, N: j}, outputs={M: i, N: (j + 1) % N})
    tkw.write(tkw.read(x) + 1.0, a, mapping=shifted)
    tkw.write(tkw.read(x) + 2.0, b, mapping=shifted)


@tkw.torch_op
@tkw.wave()
def update(a: Tile, b: Tile):
    tkw.write(tkw.read(a) + 1.0, a)
    tkw.write(tkw.read(b) + 2.0, b)


def updated(make):
    def function(x):
        update(a := make(x), b := make(x))
        return a, b, make(x)

    return function


@pytest.mark.parametrize("shapes", [None, ({0: torch.export.Dim.DYNAMIC},)])
@pytest.mark.parametrize(
    "function",
    [fresh, zeroed, updated(torch.clone), updated(torch.neg)],
    ids=["fresh", "zeroed", "clones", "computed"],
)
def test_results_that_begin_alike_stay_apart(function, shapes):
    model, x = Function(function), torch.randn(3, 5)
    same(compiled(model, x, shapes=shapes)(x), model(x))

"""Random models that mutate, view and clone their buffers and arguments, called several times."""

import copy
import os
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import K, M, N, close
from sampling import seeds
from torch import nn
from torch.export import Dim

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang import aot

COUNT = int(os.environ.get("GENERATED_MODELS", 10))
ROWS, COLUMNS = SHAPE = 4, 6


@tkw.torch_op
@tkw.wave()
def accumulate(
    a: tkl.Memory[M, K, tkl.f32], b: tkl.Memory[N, K, tkl.f32], c: tkl.Memory[M, N, tkl.f32]
):
    @tkw.iterate(K, init_args=[tkw.read(c)])
    def total(acc):
        return tkw.mma(tkw.read(a), tkw.read(b), acc)

    tkw.write(total, c)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.inner = nn.Linear(COLUMNS, COLUMNS), nn.Module()
        self.register_buffer("fixed", torch.randn(SHAPE))
        self.register_buffer("a", torch.zeros(SHAPE))
        self.register_buffer("b", torch.zeros(SHAPE))
        self.register_buffer("c", self.fixed.clone())
        self.register_buffer("counts", torch.arange(ROWS))
        self.inner.register_buffer("d", torch.randn(SHAPE))
        self.requires_grad_(False)


class Writer:
    """Draws the same entry point from the same seed. Every value has the one shape."""

    def __init__(self, seed, model, x, y, places, extra):
        self.random, self.model, self.places, self.extra = random.Random(seed), model, places, extra
        self.targets = [model.a, model.b, model.c, model.inner.d, x, y]
        self.constants = [model.fixed, torch.ones(SHAPE), torch.zeros(SHAPE)]

    def value(self):
        """Recent ones are likelier."""
        pool = self.constants + self.targets
        return self.random.choice(self.random.choice([pool, pool[-2:]]))

    def view(self):
        """A function, so that a target and its source can be cut alike."""
        row = self.random.randrange(ROWS)
        views = [
            lambda x: x,
            lambda x: x,
            lambda x: x[row],
            lambda x: x[row:],
            lambda x: x[:, ::2],
            lambda x: x[: row + 1, 1:4],
            lambda x: x.t(),
            lambda x: x.diagonal(),
            lambda x: x.unflatten(1, (2, 3))[:, 1],
        ]
        return self.random.choice(views)

    def compute(self):
        x, y, places = self.value(), self.value(), self.places
        axis, model = self.random.randrange(2), self.model
        choices = [
            lambda: x.clone(),
            lambda: x.clone(),
            lambda: x * 1,
            lambda: (x - y).tanh(),
            lambda: x.cumsum(axis) / 4,
            lambda: x.flip(axis),
            lambda: x.roll(1, axis),
            lambda: x.t().reshape(SHAPE),
            lambda: x[:, ::2].repeat(1, 2).roll(1, 1),
            lambda: x[1].expand(SHAPE).clone(),
            lambda: torch.cat([x[2:], y[:2]]),
            lambda: x.index_copy(0, places, y[:2]),
            lambda: x.index_add(0, places, y[2:]),
            lambda: x.slice_scatter(y[:, 1:3], 1, 4),
            lambda: F.pad(x[1:-1], (0, 0, 1, 1)),
            lambda: x.sort(axis).values,
            lambda: x.softmax(axis),
            lambda: model.linear(x),
            lambda: F.scaled_dot_product_attention(x[None], y[None], y[None])[0],
            lambda: x + model.counts[:, None] / 8,
            lambda: x + self.extra.mean(0),
            lambda: torch.zeros(SHAPE),
        ]
        self.targets.append(self.random.choice(choices)().contiguous())

    def mutate(self):
        target, source, view = self.random.choice(self.targets), self.value(), self.view()
        # PyTorch gives no meaning to an operator whose operands overlap its target.
        source = source.clone() if source is target else source
        places, model = self.places, self.model
        choices = [
            lambda: target.copy_(source),
            lambda: target.copy_(source),
            lambda: view(target).copy_(view(source)),
            lambda: view(target).sub_(view(source)),
            lambda: view(target).relu_(),
            lambda: view(target).fill_(0.5),
            lambda: target.index_copy_(0, places, source[:2]),
            lambda: target.index_copy_(0, places, target[2:].clone()),
            lambda: target.index_copy_(0, places, model.linear(target)[:2]),
            lambda: target.index_put_((places,), source[1:3]),
            lambda: target.index_add_(0, places, source[:2]),
            lambda: target[:, 1].index_copy_(0, places, source[0, :2]),
            lambda: target.cumsum_(0).div_(4),
            lambda: accumulate(source, model.linear.weight, target),
            lambda: model.counts.add_(1),
            lambda: model.counts.index_copy_(0, places, places),
            lambda: places.copy_((places + 1) % ROWS),
            lambda: self.extra.mul_(0.5).add_(source[0]),
        ]
        self.random.choice(choices)()

    def run(self):
        for _ in range(self.random.randrange(2, 9)):
            self.random.choice([self.compute, self.mutate])()
        results = [self.view()(self.value()) for _ in range(self.random.randrange(1, 4))]
        if self.random.random() < 0.2:
            self.model.a, self.model.inner.d = self.model.inner.d, self.value().clone()
        return results


def entry_point(seed):
    return lambda model, x, y, places, extra: Writer(seed, model, x, y, places, extra).run()


def state_of(model):
    return [x + 0 for x in model.buffers()]


def arguments(rows):
    return *torch.randn(2, *SHAPE).unbind(), torch.randperm(ROWS)[:2], torch.randn(rows, COLUMNS)


@pytest.mark.parametrize("seed", seeds(COUNT))
def test_generated_state(seed):
    model, chance = Model(), random.Random(seed)
    entries = {f"entry{n}": entry_point(f"{seed} {n}") for n in range(chance.randrange(1, 4))}
    is_dynamic, programs = seed % 3 == 0, aot.FxProgramsBuilder(copy.deepcopy(model))
    if seed % 4 == 0:
        aot.externalize_module_parameters(programs.root_module)
    for name, entry in entries.items():
        shapes = (None, None, None, {0: Dim.AUTO}) if is_dynamic else None
        programs.export_program(entry, args=arguments(3), dynamic_shapes=shapes, name=name)
    programs.export_program(state_of)
    data = aot.export(programs).compile(None, verify=False).map_memory()
    loaded = aot.load(data, parameters=model if seed % 4 == 0 else None)
    for name in chance.choices(list(entries), k=6):
        given = arguments(chance.randrange(2, 9) if is_dynamic else 3)
        ours, theirs = ([x.clone() for x in given] for _ in range(2))
        close(loaded.functions[name](*ours), entries[name](model, *theirs), 1e-3)
        close((ours, loaded.state_of()), (theirs, state_of(model)), 1e-3)

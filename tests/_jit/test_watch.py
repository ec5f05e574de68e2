"""A change to what a trace has read makes the next call trace again, and no other change does."""

import collections
import dataclasses
import functools
import gc
import operator
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from helpers import Function, N, build, compiled, run

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.kernel.wave.wave_sim import wave_sim

VECTOR = tkl.Memory[N, tkl.f32]
ONE = torch.ones(1)
Namespace = types.SimpleNamespace


def kernel_of(factor, traces=None, make=wave_sim):
    traces = [] if traces is None else traces

    @make()
    def scale(x: VECTOR, out: VECTOR):
        traces.append(None)
        tkw.write(tkw.read(x) * factor(), out)

    return scale


def result(kernel):
    return run(kernel, ONE, shape=1).item()


@dataclasses.dataclass
class Config:
    scale: float = 1.0
    step: int = 0

    @property
    def same(self):
        return self.scale

    def method(self):
        return self.same

    @functools.cached_property
    def cached(self):
        return self.scale

    def __float__(self):
        return float(self.scale)


class Derived(Config):
    def method(self):
        return super().method()


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.weight = 1.0, torch.nn.Parameter(torch.ones(1))

    def forward(self):
        return self.scale


class AttributeDict(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


class Proxy:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Intercepting(Config):
    def __getattribute__(self, name):
        return super().__getattribute__(name)


def scale_of(config, *, name="scale"):
    return getattr(config, name)


def local():
    own = threading.local()
    own.scale = 1.0
    return own


def new_class():
    class Settings:
        scale = 1.0

        @classmethod
        def of_class(cls):
            return cls.scale

        def of_type(self):
            return type(self).scale

    return Settings


def user_module():
    module = types.ModuleType("settings")
    exec("scale = 1.0\ndef get(): return scale", vars(module))
    return module


def scale(holder=lambda x: x):
    return lambda x: setattr(holder(x), "scale", 2.0)


def item(key, holder=lambda x: x):
    return lambda x: operator.setitem(holder(x), key, 2.0)


Pair = collections.namedtuple("Pair", "first second")
CASES = {
    "attribute": (Config, lambda c: c.scale, scale()),
    "nested": (lambda: Namespace(a=Config()), lambda c: c.a.scale, scale(lambda c: c.a)),
    "replaced": (
        lambda: Namespace(a=Config()),
        lambda c: c.a.scale,
        lambda c: setattr(c, "a", Config(2.0)),
    ),
    "slot": (Slotted, lambda c: c.scale, scale()),
    "property": (Config, lambda c: c.same, scale()),
    "cached property": (Config, lambda c: c.cached, lambda c: setattr(c, "cached", 2.0)),
    "method": (Derived, lambda c: c.method(), scale()),
    "method replaced": (Config, lambda c: c.method(), lambda c: setattr(c, "method", lambda: 2)),
    "bound method": (lambda: Config().method, lambda f: f(), scale(lambda f: f.__self__)),
    "operator": (Config, lambda c: float(c), scale()),
    "helper": (Config, lambda c: scale_of(c), scale()),
    "starred": (Config, lambda c: scale_of(*[c]), scale()),
    "either": (Config, lambda c: (c if c.step == 0 else None).scale, scale()),
    "partial": (
        lambda: functools.partial(scale_of, Config()),
        lambda f: f(),
        scale(lambda f: f.args[0]),
    ),
    "default": (
        lambda: lambda c=Config(): c.scale,  # noqa: B008
        lambda f: f(),
        scale(lambda f: f.__defaults__[0]),
    ),
    "defaults": (lambda: lambda s=1: s, lambda f: f(), lambda f: setattr(f, "__defaults__", (2,))),
    "absent": (Namespace, lambda c: getattr(c, "scale", 1.0), scale()),
    "asdict": (Config, lambda c: dataclasses.asdict(c)["scale"], scale()),
    "vars": (Config, lambda c: vars(c)["scale"], scale()),
    "__dict__": (Config, lambda c: c.__dict__["scale"], scale()),
    "attrgetter": (Config, lambda c: operator.attrgetter("scale")(c), scale()),
    "equality": (Config, lambda c: 1 if c == Config() else 2, scale()),
    "proxy": (lambda: Proxy(Config()), lambda p: p.scale, scale(lambda p: p.inner)),
    "intercepted": (Intercepting, lambda c: c.scale, scale()),
    "thread's own": (local, lambda c: c.scale, scale()),
    "class": (new_class, lambda c: c.scale, scale()),
    "classmethod": (new_class, lambda c: c.of_class(), scale()),
    "new object": (new_class, lambda c: c().scale, scale()),
    "inherited": (lambda: new_class()(), lambda c: c.scale, scale(type)),
    "shadowed": (lambda: new_class()(), lambda c: c.scale, scale()),
    "type": (lambda: new_class()(), lambda c: c.of_type(), scale(type)),
    "module": (user_module, lambda m: m.scale, scale()),
    "module's function": (user_module, lambda m: m.get(), scale()),
    "dict": (lambda: {"s": 1.0}, lambda d: d["s"], item("s")),
    "get": (dict, lambda d: d.get("s", 1.0), item("s")),
    "in": (dict, lambda d: 2 if "s" in d else 1, item("s")),
    "values": (lambda: {"s": 1.0}, lambda d: sum(d.values()), item("s")),
    "keywords": (lambda: {"scale": 1.0}, lambda d: Config(**d).scale, item("scale")),
    "attribute dict": (lambda: AttributeDict(scale=1.0), lambda d: d.scale, scale()),
    "user dict": (lambda: collections.UserDict(s=1.0), lambda d: d["s"], item("s")),
    "list": (lambda: [0, 1.0], lambda xs: xs[-1], item(1)),
    "longer list": (lambda: [1.0], lambda xs: xs[-1], lambda xs: xs.append(2.0)),
    "length": (lambda: [0], lambda xs: len(xs), lambda xs: xs.append(0)),
    "set": (lambda: {1}, lambda xs: max(xs), lambda xs: xs.add(2)),
    "loop": (lambda: [Config()], lambda xs: sum(c.scale for c in xs), scale(lambda xs: xs[0])),
    "named tuple": (lambda: Pair(0, Config()), lambda p: p.second.scale, scale(lambda p: p[1])),
    "array": (lambda: np.ones(3), lambda a: float(a[1]), item(1)),
    "tensor": (lambda: torch.ones(3), lambda t: t[1].item(), item(1, lambda t: t.data)),
    "large tensor": (lambda: torch.ones(9999), lambda t: t[1].item(), item(1)),
    "shape": (lambda: torch.ones(1), lambda t: t.shape[0], lambda t: t.resize_(2)),
    "layer": (Layer, lambda m: m(), scale()),
    "parameter": (Layer, lambda m: m.weight.item(), item(0, lambda m: m.weight.data)),
    "layers": (
        lambda: torch.nn.ModuleList([Layer()]),
        lambda m: m[0].scale,
        scale(lambda m: m[0]),
    ),
    "training": (Layer, lambda m: 1 if m.training else 2, lambda m: m.eval()),
}


@pytest.mark.parametrize("name", CASES)
def test_a_change_is_noticed(name):
    make, read, change = CASES[name]
    held, traces = make(), []
    kernel = kernel_of(lambda: read(held), traces)
    assert result(kernel) == 1
    outline = kernel._signature()
    assert result(kernel) == 1 and kernel._signature() is outline
    change(held)
    assert result(kernel) == 2


def test_an_import_and_the_environment(monkeypatch):
    monkeypatch.setitem(sys.modules, "settings", settings := user_module())

    def factor():
        from settings import scale

        return scale * int(os.environ.get("FACTOR", "1"))

    kernel = kernel_of(factor)
    assert result(kernel) == 1
    settings.scale = 2.0
    assert result(kernel) == 2
    monkeypatch.setenv("FACTOR", "3")
    assert result(kernel) == 6


def test_every_door_has_the_new_value():
    config = Config()
    kernel = kernel_of(lambda: config.scale, make=tkw.wave)
    layer = tkw.torch_op(kernel)
    for config.scale in (1.0, 2.0):
        assert (
            result(kernel) == result(kernel) == result(build(kernel, dynamic=[N])) == config.scale
        )
        x = torch.ones(1, requires_grad=True)
        layer(x).backward()
        assert layer(ONE) == x.grad == compiled(Function(layer), ONE)(ONE) == config.scale


def test_other_changes_do_not_trace_again():
    config, state, layer, counts = Config(), {"scale": 1.0, "step": 0}, Layer(), [0]

    def product(config, state):
        counts[0] += 1
        return config.scale * state["scale"] if config is not None else 0

    kernel = kernel_of(lambda: product(config, state) * layer.weight.shape[0], make=tkw.wave)
    assert result(kernel) == 1
    before = counts[0]
    config.step = state["step"] = layer.scale = 5
    layer.weight.data += 1
    config.scale = float("1")
    assert result(kernel) == 1 and counts[0] == before


def test_a_kernel_that_watches_its_owner_is_freed():
    owner = Config()
    owner.kernel = kernel_of(functools.partial(scale_of, owner))
    assert result(owner.kernel) == 1
    owner = weakref.ref(owner)
    gc.collect()
    assert owner() is None

import pytest
import torch
from helpers import Function, close, same
from torch import nn

from wave_lang import aot
from wave_lang.aot import IREE, AbstractF32, AbstractIndex, AbstractTensor, CompiledModule, jittable
from wave_lang.errors import ArgumentError, ExportError, OptionError


def loaded(module, **options):
    return aot.load(aot.export(module).compile(None).map_memory(), **options)


def test_a_training_step_updates_globals():
    layer, x, y = nn.Linear(3, 2), torch.randn(5, 3), torch.randn(5, 2)

    def loss(weights, x, y):
        return (torch.func.functional_call(layer, weights, x) - y).square().mean()

    class Trainer(CompiledModule):
        weights = aot.export_parameters(layer, mutable=True)
        steps = aot.export_global(AbstractIndex, mutable=True)
        predict = jittable(layer.forward)

        @jittable
        def descend(weights, x, y, rate):
            gradients = torch.func.grad(loss)(weights, x, y)
            return {name: w - rate * gradients[name] for name, w in weights.items()}

        def step(self, x=AbstractTensor(None, 3), y=AbstractTensor(None, 2), rate=AbstractF32):
            self.weights = self.descend(self.weights, x, y, rate)
            self.steps = self.steps + 1
            return self.steps, rate * 2

        def clear_bias(self):
            self.weights["bias"] = torch.zeros(2)

        def main(self, x=AbstractTensor(None, 3)):
            return {"y": self.predict(x), "bias": self.weights["bias"]}

    model, optimiser = loaded(Trainer), torch.optim.SGD(layer.parameters(), 0.25)
    for count in (1, 2):
        assert model.step(x, y, 0.25) == (count, 0.5)
        optimiser.zero_grad()
        loss(dict(layer.named_parameters()), x, y).backward()
        optimiser.step()
    close(model(x[:1]), {"y": layer(x[:1]).detach(), "bias": layer.bias.detach()})
    model.clear_bias()
    same(model(x)["bias"], torch.zeros(2))
    with pytest.raises(ArgumentError, match="must agree with"):
        model.step(x, y[:3], 0.25)
    with pytest.raises(ArgumentError, match="argument 'rate' is 'fast'"):
        model.step(x, y, "fast")


def test_intrinsics_with_dynamic_shapes():
    class Blocks(CompiledModule):
        def main(self, x=AbstractTensor(None, 4), start=AbstractIndex, count=AbstractIndex):
            rows = IREE.tensor_dim(x, 0)
            part = IREE.tensor_slice(x, (start, count), (0, 4))
            canvas = IREE.tensor_splat(rows + 1, 4, value=rows, dtype=torch.float32)
            found = IREE.tensor_update(canvas, part, 1, 0)
            return IREE.tensor_reshape(found, 2, (rows + 1) * 2), IREE.tensor_dim(
                part, 0, dtype=torch.int32
            )

    model, x = loaded(Blocks), torch.randn(5, 4)
    expected = torch.full((6, 4), 5.0)
    expected[1:3] = x[3:]
    same(model(x, 3, 2), (expected.view(2, 12), 2))
    for start, count in ((4, 2), (-1, 1), (0, -1)):
        with pytest.raises(ArgumentError, match="tensor_slice"):
            model(x, start, count)


def test_closures_programs_and_external_globals():
    total, layer = torch.zeros(2), nn.Linear(2, 2).bfloat16()
    program = torch.export.export(Function(lambda x, y: x - y), (torch.ones(2), torch.ones(2)))

    class Counter(CompiledModule, export_name="counting"):
        state = aot.export_global(total, mutable=True)
        weights = aot.export_parameters(layer, external=True, name_mapper=str.upper)
        _subtract = program

        @jittable
        def add(x):
            total.add_(layer(x.bfloat16()))
            return x.mul_(2)

        def main(self, x=AbstractTensor(2)):
            doubled = self.add(x)
            return self._subtract(self.state, doubled), x

    weights = {f"WEIGHTS.{name.upper()}": x for name, x in layer.state_dict().items()}
    model, x = loaded(Counter, parameters=weights), torch.ones(2)
    for count in (1, 2):
        close(model(x), (count * layer(x.bfloat16()).detach().float() - 2, x), 1e-2)
    same(total, torch.zeros(2))


@pytest.mark.parametrize("phase", ["torch-ir", "full"])
def test_a_module_compiles_from_any_phase(phase):
    layer, x = nn.Linear(4, 3).requires_grad_(False), torch.randn(2, 4)

    class Picker(CompiledModule):
        pick = jittable(lambda x, at: layer(x)[at])

        @CompiledModule.signature_info(arg_device={1: aot.DeviceAffinity(1)})
        def main(self, x=AbstractTensor(2, 4), at=AbstractTensor(1, dtype=torch.int64)):
            return self.pick(x, at)

    instance = Picker(import_to=phase)
    assert ("!torch.vtensor" in str(CompiledModule.get_mlir_module(instance))) == (phase != "full")
    model = aot.load(aot.ExportOutput(None, instance).compile(None).map_memory())
    close(model(x, torch.tensor([-1])), layer(x)[1:])
    with pytest.raises(ArgumentError, match="out of range"):
        model(x, torch.tensor([2]))


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (lambda self, x: setattr(self, "fixed", x), "is a constant"),
        (lambda self, x: setattr(self, "state", x), r"AbstractTensor\(3, dtype=torch.float32\)"),
        (lambda self, x: torch.sin(x), "cannot compute with a traced tensor"),
        (lambda self, x: x + x, "cannot compute with a traced tensor"),
        (lambda self, x: bool(IREE.tensor_dim(x, 0)), "not known yet"),
        (lambda self, x: IREE.tensor_slice(x, (2, 2)), "reaches outside axis 0"),
        (lambda self, x: IREE.tensor_reshape(x, 2, 2), "more elements"),
        (lambda self, x: IREE.tensor_dim(x, 1), "no axis 1"),
    ],
)
def test_a_mistake_in_a_trace_names_its_line(body, problem):
    class Wrong(CompiledModule):
        fixed = aot.export_global(torch.ones(3))
        state = aot.export_global(torch.ones(4), mutable=True)

        def main(self, x=AbstractTensor(3)):
            return body(self, x)

    with pytest.raises(ExportError, match=rf"test_compiled_module.py:\d+: .*{problem}"):
        Wrong()


def test_mistakes_in_a_class():
    for member, problem in [(3, "of type int"), (lambda self, x: x, "parameter 'x'")]:
        with pytest.raises(TypeError, match=problem):
            CompiledModule.create_from_dict("Wrong", {"main": member})
    with pytest.raises(ExportError, match="outside a trace"):
        IREE.tensor_empty(2)
    with pytest.raises(OptionError, match="import_to"):
        CompiledModule.create_from_dict("Empty", {})(import_to="half")
    with pytest.raises(AttributeError, match="cannot call each other"):
        CompiledModule.create_from_dict(
            "Calls", {"f": lambda self: None, "g": lambda self: self.f()}
        )()

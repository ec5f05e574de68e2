"""`compile` compares its result with PyTorch's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, Holder, close, same
from torch import nn

from wave_lang import aot
from wave_lang.errors import CompileError


def mistaken(model, *args, **options):
    """Exported with a tanh that is off by a hundredth."""
    with aot.extend_aot_decompositions() as table:
        table[torch.ops.aten.tanh.default] = lambda x: torch.sigmoid(2 * x) * 2.02 - 1.01
        return aot.export(model, args=args, **options)


def test_a_wrong_model_is_not_written_and_its_first_wrong_layer_is_named(tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Tanh(), nn.Linear(8, 3))
    exported = mistaken(model, torch.randn(5, 8), dynamic_shapes=({0: torch.export.Dim("n")},))
    (path := tmp_path / "model.vmfb").write_text("old")
    with pytest.raises(
        CompileError, match=r"(?s)result 0 of 'main' is off.*differs is '2' \(aten.tanh"
    ):
        exported.compile(path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]
    exported.compile(path, verify=False)
    assert aot.load(path)(torch.ones(2, 8)).shape == (2, 3)


def test_a_model_for_a_gpu_is_checked_if_the_machine_has_one():
    with pytest.raises(CompileError, match=r"(?s)is off by.*aten.tanh"):
        mistaken(nn.Tanh(), torch.randn(30)).compile(None, target="vulkan")


def test_state_that_goes_wrong_is_seen_in_a_later_call():
    def forward(self, x):
        found = self.last + 0, torch.rand(3)
        self.last.copy_(x.tanh())
        return found

    with pytest.raises(CompileError, match=r"(?s)in call 2.*self.last.copy_"):
        mistaken(Holder(forward, last=torch.zeros(4)), torch.randn(4)).compile(None)


@pytest.mark.parametrize("is_external", [False, True])
def test_the_model_the_examples_and_the_generator_stay_as_they_were(is_external, caplog):
    def forward(self, x):
        self.count += 1
        return F.dropout(self.norm(self.linear(x.mul_(2)))), x * self.count

    model = Holder(forward, linear=nn.Linear(4, 4), norm=nn.BatchNorm1d(4), count=torch.zeros(4))
    if is_external:
        aot.externalize_module_parameters(model)
    exported = aot.export(model, args=(x := torch.randn(3, 4),))
    with torch.no_grad():
        model.linear.weight.add_(1), model.count.add_(5), x.add_(1)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    exported.compile(None)
    same((model.state_dict(), x, torch.get_rng_state()), before)
    assert "not verified" not in caplog.text


def discrete(linear, x):
    y = linear(x)
    nothing = y - x @ linear.weight.t().flip(0).flip(0).double().to(x.dtype) - linear.bias
    nothing = nothing + (y.sum(0) - y.flip(0).sum(0))
    chosen = y.relu().topk(60, sorted=False).indices
    drawn = torch.multinomial(y.float().softmax(-1), 1)
    return nothing, nothing > 0, nothing.argmax(-1), y[nothing > 0], chosen, y.gather(1, drawn)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_ties_and_chance_raise_no_alarm(dtype, caplog):
    model = Function(discrete, nn.Linear(300, 64)).to(dtype)
    aot.export(model, args=(torch.randn(50, 300, dtype=dtype),)).compile(None)
    assert "not verified" not in caplog.text


def test_what_pytorchs_own_sum_loses_raises_no_alarm():
    x, pool = torch.full((1, 1, 1080, 1920), 0.7), nn.AvgPool2d((1080, 1920))
    assert abs(pool(x) - 0.7) > 1e-3
    close(aot.load(aot.export(pool, args=(x,)).compile(None).map_memory())(x).item(), 0.7, 1e-6)


def test_plain_examples_that_leave_a_result_open_raise_no_alarm():
    def function(x, places):
        rows = torch.zeros(4, 3).index_copy_(0, places, x)
        return rows, torch.fft.rfft(places[:48] + 1.0).angle()

    args = torch.randn(5000, 3), torch.zeros(5000, dtype=torch.int64)
    assert aot.export(Function(function), args=args).compile(None).map_memory()


def test_quantisation_and_uninitialised_examples_raise_no_alarm(caplog):
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 8))
    garbage = torch.randint(-(2**31), 2**31, (9, 64), dtype=torch.int32).view(torch.float32)
    for x in (torch.randn(9, 64), garbage):
        aot.export(model, args=(x,), weight_dtype=torch.int8).compile(None)
    assert "not verified" not in caplog.text


def test_what_cannot_be_checked_is_logged(caplog):
    class Traced(aot.CompiledModule):
        def main(self, x=aot.AbstractTensor(3)):
            return x

    x = torch.randn(3)
    mistaken(nn.Tanh(), x).compile(None, target_cpu="aarch64")
    mistaken(nn.Tanh(), x.to("meta")).compile(None)
    aot.export(Traced).compile(None)
    edited = mistaken(nn.Tanh(), x)
    edited.mlir_module.attributes["my.mark"] = edited.mlir_module.attributes["sym_name"]
    edited.compile(None)
    aot.export(nn.Embedding(2, 2), args=(torch.tensor([5]),)).compile(None)
    reasons = [x.getMessage() for x in caplog.records if x.name == "wave_lang.aot"]
    words = "this CPU lacks", "meta device", "no examples", "edited", "IndexError"
    assert all(word in reason for word, reason in zip(words, reasons, strict=True))

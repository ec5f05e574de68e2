"""A deep model is decomposed by its distinct operators, where that is right."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import close
from torch import nn

from wave_lang import aot
from wave_lang._export.functional import repeats


def in_place(self, x):
    y = (x * 2).relu_()
    y += x.T.T
    return F.dropout(y, training=False).chunk(2, 1)[0].repeat(1, 2).softmax(1)


def with_state(self, x):
    old = self.total.clone()
    self.total.add_(x.sum(0)).mul_(0.5)
    return (x + old - self.total[None]).tanh()


def through_a_view(self, x):
    y = x.sin()
    y[:, 1] = 0
    return y


def under_a_view(self, x):
    y = x.sin()
    view = y[:, :1]
    return y.add_(1) * view * 0.2


class Deep(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.total = layer, nn.Buffer(torch.zeros(4))

    def forward(self, x):
        for _ in range(60):
            x = self.layer(self, x)
        return x


@pytest.mark.parametrize("layer", [in_place, with_state, through_a_view, under_a_view])
def test_writes_keep_their_meaning(layer, monkeypatch):
    finished, real = [], repeats._finished
    monkeypatch.setattr(repeats, "_finished", lambda *x: finished.append(x) or real(*x))
    model, shapes = Deep(layer), ({0: torch.export.Dim.DYNAMIC},)
    exported = aot.export(copy.deepcopy(model), args=(torch.randn(3, 4),), dynamic_shapes=shapes)
    assert bool(finished) == (layer in (in_place, with_state))
    loaded = aot.load(exported.compile(None, verify=False).map_memory())
    for x in (torch.randn(5, 4), torch.randn(1, 4)):
        close(loaded(x), model(x), 1e-3)

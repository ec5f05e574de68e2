"""Operators of `torch.library`, whose code an export cannot see."""

import re

import pytest
import torch
from helpers import Function, close, compiled

from wave_lang import aot
from wave_lang.errors import CompileError


@torch.library.custom_op("test_foreign_operators::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() / 2)


halved.register_fake(torch.empty_like)


def test_the_refusal_names_a_cure_that_works():
    model, x = Function(lambda x: halved(x) + 1), torch.randn(5)
    entry = "table[torch.ops.test_foreign_operators.halved.default] = function"
    with pytest.raises(CompileError, match=re.escape(entry)):
        compiled(model, x)
    with aot.extend_aot_decompositions() as table:
        table[torch.ops.test_foreign_operators.halved.default] = lambda x: x * 0.5
        loaded = compiled(model, x)
    close(loaded(x), model(x))

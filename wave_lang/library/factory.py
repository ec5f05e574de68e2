"""Makes an operator of a kernel whose parameters depend on the variant."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from wave_lang.frontend.annotations import Memory
from wave_lang.frontend.constraints import Constraint
from wave_lang.frontend.definition import Definition
from wave_lang.frontend.symbols import index_symbol
from wave_lang.ir.dtypes import DataType
from wave_lang.torch_ops.operator import KernelOperator

Declaration = tuple[Sequence[str], DataType]


def make_operator(
    body: Callable[..., None],
    reference: Callable[..., Any],
    parameters: Mapping[str, Declaration | None],
    constraints: Sequence[Constraint] = (),
) -> KernelOperator:
    """Both functions take the parameters that are not None, by keyword. Results come last."""
    present = {name: declared for name, declared in parameters.items() if declared}

    def kernel(*arguments: Any) -> None:
        body(**dict(zip(present, arguments, strict=True)))

    def positional_reference(*inputs: Tensor) -> Any:
        return reference(**dict(zip(present, inputs, strict=False)))

    signature = [
        inspect.Parameter(
            name,
            inspect.Parameter.POSITIONAL_ONLY,
            annotation=Memory.__class_getitem__((*map(index_symbol, dims), dtype)),
        )
        for name, (dims, dtype) in present.items()
    ]
    kernel.__name__ = body.__name__
    kernel.__signature__ = inspect.Signature(signature)  # type: ignore[attr-defined]
    return KernelOperator(Definition(kernel, constraints, {}), {}, reference=positional_reference)

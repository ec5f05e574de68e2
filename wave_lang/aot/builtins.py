"""What the body of a `CompiledModule` is written with."""

from wave_lang._turbine.abstract import (
    AbstractBool,
    AbstractF32,
    AbstractF64,
    AbstractI32,
    AbstractI64,
    AbstractIndex,
    AbstractTensor,
    abstractify,
    export_buffers,
    export_global,
    export_global_tree,
    export_parameters,
)
from wave_lang._turbine.intrinsics import IREE
from wave_lang._turbine.jittable import jittable

__all__ = [
    "IREE",
    "AbstractBool",
    "AbstractF32",
    "AbstractF64",
    "AbstractI32",
    "AbstractI64",
    "AbstractIndex",
    "AbstractTensor",
    "abstractify",
    "export_buffers",
    "export_global",
    "export_global_tree",
    "export_parameters",
    "jittable",
]

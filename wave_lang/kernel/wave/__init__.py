"""`tkw`: the decorator, the operations and the constraints."""

from wave_lang.frontend.constraints import Assumption, Constraint, HardwareConstraint, MMAType, TilingConstraint, WaveConstraint, WorkgroupConstraint
from wave_lang.frontend.mapping import IndexMapping
from wave_lang.ir.dtypes import i1
from wave_lang.language.elementwise import abs, atan2, cast, cbrt, cos, eq, erf, exp, exp2, ge, gt, le, log, log2, log10, lt, maximum, minimum, ne, powf, reciprocal, remf, round, roundeven, rsqrt, select, sin, sinh, softsign, sqrt, tanh, tanh_approx
from wave_lang.language.kernel import wave
from wave_lang.language.loops import iterate
from wave_lang.language.memory import read, write
from wave_lang.language.tiles import Register, apply_expr, broadcast, max, min, mma, permute, register, scalar, self_index, sum
from wave_lang.torch_ops.operator import torch_op

__all__ = ["Assumption", "Constraint", "HardwareConstraint", "IndexMapping", "MMAType", "Register", "TilingConstraint", "WaveConstraint", "WorkgroupConstraint", "abs", "apply_expr", "atan2", "broadcast", "cast", "cbrt", "cos", "eq", "erf", "exp", "exp2", "ge", "gt", "i1", "iterate", "le", "log", "log10", "log2", "lt", "max", "maximum", "min", "minimum", "mma", "ne", "permute", "powf", "read", "reciprocal", "register", "remf", "round", "roundeven", "rsqrt", "scalar", "select", "self_index", "sin", "sinh", "softsign", "sqrt", "sum", "tanh", "tanh_approx", "torch_op", "wave", "write"]

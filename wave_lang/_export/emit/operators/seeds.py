"""The seed of a module's random operators: a global that each draw advances."""

from __future__ import annotations

from wave_lang._codegen.mlir.host import TensorValue
from wave_lang._export.emit.operators.tensors import TensorCode
from wave_lang._runtime.vmfb import SET_SEED

SEED = "__seed"
DECLARATIONS = f"""util.global private mutable @{SEED} = 0 : i64
util.func public @{SET_SEED}(%seed: i64) {{
  util.global.store %seed, @{SEED} : i64
  util.return
}}"""


def next_seed(code: TensorCode) -> TensorValue:
    seed = code.fixed(f"util.global.load @{SEED} : i64", "i64")
    code.statement(f"util.global.store {code.op('arith.addi', seed, 1)}, @{SEED} : i64")
    return code.tensor(f"flow.tensor.splat {seed} : tensor<i64>", (), "i64")

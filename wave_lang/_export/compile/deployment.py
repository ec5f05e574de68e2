"""What a module asks of the machine that runs it: parameters, devices, features and memory."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from wave_lang._codegen.cpu.dot_instructions import features_in
from wave_lang._codegen.cpu.features import feature_guard
from wave_lang._export.emit.operators.seeds import SEED
from wave_lang._export.mlir import conversion
from wave_lang._export.mlir.building import attribute, barrier, body_of, inside, ir, nested
from wave_lang._export.mlir.module import Module, replace
from wave_lang._export.mlir.weights import ALIASES, DTYPE
from wave_lang._export.plan.inlining import global_of, reachable

_NAMED = re.compile(
    r'#(?:flow|stream)\.parameter\.named<(?:("(?:[^"\\]|\\.)*")::)?("(?:[^"\\]|\\.)*")'
)


def parameter_key(module: Module, value: Any) -> list[str] | None:
    """The scope and the name, if the attribute stands for an external weight."""
    is_data = value in module.weights.data or isinstance(
        value, ir.DenseElementsAttr | ir.DenseResourceElementsAttr
    )
    match = None if is_data else _NAMED.match(str(value))
    return match and [ir.Attribute.parse(x or '""', value.context).value for x in match.groups()]


def external_parameters(module: Module) -> list[dict[str, Any]]:
    found = []
    for op in module.members("util.global"):
        own = op.attributes
        if named := parameter_key(module, attribute(op, "initial_value")):
            scope, key = named
            kind, aliases = own["type"].value, attribute(op, ALIASES) or ()
            is_tensor = isinstance(kind, ir.RankedTensorType)
            found.append(
                {
                    "scope": scope,
                    "names": [key, *(alias.value for alias in aliases)],
                    "shape": list(kind.shape) if is_tensor else [],
                    "element": str(kind.element_type if is_tensor else kind),
                    **({"dtype": own[DTYPE].value} if DTYPE in own else {}),
                }
            )
    return found


def has_state(module: Module) -> bool:
    """The seed is none, since each call is given a new one."""
    named = module.symbols("util.global").items()
    return any("is_mutable" in op.attributes and name != SEED for name, op in named)


def is_random(module: Module, function: Any) -> bool:
    is_declared = SEED in module.symbols("util.global")
    return is_declared and any(global_of(op) == SEED for op in reachable(module, function))


def use_one_device(module: Module) -> None:
    """Drops the placement of arguments, globals and transfers."""
    for op in list(nested(module.operation)):
        own = op.attributes
        if op.name in ("flow.tensor.transfer", "flow.tensor.barrier"):
            replace(op, [op.operands[0]])
        elif op.name == "util.global" and "stream.affinity" in own:
            del own["stream.affinity"]
        elif op.name in ("func.func", "util.func") and "arg_attrs" in own:
            kept = (
                {x.name: x.attr for x in each if x.name != "iree.abi.affinity"}
                for each in own["arg_attrs"]
            )
            with op.context:
                own["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in kept])
        elif op.name.startswith("hal.tensor.") and "affinity" in own:
            del own["affinity"]


def drop_size_assumptions(module: Module) -> None:
    """IREE would trust them, and remove the checks of those very sizes."""
    for op in reversed(list(nested(module.operation))):
        if op.name in ("torch.bind_symbolic_shape", "torch.symbolic_int"):
            op.erase()


def require_features(module: Module, cpu: str, features: Collection[str]) -> None:
    """Loading the module then fails on a CPU that lacks one, under any runtime."""
    first = next(iter(body_of(module.operation).operations), None)
    module.merge(feature_guard(cpu, features))
    if first is not None:
        module.members("util.initializer")[-1].move_before(first)


def dot_features(module: Module) -> set[str]:
    """What the kernels need of the CPU, beyond what the module is compiled for."""
    return {x for op in module.members("hal.executable.source") for x in features_in(str(op))}


def scratch_bytes(module: Module) -> int:
    """The most that a CPU kernel in the module needs on each worker."""
    pattern = re.compile(
        r"memref\.alloc\(\).*memref<(\d+)x[a-z]+(\d+), #iree_codegen\.workgroup_local>"
    )
    blocks = (pattern.findall(str(op)) for op in module.members("hal.executable.source"))
    return max((sum(int(n) * int(bits) // 8 + 64 for n, bits in own) for own in blocks), default=0)


def wait_around_loops(module: Module) -> None:
    """The host waits for a loop's tensors, which cuts the chains that IREE's analysis follows."""

    def awaited(value: Any) -> Any:
        if not str(value.type).startswith("!torch.vtensor"):
            return value
        return conversion.to_torch(barrier(conversion.to_native(value)), value.type)

    for op in list(nested(module.operation)):
        if op.name in ("torch.prim.Loop", "torch.prim.Loop.condition"):
            with inside(op):
                for position, value in enumerate(list(op.operands)):
                    op.operands[position] = awaited(value)

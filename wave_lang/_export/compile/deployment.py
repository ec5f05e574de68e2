"""What a module asks of the machine that runs it: parameters, devices, features and memory."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from wave_lang._codegen.cpu.features import feature_guard
from wave_lang._codegen.mlir.executable import Executable
from wave_lang._codegen.mlir.requirements import Requirements, read_requirements
from wave_lang._export.compile.target import ModuleTarget
from wave_lang._export.emit.operators.seeds import SEED
from wave_lang._export.mlir import conversion
from wave_lang._export.mlir.building import attribute, barrier, body_of, inside, ir, nested
from wave_lang._export.mlir.module import Module, replace
from wave_lang._export.mlir.weights import ALIASES, DTYPE
from wave_lang._export.plan.inlining import global_of, reachable
from wave_lang._export.plan.prepacking import parameter_key
from wave_lang._export.types import TorchType

Executables = Mapping[str, Executable]
"""The kernels that we have put into a module, by symbol."""
_NONE: Executables = {}


def external_parameters(module: Module) -> list[dict[str, object]]:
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


def is_random(module: Module, function: ir.Operation) -> bool:
    is_declared = SEED in module.symbols("util.global")
    return is_declared and any(global_of(op) == SEED for op in reachable(module, function))


def use_one_device(module: Module) -> None:
    """Drops the placement of arguments, globals and transfers."""
    for op in nested(module.operation):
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
    for op in reversed(nested(module.operation)):
        if op.name in ("torch.bind_symbolic_shape", "torch.symbolic_int"):
            op.erase()


def bind_to_target(module: Module, target: ModuleTarget) -> None:
    """Makes a lowered module one that only this target runs."""
    drop_size_assumptions(module)
    if not target.has_own_devices:
        use_one_device(module)
    if target.cpu:
        require_features(module, target.cpu, target.features)
    devices = target.kernels and target.kernels.device_targets
    if devices and not any("-hal-target-" in flag for flag in target.flags):
        module.set_attribute("hal.device.targets", devices)


def require_features(module: Module, cpu: str, features: Collection[str]) -> None:
    """Loading the module then fails on a CPU that lacks one, under any runtime."""
    first = next(iter(body_of(module.operation).operations), None)
    module.merge(feature_guard(cpu, features))
    if first is not None:
        module.members("util.initializer")[-1].move_before(first)


def _requirements(module: Module, executables: Executables) -> Iterator[Requirements]:
    """A `CustomOp` or a `Merger` may have brought a kernel as mere text."""
    for name, op in module.symbols("hal.executable.source").items():
        yield executables[name].requirements if name in executables else read_requirements(str(op))


def dot_features(module: Module, executables: Executables) -> set[str]:
    """What the kernels need of the CPU, beyond what the module is compiled for."""
    return {x for own in _requirements(module, executables) for x in own.features}


def scratch_bytes(module: Module, executables: Executables = _NONE) -> int:
    """The most that a CPU kernel in the module needs on each worker."""
    return max((x.local_memory_bytes for x in _requirements(module, executables)), default=0)


def wait_around_loops(module: Module) -> None:
    """The host waits for a loop's tensors, which cuts the chains that IREE's analysis follows."""

    def awaited(value: ir.Value) -> ir.Value:
        if not TorchType.of(value).is_tensor:
            return value
        return conversion.to_torch(barrier(conversion.to_native(value)), value.type)

    for op in nested(module.operation):
        if op.name in ("torch.prim.Loop", "torch.prim.Loop.condition"):
            with inside(op):
                for position, value in enumerate(list(op.operands)):
                    op.operands[position] = awaited(value)

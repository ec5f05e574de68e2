"""What every target offers. The layers above know a target only by this interface."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from torch import Tensor

from wave_lang._codegen.launch import Binary, Call, Runner, Signature
from wave_lang._codegen.mlir.executable import Executable
from wave_lang._codegen.report import Report
from wave_lang._codegen.scheduling import Scheduling
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Dense, Layout, Strided

if TYPE_CHECKING:
    from wave_lang._runtime._native import Launcher


@dataclass(frozen=True)
class Settings:
    """The options that code generation reads, under the names that `WaveCompileOptions` has."""

    func_name: str | None = None
    with_locations: bool = False
    compile_to_mlir: bool = False
    override_mlir: str | None = None
    print_ir_before: Sequence[str] = ()
    print_ir_after: Sequence[str] = ()
    scheduling: Scheduling | None = None
    """None leaves it to the compiler."""
    use_global_to_shared: bool = False
    minimize_shared_allocs: bool = True
    waves_per_eu: int | None = None
    denorm_fp_math_f32: str | None = None


@dataclass(frozen=True)
class Specialisation:
    """What one variant assumes of its arguments, beyond what the kernel's parameters say."""

    multiples: Mapping[str, int] = field(default_factory=dict)
    """What divides a variable. `x.address` is that of tensor `x`, in elements."""
    conditions: tuple[Expr, ...] = ()
    """Expressions of the sizes that are all 0."""
    with_tensor_maps: bool = True


class Target(ABC):
    """Something that runs kernels. Its `repr` has all that its code depends on."""

    pipelines_loops: ClassVar[bool] = False
    """Whether it reads `Settings.scheduling` and the hints that follow it."""

    @property
    @abstractmethod
    def name(self) -> str:
        """As `target=` gives it."""

    @abstractmethod
    def runner(self, signature: Signature, launcher: Launcher | None) -> Runner:
        """`launcher` is the kernel's own, if its calls go there before they reach Python."""

    def misplaced(self, tensor: Tensor) -> tuple[str, str] | None:
        """Why a tensor on its device cannot be an argument, and the cure."""
        return None if tensor.is_cpu else ("the kernel runs on the CPU", "move it with .cpu()")


class CompiledTarget(Target):
    """One that generates code. Each kernel that it is given has been through `lower_checks`."""

    takes_groups = False
    """Whether an export's fused primitives become its kernels, where IREE would generate them."""

    @property
    def arch(self) -> str:
        """What its code runs on, as a saved kernel records it."""
        return self.name

    @property
    @abstractmethod
    def driver(self) -> str:
        """As IREE's runtime names it."""

    @property
    @abstractmethod
    def iree_flags(self) -> list[str]: ...

    @property
    def device_targets(self) -> str | None:
        """A module's `hal.device.targets`, where no flag of IREE's can say what they are."""
        return None

    def missing_features(self, more: Iterable[str] = ()) -> list[str]:
        """Those that this machine's CPU lacks to run its code, which may need `more`."""
        return []

    def portable(self) -> CompiledTarget:
        """Without instructions that only some machines of its `arch` have."""
        return self

    def extensions(self) -> list[CompiledTarget]:
        """With instructions that only some machines of its `arch` have, the most first."""
        return []

    @abstractmethod
    def tuned(self, blocks: Mapping[str, int], lane: str | None) -> CompiledTarget: ...

    @abstractmethod
    def machine_name(self) -> str | None:
        """What a time on this machine holds for. None, if nothing here runs its code."""

    def layout_of(self, tensor: Tensor) -> Layout:
        """As the code will see it."""
        if tensor.is_contiguous():
            return Dense()
        units = (i for i in range(tensor.ndim) if tensor.stride(i) == 1 and tensor.size(i) > 1)
        return Strided(max(units, default=None))

    def specialisations(
        self, kernel: Kernel, settings: Settings, call: Call | None
    ) -> list[Specialisation]:
        """To try in order until one fits the call. Without a call, the first is the likeliest."""
        return [Specialisation()]

    def variants_to_save(
        self, kernel: Kernel, known: Sequence[Binary], compile: Callable[[Specialisation], Binary]
    ) -> Sequence[Binary]:
        """In the order in which a call should try them, each with its image."""
        return known

    @abstractmethod
    def lower(self, kernel: Kernel, settings: Settings) -> Executable:
        """Runs the passes and the emitter, for code that IREE's runtime dispatches."""

    @abstractmethod
    def standalone_module(self, kernel: Kernel, settings: Settings) -> str:
        """The MLIR of a module with one function, which dispatches the kernel."""

    @abstractmethod
    def compile(self, kernel: Kernel, settings: Settings, assumed: Specialisation) -> Binary:
        """A variant for its own runner."""

    @property
    @abstractmethod
    def binary_type(self) -> type[Binary]:
        """What `compile` gives, for the cache and the loader to make again."""

    @abstractmethod
    def assembly(self, binary: Binary, what: str) -> str: ...

    @abstractmethod
    def intermediates(self, binary: Binary, what: str) -> dict[str, bytes]:
        """LLVM's IR, the assembly and the object, by file name."""

    @abstractmethod
    def machine_code(self, binary: Binary, what: str) -> tuple[str, bytes]:
        """A file's suffix, and its content."""

    @abstractmethod
    def report(self, kernel: Kernel, settings: Settings, binary: Binary, isa: str) -> Report: ...

"""The errors that wave_lang raises. Each says what is wrong, where, and how to mend it."""

from __future__ import annotations

from wave_lang._location import Location as _Location
from wave_lang._location import caller as _caller

__all__ = [
    "ArgumentError",
    "BoundsError",
    "CheckError",
    "CompileError",
    "ConstraintError",
    "DTypeError",
    "ExportError",
    "KernelError",
    "KernelWarning",
    "LaunchError",
    "LoadError",
    "MappingError",
    "MissingSymbolError",
    "OptionError",
    "ShapeError",
    "SignatureError",
    "SimulationError",
    "UnsupportedError",
    "WaveError",
]


class WaveError(Exception):
    """The base of every error here. `problem` and `cure` are the two halves of the message."""

    def __init__(self, problem: str, cure: str = "") -> None:
        super().__init__(problem, cure)
        self.problem = problem
        self.cure = cure

    def __str__(self) -> str:
        return self.problem + (f"\n  Fix: {self.cure}" if self.cure else "")


class KernelError(WaveError, ValueError):
    """A mistake in a kernel or its constraints. `location` has the `file` and the `line`."""

    def __init__(self, problem: str, cure: str = "", at: _Location | None = None) -> None:
        super().__init__(problem, cure)
        self.location = at or _caller()

    def __str__(self) -> str:
        if self.location is None:
            return super().__str__()
        source = self.location.source
        return (
            f"{self.location}: {self.problem}"
            + (f"\n    {source}" if source else "")
            + (f"\n  Fix: {self.cure}" if self.cure else "")
        )


class SignatureError(KernelError):
    """A kernel's parameter or its annotation is malformed."""


class ConstraintError(KernelError):
    """Constraints are missing, contradict each other or do not fit the kernel."""


class MissingSymbolError(KernelError):
    """A symbol has no value, and none can be taken from the arguments."""


class ShapeError(KernelError):
    """The dimensions of an operation's operands do not fit together."""


class DTypeError(KernelError, TypeError):
    """An operand has the wrong dtype, or is not a tile at all."""


class MappingError(KernelError):
    """An `IndexMapping` is malformed or does not fit its access."""


class UnsupportedError(KernelError, NotImplementedError):
    """The kernel uses something that the chosen target cannot do."""


class BoundsError(KernelError, RuntimeError):
    """With `use_bound_check`, an access had an address outside its memory, and skipped it."""


class CheckError(KernelError, RuntimeError):
    """A `tkw.check` failed, or an integer was divided by zero. The outputs hold no result."""


class SimulationError(KernelError, RuntimeError):
    """The simulator saw something that would give wrong results on a GPU."""


class KernelWarning(RuntimeWarning):
    """A kernel did something that is probably a mistake, or is run in a way that is slow."""


class ArgumentError(WaveError, ValueError, TypeError):
    """A call's argument does not fit. Nothing has been written."""


class OptionError(WaveError, ValueError):
    """A compile option has a value that cannot be honoured."""


class CompileError(WaveError, RuntimeError):
    """IREE, or one of our passes, failed on input that was accepted."""


class LaunchError(WaveError, RuntimeError):
    """A GPU or its driver is missing, or refused a kernel."""


class ExportError(WaveError, RuntimeError):
    """A model cannot be exported."""


class LoadError(WaveError, RuntimeError):
    """A compiled file is damaged, foreign, or built for another machine."""

"""Turns what stops a load or a call into an error of ours. IREE's statuses come only as text."""

from __future__ import annotations

import errno
import re

from wave_lang.errors import ArgumentError, LaunchError, LoadError, WaveError

FAULTS = (ValueError, RuntimeError, IndexError)
"""What IREE's statuses become."""
FAILURES = (*FAULTS, MemoryError, OSError)
"""Those, and how Python says that it is out of memory."""
# A status has its place in IREE's source, its code, and a message.
_STATUS = re.compile(
    r"(?:^|: )([A-Z][A-Z_]{3,})(?=;|$)(?:; (?!while )(.*?))?(?:; while |;? ?\n|;? ?$)"
)
_REFUSALS = ("INVALID_ARGUMENT", "FAILED_PRECONDITION", "OUT_OF_RANGE")
_NO_MEMORY = re.compile(r"can't allocate memory|out.of.(\w+.)?memory", re.IGNORECASE)
# Each has the runtime's version and then the file's, if it has any.
_MISMATCH = re.compile(
    r"version mismatch; (?:runtime supports|have) ([\d.]+)(?:, module has| but require) ([\d.]+)"
    r"|import function \S+ signature mismatch|unable to resolve required import"
)


class OutOfMemoryError(LaunchError, MemoryError):
    pass


def _status(error: Exception) -> tuple[str, str]:
    """IREE's code, if the error is one of its own, and the message."""
    if found := _STATUS.search(str(error)):
        return found[1], found[2] or ""
    return "", str(error).partition("\n")[0]


def reason(error: Exception) -> str:
    code, message = _status(error)
    return message or f"the driver reports {code.lower().replace('_', ' ')}"


def is_refusal(error: Exception) -> bool:
    """A guard or a check of the arguments says what it found, in words that are not a driver's."""
    code, message = _status(error)
    return code in _REFUSALS and bool(message) and not re.match("(CUDA|HIP) ", message)


def check_memory(error: Exception, what: str) -> None:
    """Raises if the error means that memory ran out, whether in IREE, PyTorch or Python."""
    code, message = _status(error)
    is_pythons = isinstance(error, MemoryError) or getattr(error, "errno", 0) == errno.ENOMEM
    is_allocation = code == "RESOURCE_EXHAUSTED" and "alloc" in message
    is_others = not is_refusal(error) and _NO_MEMORY.search(str(error))
    if not isinstance(error, WaveError) and (is_pythons or is_allocation or is_others):
        raise OutOfMemoryError(
            f"{what} ran out of memory", "free some, or use smaller arguments or weights"
        ) from None


def check_release(error: Exception, what: str) -> None:
    """Raises if the error means that the file and IREE's runtime are of different releases."""
    if not (found := _MISMATCH.search(str(error))):
        return
    own, files = ([int(x) for x in text.split(".") if x] for text in found.groups(""))
    if own < files:
        raise LoadError(
            f"this runtime is too old for {what}: {reason(error)}", "upgrade wave-lang-portable"
        ) from None
    raise LoadError(
        f"this runtime is too new for {what}, which is intact: {reason(error)}",
        "export the model again, or install the release that compiled it",
    ) from None


def refused(what: str, why: object) -> ArgumentError:
    return ArgumentError(f"{what} refused its arguments: {why}")


def failed(what: str, why: object) -> LaunchError:
    return LaunchError(
        f"{what} failed while it ran: {why}",
        "load it again; if it still fails, compile it on this machine, for this device",
    )


def not_started(what: str, why: object) -> LoadError:
    return LoadError(f"{what} cannot be started: {why}", "compile it again, on this machine")


def call_error(error: Exception, what: str) -> WaveError:
    """For one of `FAILURES` in a call."""
    if isinstance(error, WaveError):
        return error
    check_memory(error, what)
    return (refused if is_refusal(error) else failed)(what, reason(error))

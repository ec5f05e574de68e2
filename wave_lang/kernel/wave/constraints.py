"""The constraints."""

from wave_lang.frontend.constraints import (
    Assumption,
    Constraint,
    HardwareConstraint,
    MMAType,
    TilingConstraint,
    WaveConstraint,
    WorkgroupConstraint,
)

__all__ = [
    "Assumption",
    "Constraint",
    "HardwareConstraint",
    "MMAType",
    "TilingConstraint",
    "WaveConstraint",
    "WorkgroupConstraint",
]

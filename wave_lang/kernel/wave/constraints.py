"""The constraints."""

from wave_lang.frontend.constraints import (
    Assumption,
    Constraint,
    DeviceConstraint,
    GenericDot,
    HardwareConstraint,
    IteratorBindings,
    MMAOperand,
    MMAType,
    ReorderingConstraint,
    TilingConstraint,
    WaveConstraint,
    WorkgroupConstraint,
)

__all__ = [
    "Assumption",
    "Constraint",
    "DeviceConstraint",
    "GenericDot",
    "HardwareConstraint",
    "IteratorBindings",
    "MMAOperand",
    "MMAType",
    "ReorderingConstraint",
    "TilingConstraint",
    "WaveConstraint",
    "WorkgroupConstraint",
]

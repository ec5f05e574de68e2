"""The constraints."""

from wave_lang._language.constraints import (
    Assumption,
    Constraint,
    DeviceConstraint,
    GenericDot,
    GridConstraint,
    HardwareConstraint,
    IteratorBindings,
    MMAOperand,
    MMAType,
    ReorderingConstraint,
    ScaledMMAType,
    TilingConstraint,
    WaveConstraint,
    WorkgroupConstraint,
)

__all__ = [
    "Assumption",
    "Constraint",
    "DeviceConstraint",
    "GenericDot",
    "GridConstraint",
    "HardwareConstraint",
    "IteratorBindings",
    "MMAOperand",
    "MMAType",
    "ReorderingConstraint",
    "ScaledMMAType",
    "TilingConstraint",
    "WaveConstraint",
    "WorkgroupConstraint",
]

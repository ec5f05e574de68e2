"""Turns the arguments that several factories share into the library's forms, and into options."""

from collections.abc import Sequence

import torch

from wave_lang._jit.options import SchedulingType, WaveCompileOptions
from wave_lang._language.annotations import torch_dtype_to_wave
from wave_lang._language.constraints import MMAHint
from wave_lang._language.ops import schedules
from wave_lang._language.symbols import GLOBAL_ADDRESS_SPACE, sym
from wave_lang._library.gemms import Gemm
from wave_lang._library.ragged_attention import RaggedAttention
from wave_lang._library.shapes import AttentionShape
from wave_lang._library.templates import M, N, Template
from wave_lang.errors import OptionError
from wave_lang.kernel.wave.utils.general_utils import get_default_scheduling_params


def gemm_template(
    form: Gemm, dynamic_dims: bool | Sequence[bool], transposed: bool = False
) -> Template:
    flags = dynamic_dims if isinstance(dynamic_dims, Sequence) else [dynamic_dims] * 3
    if len(flags) != 3:
        raise OptionError(f"dynamic_dims is {dynamic_dims!r}", "give one bool, or three")
    dynamic = [dim for dim, flag in zip((M, N, sym.K), flags, strict=True) if flag]
    return form.kernel(transposed), form.subs(dynamic) | get_default_scheduling_params(), dynamic


def gemm_options(form: Gemm, compile_to_mlir: bool = False) -> WaveCompileOptions:
    subs = form.subs() | get_default_scheduling_params()
    return WaveCompileOptions(
        subs=subs, schedule=SchedulingType.MANUAL, compile_to_mlir=compile_to_mlir
    )


def prefetch_schedule(staggered: bool) -> schedules.WaveSchedule:
    def schedule() -> None:
        find, tags = schedules.get_node_by_tag_and_type, ("read_a", "read_b")
        reads = (
            schedules.partition_by_address_space(find(tag, schedules.Read), GLOBAL_ADDRESS_SPACE)
            for tag in tags
        )
        fetches, uses = zip(*reads, strict=True)
        with schedules.pipeline(schedules.get_node_by_tag("k_loop")) as loop:
            loop.set_stage([fetches, tuple(find(tag, schedules.Write) for tag in tags)])
            loop.set_stage([uses, (schedules.get_node_by_tag("mma"),)])
        if staggered:
            schedules.stagger(loop.KERNEL)

    return schedules.WaveSchedule(schedule)


def ragged_form(
    shape: AttentionShape,
    mfma_variant: MMAHint,
    shapes: Sequence[Sequence[int]],
    dtypes: Sequence[torch.dtype],
    waves: int = 4,
) -> RaggedAttention:
    """`shapes` are those of q, k, v and the result; `dtypes` those of inputs, result and sizes."""
    (q, k, v, c), (dtype, output, size) = shapes, map(torch_dtype_to_wave, dtypes)
    return RaggedAttention(shape, mfma_variant, q, k, v, c, dtype, output, size, waves)

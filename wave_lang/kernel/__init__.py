"""The kernel language, under the import paths of AMD's Wave."""

from wave_lang._runtime import installation

if installation.HAS_COMPILER:
    from wave_lang.kernel import lang, wave
else:
    installation.leave_out(f"{__name__}.wave")  # but for `compile.load_kernel`

__all__ = ["lang", "wave"]

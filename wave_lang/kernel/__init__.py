"""The kernel language, under the import paths of AMD's Wave."""

from wave_lang.kernel import lang, wave

__all__ = ["lang", "wave"]

"""Manual schedules."""

from wave_lang.language.schedules import wave_schedule

__all__ = ["wave_schedule"]

"""Manual schedules."""

from wave_lang._language.ops.schedules import wave_schedule

__all__ = ["wave_schedule"]

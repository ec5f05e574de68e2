"""Models that users have pickled name these layers by this path."""

from wave_lang._library.nn import WaveLinear as WaveLinear
from wave_lang._library.nn import WaveQuantLinear as WaveQuantLinear

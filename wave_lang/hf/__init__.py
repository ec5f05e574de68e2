"""Models of `transformers`, compiled for this CPU, with `from_pretrained` and `generate`."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ModuleNotFoundError(
        "wave_lang.hf needs transformers: pip install 'wave-lang-portable[hf]'"
    )

from wave_lang._hf.causal import WaveModelForCausalLM
from wave_lang._hf.encoder_decoder import WaveModelForSeq2SeqLM, WaveModelForSpeechSeq2Seq
from wave_lang._hf.plain import WaveModel

__all__ = [
    "WaveModel",
    "WaveModelForCausalLM",
    "WaveModelForSeq2SeqLM",
    "WaveModelForSpeechSeq2Seq",
]

"""`wave-lang transcribe`."""

from __future__ import annotations

import argparse
from typing import Any

from wave_lang._cli import sources
from wave_lang.errors import LoadError, OptionError


def _sound_in(path: str, rate: int) -> Any:
    """In one channel, at that rate."""
    import soundfile
    import soxr

    with open(path, "rb") as file:
        try:
            samples, own = soundfile.read(file, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise LoadError(
                f"{path} cannot be read as sound: {error.error_string}",
                "give a WAV, FLAC, Ogg or MP3 file",
            ) from None
    if not len(samples):
        raise LoadError(f"{path} has no samples", "give a recording")
    return soxr.resample(samples.mean(1), own, rate)


def run(options: argparse.Namespace) -> None:
    sources.require_transformers("a transcript")
    import transformers

    from wave_lang.hf import WaveModelForSpeechSeq2Seq

    processor = sources.preprocessor_of(options.model, transformers.AutoProcessor)
    if not isinstance(processor, transformers.WhisperProcessor):
        raise LoadError(
            f"{options.model} is not one of Whisper's models", "give one, as openai/whisper-base"
        )
    extractor = processor.feature_extractor
    sounds = [_sound_in(path, extractor.sampling_rate) for path in options.sounds]
    model = sources.compiled_model(WaveModelForSpeechSeq2Seq, options)
    for sound in sounds:
        is_long = len(sound) > extractor.n_samples
        inputs = extractor(
            sound,
            sampling_rate=extractor.sampling_rate,
            return_tensors="pt",
            return_attention_mask=True,
            truncation=False,
            padding="longest" if is_long else "max_length",
        )
        try:
            tokens = model.generate(**inputs, language=options.language, return_timestamps=is_long)
        except ValueError as error:
            if "language" not in str(error).lower():
                raise
            raise OptionError(
                f"--language is {options.language}: {str(error)[:200]}", "give a code, as en"
            ) from None
        print(processor.batch_decode(tokens, skip_special_tokens=True)[0].strip())

"""Models in int8 against onnxruntime, OpenVINO and faster-whisper, and the costs of starting.

Usage: python benchmarks/quantised.py [SUITE ...]. `whisper` needs espeak-ng, which speaks its text.
"""

import multiprocessing
import re
import statistics
import subprocess
import tempfile
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from difflib import SequenceMatcher
from functools import partial
from os import getpid
from pathlib import Path
from pydoc_data.topics import topics

import models
import peers
import soundfile
import soxr
import torch
import transformers as hf
from export_memory import resident_bytes
from generation import NAMES, original
from onnxruntime import quantization
from timing import main, race, report

from wave_lang import aot
from wave_lang.hf import WaveModelForCausalLM, WaveModelForSpeechSeq2Seq

RATE = 16000


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.feeds = iter([feed])

    def get_next(self):
        return next(self.feeds, None)


def _against_runtimes(case, is_static):
    """The peers run the file of onnxruntime's quantiser, in the form that it advises."""
    (label, (inputs, _)), *_ = case.runs.items()
    feed = {f"x{i}": x.numpy() for i, x in enumerate(inputs)}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        wide, narrow = Path(folder, "f32.onnx"), Path(folder, "int8.onnx")
        wide.write_bytes(peers.as_onnx(case.model, inputs, list(feed)))
        if is_static:
            unsigned = quantization.QuantType.QUInt8
            options = {"activation_type": unsigned, "per_channel": True, "reduce_range": True}
            quantization.quantize_static(wide, narrow, _Calibration(feed), **options)
        else:
            quantization.quantize_dynamic(wide, narrow, per_channel=True, reduce_range=True)
        sides = peers.runtimes_of(narrow.read_bytes(), feed)
    exported = aot.export(case.model, args=inputs, weight_format="int8")
    ours, exact = (
        partial(aot.load(exported.compile(None).map_memory()), *inputs),
        case.model(*inputs),
    )
    mine, *others = race([ours, *sides.values()], pause=0.05)
    report(
        f"{type(case.model.model).__name__} {label}", mine, min(others, key=statistics.median), 1.1
    )
    for (name, call), times in zip({"ours": ours, **sides}.items(), (mine, *others), strict=True):
        error = (torch.as_tensor(call()) - exact).norm() / exact.norm()
        print(f"    {name}: {statistics.median(times) * 1e3:.1f} ms, relative error {error:.4f}")


def minilm():
    _against_runtimes(models.minilm(), is_static=False)


def resnet50():
    _against_runtimes(models.resnet50(), is_static=True)


def _speech(folder):
    text = " ".join(topics["objects"].split()[6:110]).replace("*", "")
    subprocess.run(
        ["espeak-ng", "-s", "150", "-w", path := folder / "speech.wav", text], check=True
    )
    samples, rate = soundfile.read(path, dtype="float32")
    return soxr.resample(samples, rate, RATE)[: 30 * RATE]


def _transcribers(name, folder, sound):
    import ctranslate2.converters
    import faster_whisper

    files = ["tokenizer.json", "preprocessor_config.json"]
    converter = ctranslate2.converters.TransformersConverter(name, copy_files=files)
    converted = converter.convert(str(folder / "peer"), quantization="int8", force=True)
    peer = faster_whisper.WhisperModel(
        converted, compute_type="int8", cpu_threads=torch.get_num_threads()
    )
    processor = hf.AutoProcessor.from_pretrained(name)

    def by_generate(model):
        features = processor(sound, sampling_rate=RATE, return_tensors="pt")
        return processor.decode(
            model.generate(**features, language="en")[0], skip_special_tokens=True
        )

    def theirs():
        options = {"beam_size": 1, "temperature": 0, "without_timestamps": True}
        return "".join(x.text for x in peer.transcribe(sound, language="en", **options)[0])

    ours = WaveModelForSpeechSeq2Seq.from_pretrained(name, weight_format="int8", verify=False)
    exact = hf.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    return partial(by_generate, ours), theirs, partial(by_generate, exact)


def _words(text):
    """Without case and punctuation, as word error rates are counted."""
    return re.findall(r"[\w']+", text.lower())


def whisper():
    for name in ("openai/whisper-tiny", "openai/whisper-base"):
        with tempfile.TemporaryDirectory() as folder:
            *sides, exact = _transcribers(name, Path(folder), _speech(Path(folder)))
        report(name, *race(sides, rounds=3, pause=0.05), 1.2)
        words = _words(exact())
        print(f"    f32 has {len(words)} words")
        for label, side in zip(("ours", "faster-whisper"), sides, strict=True):
            same = SequenceMatcher(None, words, own := _words(side())).get_matching_blocks()
            print(f"    {label}: {sum(x.size for x in same)} of {len(own)} words are in f32's")


def _in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def _first_token(folder):
    start = time.perf_counter()
    WaveModelForCausalLM.from_pretrained(folder).generate(torch.arange(32)[None], max_new_tokens=1)
    return time.perf_counter() - start


def first_token():
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        WaveModelForCausalLM.from_pretrained(NAMES["360M"], weight_format="int8").save_pretrained(
            folder
        )
        print(f"360M in int8: compiled and checked in {time.perf_counter() - start:.0f} s")
        print(f"From its folder to the first token: {_in_new_process(_first_token, folder):.2f} s")


def _peak_of_export(folder):
    samples, done = [], threading.Event()

    def watch():
        while not done.wait(0.02):
            samples.append([resident_bytes(getpid(), x) for x in (True, False)])

    threading.Thread(target=watch, daemon=True).start()
    WaveModelForCausalLM.from_pretrained(folder, weight_format="int4", verify=False)
    done.set()
    return list(map(max, zip(*samples, strict=True)))


def memory():
    with tempfile.TemporaryDirectory() as folder:
        original("1B").bfloat16().save_pretrained(folder)
        size = sum(x.stat().st_size for x in Path(folder).iterdir())
        peaks = _in_new_process(_peak_of_export, folder)
    for peak, how in zip(peaks, ("with", "without"), strict=True):
        print(f"1B in int4, {how} mapped files: {peak / 1e9:.2f} GB, {peak / size:.2f} checkpoints")


if __name__ == "__main__":
    hf.logging.set_verbosity_error()
    with torch.no_grad():
        main(__doc__, [minilm, resnet50, whisper, first_token, memory])

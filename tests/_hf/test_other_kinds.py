"""Encoder-decoders, Whisper and plain models."""

import pytest
import soundfile
import torch
import transformers as hf
from helpers import close
from small_models import generate_alike, padded_batch

from wave_lang import errors
from wave_lang._cli.main import main
from wave_lang.hf import WaveModel, WaveModelForSeq2SeqLM, WaveModelForSpeechSeq2Seq

WHISPER = "openai/whisper-tiny"
LAYERS = {"encoder_layers": 1, "decoder_layers": 1, "d_model": 32, "init_std": 0.3}
LAYERS |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
LAYERS |= {"encoder_ffn_dim": 40, "decoder_ffn_dim": 40}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 40, "num_layers": 1, "num_heads": 2}
TEXT = {
    "t5": hf.T5Config(vocab_size=200, decoder_start_token_id=0, **T5),
    "bart": hf.BartConfig(vocab_size=200, **LAYERS),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", TEXT)
def test_an_encoder_decoder(name):
    theirs = hf.AutoModelForSeq2SeqLM.from_config(TEXT[name]).eval().requires_grad_(False)
    ours, batch = WaveModelForSeq2SeqLM.from_pretrained(theirs), padded_batch()
    answers = generate_alike(ours, theirs, **batch, do_sample=True)
    generate_alike(ours, theirs, **batch, num_beams=3)
    generate_alike(ours, theirs, inputs=batch["input_ids"][:1, :1])
    close(*(x(**batch, decoder_input_ids=answers).logits for x in (ours, theirs)), 1e-3)


def test_whisper_from_the_command_and_a_pipeline(tmp_path, capsys):
    processor = hf.AutoProcessor.from_pretrained(WHISPER)
    config = hf.AutoConfig.from_pretrained(WHISPER, **LAYERS)
    theirs = hf.WhisperForConditionalGeneration(config).eval()
    theirs.generation_config = hf.GenerationConfig.from_pretrained(WHISPER, max_length=12)
    for each in (theirs, processor):
        each.save_pretrained(tmp_path / "source")
    assert main(["export", str(tmp_path / "source"), "-o", f"{tmp_path}/saved/"]) == 0
    ours = WaveModelForSpeechSeq2Seq.from_pretrained(tmp_path / "saved")

    sound = (torch.arange(32000.0) ** 1.5 / 300).sin().numpy()
    features = processor([sound, sound[::2]], sampling_rate=16000, return_tensors="pt")
    tokens = generate_alike(ours, theirs, **features, max_new_tokens=None)
    generate_alike(ours, theirs, **features, language="en", num_beams=2)
    soundfile.write(path := tmp_path / "sound.wav", sound[:, None].repeat(2, 1), 16000, "FLOAT")
    capsys.readouterr()
    assert main(["transcribe", str(tmp_path / "saved"), str(path)]) == 0
    assert (
        capsys.readouterr().out.strip()
        == processor.decode(tokens[0], skip_special_tokens=True).strip()
    )
    assert main(["transcribe", str(tmp_path / "saved"), str(tmp_path / "saved/config.json")]) == 1
    assert "cannot be read as sound" in capsys.readouterr().err

    parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
    pipelines = (hf.pipeline("automatic-speech-recognition", x, **parts) for x in (ours, theirs))
    found, expected = (x(sound, generate_kwargs={"max_new_tokens": 5}) for x in pipelines)
    assert found == expected


def test_a_plain_model_has_all_its_inputs_and_its_head(tmp_path, monkeypatch):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.BertConfig(vocab_size=200, intermediate_size=40, initializer_range=0.3, **sizes)
    (theirs := hf.BertForSequenceClassification(config).eval()).save_pretrained(tmp_path)
    ours, batch = WaveModel.from_pretrained(tmp_path), padded_batch()
    kinds = batch["input_ids"] % 2
    close(*(x(**batch, token_type_ids=kinds).logits for x in (ours, theirs)))
    close(ours(batch["input_ids"])[0], theirs(batch["input_ids"])[0])
    with pytest.raises(errors.ArgumentError, match="does not take position_ids"):
        ours(**batch, position_ids=kinds)

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad"]
    tokenizer = hf.BertTokenizer({word: n for n, word in enumerate(words)})
    monkeypatch.setattr("transformers.pipelines.base.logger.error", pytest.fail)
    pipelines = (hf.pipeline("text-classification", x, tokenizer=tokenizer) for x in (ours, theirs))
    (found,), (expected,) = (x([{"text": "good", "text_pair": "bad"}]) for x in pipelines)
    assert found == {"label": expected["label"], "score": pytest.approx(expected["score"], 1e-4)}

"""Continues a text with SmolLM2, compiled with weights of 8 bits."""

import sys

from transformers import AutoTokenizer, TextStreamer

from wave_lang.hf import WaveModelForCausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = WaveModelForCausalLM.from_pretrained(MODEL, weight_format="int8")
prompt = " ".join(sys.argv[1:]) or "The quickest way to make a program faster is to"
inputs = tokenizer(prompt, return_tensors="pt")
model.generate(**inputs, max_new_tokens=48, streamer=TextStreamer(tokenizer))

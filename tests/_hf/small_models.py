"""Models of transformers' with random weights, large enough that rounding reaches their layers."""

import torch
import transformers as hf

SIZES = {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 72, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
SIZES |= {"initializer_range": 0.15, "max_position_embeddings": 700}
LAYERS = ["sliding_attention", "full_attention"]
GPT2 = {"n_embd": 64, "n_layer": 2, "n_head": 4, "bos_token_id": 1, "eos_token_id": 2}
CAUSAL = {
    "llama": hf.LlamaConfig(**SIZES, tie_word_embeddings=True),
    "qwen3": hf.Qwen3Config(**SIZES),
    "gemma3": hf.Gemma3TextConfig(**SIZES, sliding_window=4, layer_types=LAYERS),
    "phi": hf.PhiConfig(**SIZES),
    "gpt2": hf.GPT2Config(vocab_size=200, initializer_range=0.15, **GPT2),
    "mixtral": hf.MixtralConfig(**SIZES, num_local_experts=4),
}


def causal(name):
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(CAUSAL[name]).eval().requires_grad_(False)


def padded_batch():
    tokens = torch.randint(3, 200, (3, 70))
    mask = torch.ones_like(tokens)
    mask[1, :30] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def generate_alike(ours, theirs, **options):
    found = []
    for model in (ours, theirs):
        torch.manual_seed(1)
        found.append(model.generate(**{"max_new_tokens": 10, "pad_token_id": 0, **options}))
    assert found[0].tolist() == found[1].tolist()
    return found[0]

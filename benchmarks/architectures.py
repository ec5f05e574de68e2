"""Exports a small model of each of many architectures of `transformers`, with random weights.

Each has a dynamic batch, and is compared with eager PyTorch on new inputs, at another batch size.
"""

import argparse
import json
import logging
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from torch.export import Dim
from torch.utils import _pytree as pytree

from wave_lang import aot
from wave_lang.errors import WaveError

WIDTH, TOKENS, WORDS, PIXELS = 32, 12, 120, 64
SMALL = {
    "hidden_size d_model n_embd dim emb_dim embedding_size projection_dim pooler_hidden_size "
    "word_embed_proj_dim attention_hidden_size output_hidden_size": WIDTH,
    "intermediate_size d_ff d_inner n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim "
    "moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size mlp_dim": 48,
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers "
    "num_decoder_layers num_key_value_heads num_experts_per_tok": 2,
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_local_experts num_experts n_routed_experts rotary_dim": 4,
    "head_dim d_kv d_head sliding_window": 8,
    "vocab_size": WORDS,
    "image_size": PIXELS,
    "patch_size": 16,
    "pad_token_id": 0,
    "bos_token_id eos_token_id decoder_start_token_id": 1,
    "use_cache": False,
}
STAGES = {"hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1]}
SWIN = {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4, "patch_size": 4}
WAVEFORM = {
    "conv_dim": [16] * 3,
    "conv_stride": [5, 2, 2],
    "conv_kernel": [10, 3, 2],
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
}
NAMES = {
    "text": "albert bert big_bird biogpt bloom codegen cohere convbert data2vec-text deberta "
    "deberta-v2 distilbert electra ernie falcon gemma gemma2 gemma3_text glm gpt2 gpt_bigcode "
    "gpt_neo gpt_neox gptj granite layoutlm llama mamba megatron-bert mistral mixtral mobilebert "
    "modernbert mpnet mpt nystromformer olmo olmo2 opt persimmon phi phi3 qwen2 qwen2_moe qwen3 "
    "qwen3_moe rembert roberta roformer squeezebert stablelm starcoder2 xglm xlm-roberta",
    "text to text": "bart blenderbot m2m_100 marian mbart mt5 pegasus t5",
    "image": "beit clip_vision_model convnext convnextv2 deit detr dinov2 efficientnet "
    "mobilenet_v1 mobilenet_v2 mobilevit poolformer regnet resnet segformer siglip_vision_model "
    "swin swinv2 vit yolos",
    "audio": "hubert wav2vec2 wavlm",
    "speech to text": "whisper",
}
KINDS = {name: kind for kind, names in NAMES.items() for name in names.split()}
SETTINGS = {
    "big_bird": {"attention_type": "original_full"},
    "convnext": STAGES | {"patch_size": 4},
    "convnextv2": STAGES | {"patch_size": 4},
    "detr": {
        "num_queries": 5,
        "backbone_config": transformers.ResNetConfig(
            embedding_size=8, out_features=["stage4"], **STAGES
        ),
    },
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.2, "hidden_dim": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "hubert": WAVEFORM,
    "mamba": {"state_size": 4},
    "mobilebert": {"embedding_size": 16, "intra_bottleneck_size": 16, "true_hidden_size": 16},
    "mobilenet_v1": {"depth_multiplier": 0.25},
    "mobilenet_v2": {"depth_multiplier": 0.25},
    "mobilevit": {"hidden_sizes": [16, 16, 16], "neck_hidden_sizes": [8] * 7, "patch_size": 2},
    "poolformer": STAGES,
    "regnet": STAGES | {"groups_width": 8},
    "resnet": STAGES,
    "segformer": STAGES | {"num_attention_heads": [1, 2, 2, 4]},
    "swin": SWIN,
    "swinv2": SWIN,
    "wav2vec2": WAVEFORM,
    "wavlm": WAVEFORM,
    "whisper": {"num_mel_bins": 8, "max_source_positions": 20},
    "yolos": {"image_size": [PIXELS, PIXELS], "num_detection_tokens": 5},
}


def small_model(name):
    kind = transformers.CONFIG_MAPPING[name]
    usual = kind().to_dict()
    settings = {
        key: value
        for keys, value in SMALL.items()
        for key in keys.split()
        if key in usual and not isinstance(usual[key], list | tuple)
    }
    model = transformers.AutoModel.from_config(kind(**settings | SETTINGS.get(name, {})))
    # The usual first weights are so small, or so regular, that a mistake could hide behind them.
    for key, x in model.state_dict().items():
        if x.is_floating_point() and x.ndim > 1:
            x.normal_(std=x[0].numel() ** -0.5)
        elif x.is_floating_point():
            x.add_(torch.rand_like(x) / 4 if "running_var" in key else torch.randn_like(x) / 8)
    return model.eval().requires_grad_(False)


def inputs_of(name, batch):
    ids = torch.randint(3, WORDS, (batch, TOKENS))
    mask = (torch.arange(TOKENS) < TOKENS - 2 * torch.arange(batch)[:, None]).long()
    text, answer = {"input_ids": ids, "attention_mask": mask}, {"decoder_input_ids": ids[:, 5:] + 0}
    return {
        "text": text,
        "text to text": text | answer,
        "image": {"pixel_values": torch.randn(batch, 3, PIXELS, PIXELS)},
        "audio": {"input_values": torch.randn(batch, 800)},
        "speech to text": {"input_features": torch.randn(batch, 8, 40)} | answer,
    }[KINDS[name]]


class Tensors(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs):
        return [x for x in pytree.tree_leaves(self.model(**inputs)) if torch.is_tensor(x)]


def check(name):
    """The largest error is relative to the largest element of its result."""
    torch.manual_seed(0)
    model, example = Tensors(small_model(name)), inputs_of(name, 2)
    shapes = ({key: {0: Dim.AUTO} for key in example},)
    inputs = inputs_of(name, 3)
    expected = model(inputs)
    try:
        exported = aot.export(model, args=(example,), dynamic_shapes=shapes)
        found = aot.load(exported.compile(None).map_memory())(inputs)
    except WaveError as error:
        return {"name": name, "status": "refused", "detail": str(error)}
    errors = [
        ((x.double() - y.double()).abs().max() / y.double().abs().max().clamp(min=1e-30))
        for x, y in zip(found, expected, strict=True)
    ]
    error = float(torch.stack(errors).max())
    return {"name": name, "status": "right" if error < 1e-4 else "wrong", "error": error}


def table(results):
    counts = Counter(x["status"] for x in results)
    lines = [
        f"Of {len(results)} architectures of transformers {transformers.__version__}, "
        f"{counts['right']} are right, {counts['wrong']} wrong and {counts['refused']} refused.",
        "",
        "| Input | Result | Largest error | Architectures |",
        "|---|---|---|---|",
    ]
    for kind in NAMES:
        for status in ("wrong", "refused", "right"):
            if own := [x for x in results if (KINDS[x["name"]], x["status"]) == (kind, status)]:
                error = "" if status == "refused" else f"{max(x['error'] for x in own):.0e}"
                names = ", ".join(f"`{x['name']}`" for x in own)
                lines.append(f"| {kind.capitalize()} | {status.capitalize()} | {error} | {names} |")
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--log", type=Path, help="keep results here, and skip the names in it")
    parser.add_argument("--write", type=Path, help="put the table at the end of this page")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("transformers").setLevel(logging.ERROR)

    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    results = {x["name"]: x for x in map(json.loads, lines)}
    for name in options.names or [name for name in KINDS if name not in results]:
        results[name] = check(name)
        print(json.dumps(results[name]), flush=True)
        if options.log:
            with options.log.open("a") as file:
                print(json.dumps(results[name]), file=file)
    text = table(sorted(results.values(), key=lambda x: x["name"]))
    print(text.partition("\n")[0])
    if options.write:
        heading = "## The table\n\n"
        options.write.write_text(options.write.read_text().partition(heading)[0] + heading + text)


if __name__ == "__main__":
    main()

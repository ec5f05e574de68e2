"""The models that are timed, each with its example, its dynamic sizes and its goals."""

from dataclasses import dataclass, field

import torch
import transformers as hf
from torch.export import Dim

SMOL = "HuggingFaceTB/SmolLM2-135M"


class Named(torch.nn.Module):
    """Takes tensors by position, and gives the model's first result."""

    def __init__(self, model, *names):
        super().__init__()
        self.model, self.names = model, names
        model.config.use_cache = False

    def forward(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True)))[0]


@dataclass
class Case:
    model: torch.nn.Module
    runs: dict
    """By label, the inputs and the least ratio that is aimed at."""
    example: tuple = ()
    dynamic_shapes: tuple | None = field(default=None)

    def __post_init__(self):
        self.model = self.model.eval().requires_grad_(False)
        self.example = self.example or next(iter(self.runs.values()))[0]


def _load(kind, name):
    hf.logging.disable_progress_bar()
    return kind.from_pretrained(name, dtype=torch.float32)


def tokens(batch, length):
    return torch.randint(1000, 20000, (batch, length))


def padded(batch, length):
    lengths = torch.linspace(length, length // 2, batch)[:, None]
    return tokens(batch, length), (torch.arange(length) < lengths).long()


def minilm():
    model = _load(hf.AutoModel, "sentence-transformers/all-MiniLM-L6-v2")
    sizes = {0: Dim("batch", min=1), 1: Dim("length", min=1, max=512)}
    runs = {"1x128": (padded(1, 128), 1.2), "8x128": (padded(8, 128), 1.1)}
    return Case(Named(model, "input_ids", "attention_mask"), runs, padded(2, 16), ((sizes, sizes),))


def _language_model(name, length):
    model = Named(_load(hf.AutoModelForCausalLM, name), "input_ids")
    return Case(model, {f"1x{length}": ((tokens(1, length),), 1.1)})


def distilgpt2():
    return _language_model("distilbert/distilgpt2", 128)


def smollm2():
    return _language_model(SMOL, 64)


def _classifier(name, goal):
    model = Named(_load(hf.AutoModelForImageClassification, name), "pixel_values")
    return Case(model, {"224x224": ((torch.randn(1, 3, 224, 224),), goal)})


def resnet50():
    return _classifier("microsoft/resnet-50", 0.9)


def vit():
    return _classifier("google/vit-base-patch16-224", 1.1)


def t5():
    model = _load(hf.AutoModelForSeq2SeqLM, "google-t5/t5-small")
    runs = {"128+32": ((*padded(1, 128), tokens(1, 32)), 1.1)}
    return Case(Named(model, "input_ids", "attention_mask", "decoder_input_ids"), runs)


CASES = {case.__name__: case for case in (minilm, distilgpt2, resnet50, smollm2, vit, t5)}

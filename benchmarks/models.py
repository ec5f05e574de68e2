"""The models that are timed, each with its example, its dynamic sizes and its goals."""

from dataclasses import dataclass, field

import torch
import transformers as hf
import vision_models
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
    runs = {"1x128": (padded(1, 128), 1.25), "8x128": (padded(8, 128), 1.25)}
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
    return _classifier("microsoft/resnet-50", 1.15)


def vit():
    return _classifier("google/vit-base-patch16-224", 1.25)


def t5():
    model = Named(_load(hf.T5EncoderModel, "google-t5/t5-small"), "input_ids", "attention_mask")
    return Case(model, {"1x128": (padded(1, 128), 1.25)})


def whisper():
    model = Named(_load(hf.WhisperModel, "openai/whisper-tiny").encoder, "input_features")
    return Case(model, {"30 s": ((torch.randn(1, 80, 3000),), 1.1)})


# The rest have random weights.


def wav2vec2():
    model = Named(hf.Wav2Vec2Model(hf.Wav2Vec2Config()), "input_values")
    return Case(model, {"3 s": ((torch.randn(1, 48000),), 1.1)})


def _on_an_image(model, side=224):
    model = Named(model, "pixel_values") if hasattr(model, "config") else model
    return Case(model, {f"{side}x{side}": ((torch.randn(1, 3, side, side),), 1.1)})


def convnext():
    return _on_an_image(hf.ConvNextForImageClassification(hf.ConvNextConfig()))


def swin():
    return _on_an_image(hf.SwinForImageClassification(hf.SwinConfig()))


def detr():
    backbone = hf.ResNetConfig(out_features=["stage4"])
    return _on_an_image(hf.DetrForObjectDetection(hf.DetrConfig(backbone_config=backbone)), 320)


def mobilenet():
    return _on_an_image(vision_models.mobilenet_v3())


def unet():
    return _on_an_image(vision_models.UNet(), 128)


class _Outputs(torch.nn.Sequential):
    def forward(self, x):
        return super().forward(x)[0]


def _recurrent(layer, *batches):
    runs = {f"100x{batch}": ((torch.randn(100, batch, 128),), 1.2) for batch in batches}
    sizes = {0: Dim("steps", min=1), 1: Dim("batch", min=1)}
    return Case(_Outputs(layer), runs, (torch.randn(3, 2, 128),), (sizes,))


def lstm():
    return _recurrent(torch.nn.LSTM(128, 256, 3, bidirectional=True), 1, 10)


def gru():
    return _recurrent(torch.nn.GRU(128, 256, 2), 1, 16)


CASES = {
    case.__name__: case
    for case in (
        *(minilm, t5, distilgpt2, smollm2, vit, swin, detr, whisper, wav2vec2),
        *(resnet50, convnext, mobilenet, unet, lstm, gru),
    )
}

"""Checks the exported MiniLM of the example, then times it beside PyTorch and onnxruntime."""

import sys
import tempfile
from pathlib import Path

import onnxruntime
import torch
import transformers
from timing import describe_machine, race, report

from wave_lang import aot

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import semantic_search as example


def onnx_session(model, inputs):
    shapes = example.dynamic_shapes(model.encoder)
    program = torch.onnx.export(model, inputs, dynamic_shapes=shapes, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)


def padded_batch(batch, length):
    lengths = torch.linspace(length, length // 2, batch)[:, None]
    return torch.randint(1000, 20000, (batch, length)), (torch.arange(length) < lengths).long()


@torch.no_grad()
def main():
    encoder = transformers.AutoModel.from_pretrained(example.MODEL).eval()
    eager = example.Embedder(encoder, example.torch_masked_mean).eval()
    session = onnx_session(eager, padded_batch(2, 16))
    with tempfile.TemporaryDirectory() as folder:
        example.export(encoder, Path(folder, "model.vmfb"))
        ours = aot.load(Path(folder, "model.vmfb"))

    def onnx(ids, mask):
        feed = {"input_ids": ids.numpy(), "attention_mask": mask.numpy()}
        return torch.from_numpy(session.run(None, feed)[0])

    print(f"{describe_machine()}, onnxruntime {onnxruntime.__version__}")
    for batch, length in ((1, 128), (8, 128), (1, 24)):
        inputs = padded_batch(batch, length)
        for model in (ours, onnx):
            torch.testing.assert_close(model(*inputs), eager(*inputs), rtol=0, atol=1e-4)
        calls = [lambda model=model, inputs=inputs: model(*inputs) for model in (ours, eager, onnx)]
        own, *peers = race(calls, burst=0.15, pause=0.15)
        for name, seconds in zip(("eager PyTorch", "onnxruntime"), peers, strict=True):
            report(f"MiniLM {batch}x{length} against {name}", own, seconds, 1.0)


if __name__ == "__main__":
    main()

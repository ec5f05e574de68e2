"""onnxruntime and OpenVINO, in f32 and with PyTorch's number of threads."""

import io
import sys
import warnings

import onnxruntime
import torch

# OpenVINO imports its converter if it can, and that reports usage.
sys.modules["openvino.tools"] = sys.modules["openvino_telemetry"] = None
import openvino  # noqa: E402

VERSIONS = (
    f"onnxruntime {onnxruntime.__version__}, OpenVINO {openvino.__version__.partition('-')[0]}"
)


def from_onnx(model, inputs):
    """For each runtime that takes the model, a function that gives its first result."""
    file, threads = io.BytesIO(), torch.get_num_threads()
    names = [f"x{number}" for number in range(len(inputs))]
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model, inputs, file, input_names=names, dynamo=False)
    except RuntimeError as error:  # it has no such operator
        print(f"  no ONNX: {str(error)[:80]}")
        return {}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    given = dict(zip(names, inputs, strict=True))
    feed = {x.name: torch.as_tensor(given[x.name]).numpy() for x in session.get_inputs()}
    core = openvino.Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    compiled = core.compile_model(core.read_model(file.getvalue()), "CPU", settings)
    request = compiled.create_infer_request()
    return {
        "onnxruntime": lambda: session.run(None, feed)[0],
        "OpenVINO": lambda: request.infer(feed, share_inputs=True, share_outputs=True)[0],
    }

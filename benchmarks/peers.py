"""onnxruntime and OpenVINO, in f32 and with PyTorch's number of threads."""

import io
import sys
import warnings

import numpy
import onnxruntime
import torch

# OpenVINO imports its converter if it can, and that reports usage.
sys.modules["openvino.tools"] = sys.modules["openvino_telemetry"] = None
import openvino  # noqa: E402

VERSIONS = (
    f"onnxruntime {onnxruntime.__version__}, OpenVINO {openvino.__version__.partition('-')[0]}"
)


def _onnxruntime(file, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(file, options)
    feed = {x.name: feed[x.name] for x in session.get_inputs()}
    return lambda: session.run(None, feed)[0]


def _openvino(file, feed):
    core = openvino.Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = core.compile_model(core.read_model(file), "CPU", settings)
    request = compiled.create_infer_request()
    feed = {name: feed[name] for x in compiled.inputs for name in x.names & feed.keys()}
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True)[0]


def from_onnx(model, inputs):
    """For each runtime that takes the model, a function that gives its first result."""
    file, feed = io.BytesIO(), {f"x{i}": numpy.asarray(x) for i, x in enumerate(inputs)}
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model, inputs, file, input_names=list(feed), dynamo=False)
    except RuntimeError as error:  # it has no such operator
        print(f"  no ONNX: {str(error)[:80]}")
        return {}
    found = {}
    for name, load in {"onnxruntime": _onnxruntime, "OpenVINO": _openvino}.items():
        try:
            call = load(file.getvalue(), feed)
            call()
        except Exception as error:  # onnxruntime's errors have no other base
            print(f"  no {name}: {' '.join(str(error).split())[:80]}")
        else:
            found[name] = call
    return found

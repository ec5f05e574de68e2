"""onnxruntime and OpenVINO, in f32 and with PyTorch's number of threads."""

import contextlib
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


def as_onnx(model, inputs, names):
    """The older exporter is many times faster, and the newer has more operators."""
    try:
        torch.onnx.export(model, inputs, file := io.BytesIO(), input_names=names, dynamo=False)
    except torch.onnx.errors.UnsupportedOperatorError:
        program = torch.onnx.export(model, inputs, input_names=names, verbose=False)
        return program.model_proto.SerializeToString()
    return file.getvalue()


def from_onnx(model, inputs):
    """For each runtime that takes the model, a function that gives its first result."""
    feed = {f"x{i}": numpy.asarray(x) for i, x in enumerate(inputs)}
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(None):
            file = as_onnx(model, inputs, list(feed))
    except RuntimeError as error:
        print(f"  no ONNX: {' '.join(str(error).split())[:80]}")
        return {}
    return runtimes_of(file, feed)


def runtimes_of(file, feed):
    found = {}
    for name, load in {"onnxruntime": _onnxruntime, "OpenVINO": _openvino}.items():
        try:
            call = load(file, feed)
            call()
        except Exception as error:  # onnxruntime's errors have no other base
            print(f"  no {name}: {' '.join(str(error).split())[:80]}")
        else:
            found[name] = call
    return found

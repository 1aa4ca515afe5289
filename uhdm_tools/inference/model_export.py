"""`uhdm export onnx` and `uhdm export weights`: convert a checkpoint for other tools."""

import io
import logging
import math
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from torch import Tensor, nn

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.files import write_bytes
from uhdm_tools.core.summary import Summary
from uhdm_tools.inference.settings import OnnxSettings, WeightsSettings
from uhdm_tools.models.catalog import get_model_name
from uhdm_tools.models.checkpoint import load_model, save_official
from uhdm_tools.models.engines.eager import predict_untiled
from uhdm_tools.models.network import Network

log = logging.getLogger(__name__)

ONNX_OPSET = 18
ONNX_TOLERANCE = 1e-3  # a quarter of an 8-bit level
_PRODUCER = "uhdm-tools"
_PRODUCER_OFFSET = 4  # in the serialized model, after the IR version field and the producer field's tag and length
_ORT_FATAL_SEVERITY = 4
_DYNAMIC_AXES = {0: "batch", 2: "height", 3: "width"}


@dataclass(frozen=True)
class OnnxSummary(Summary):
    """The result of `export_onnx`. `max_difference` is between onnxruntime and torch, on outputs in [0, 1]."""

    out: Path
    model: str
    max_difference: float

    def describe(self) -> str:
        return (
            f"Wrote {self.model} to {self.out}; in onnxruntime it is within {self.max_difference:.1e} of torch.\n"
            "It maps `moire` to `restored`: float32 RGB in [0, 1], as (batch, 3, height, width), of any size."
        )


@dataclass(frozen=True)
class WeightsSummary(Summary):
    """The result of `export_weights`."""

    out: Path
    model: str

    def describe(self) -> str:
        return f"Wrote {self.model} to {self.out}, in the format that the official code loads."


class _ExportedGraph(nn.Module):
    """The exported graph: pad, run the network, crop and clamp."""

    def __init__(self, model: Network) -> None:
        super().__init__()
        self.model = model

    def forward(self, moire: Tensor) -> Tensor:
        return predict_untiled(self.model, moire).clamp(0, 1)


def export_onnx(settings: OnnxSettings) -> OnnxSummary:
    """Write the network with its padding and cropping as ONNX, after checking it against torch in onnxruntime."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it on import.
    try:
        import onnx  # noqa: F401
        import onnxruntime
    except ImportError as error:
        raise UserError(
            f"ONNX export needs {error.name}: run `pip install onnxscript onnxruntime`, on Python 3.14 if pip finds no "
            "onnxruntime for this version."
        ) from error
    onnxruntime.disable_telemetry_events()
    session_options = onnxruntime.SessionOptions()
    session_options.log_severity_level = _ORT_FATAL_SEVERITY  # Its errors are also raised.
    if settings.out.exists() and not _is_earlier_export(settings.out):
        raise UserError(f"{settings.out} already exists and is not an earlier export: choose another --out.")
    model = load_model(settings.checkpoint, settings.model)
    name = get_model_name(model)
    graph = _ExportedGraph(model).eval()
    traced_images, *validation_images = _make_test_batches(model.size_multiple)
    with torch.no_grad():
        expected_outputs = [graph(images).numpy() for images in validation_images]

    # TorchScript's tracer is deprecated, but takes seconds where torch.export takes a minute.
    # torch.export supports more operators.
    for export_graph in (_export_with_torchscript, _export_with_dynamo):
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                content = _serialize_model(export_graph(graph, traced_images))
            session = onnxruntime.InferenceSession(content, session_options, providers=["CPUExecutionProvider"])
            outputs = [session.run(None, {"moire": images.numpy()})[0] for images in validation_images]
            max_difference = float(
                np.max([np.abs(a - b).max() for a, b in zip(outputs, expected_outputs, strict=True)])
            )
        except Exception as error:  # The exporters and onnxruntime share no exception class.
            first_line = click.unstyle(str(error)).strip().partition("\n")[0]
            problem = f"could not be built ({type(error).__name__}: {first_line})"
            continue
        if max_difference <= ONNX_TOLERANCE:  # false for NaN
            write_bytes(settings.out, content)
            return OnnxSummary(settings.out, name, max_difference)
        problem = f"differs from torch by {max_difference:.1e}"
    raise UserError(
        f"The ONNX graph of {name} {problem}, so {settings.out} was not written: use only operators that ONNX has and "
        "no data-dependent control flow, or upgrade torch and onnxruntime."
    )


def export_weights(settings: WeightsSettings) -> WeightsSummary:
    """Write an ESDNet or ESDNet-L as a state dict of the official code."""
    model = load_model(settings.checkpoint, settings.model)
    # That format has no field for a provenance tag, so an earlier export cannot be distinguished from other weights.
    if settings.out.exists():
        raise UserError(f"{settings.out} already exists: delete it, or choose another --out.")
    save_official(settings.out, model)
    return WeightsSummary(settings.out, get_model_name(model))


def _make_test_batches(size_multiple: int) -> list[Tensor]:
    """Return random images to trace with, then a batch that needs no padding and one that needs uneven padding.

    The three differ in their padded size. The first leaves no feature map a dimension of 1, which a tracer would fix.
    """
    unit = math.lcm(32, size_multiple)
    shapes = ((2, 3, 2 * unit - 5, 2 * unit + 7), (1, 3, unit, 2 * unit), (3, 3, 2 * unit + 11, unit - 3))
    generator = torch.Generator().manual_seed(0)
    return [torch.rand(shape, generator=generator) for shape in shapes]


def _export_with_torchscript(graph: nn.Module, images: Tensor) -> Any:
    """Return an `onnx.ModelProto` with dynamic batch size, height and width."""
    import onnx

    buffer = io.BytesIO()
    torch.onnx.export(
        graph,
        (images,),
        buffer,  # type: ignore[arg-type]
        input_names=["moire"],
        output_names=["restored"],
        dynamic_axes={"moire": _DYNAMIC_AXES},
        opset_version=ONNX_OPSET,
        dynamo=False,
    )
    return onnx.load_from_string(buffer.getvalue())


def _export_with_dynamo(graph: nn.Module, images: Tensor) -> Any:
    """Return an `onnx.ModelProto` with dynamic batch size, height and width."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    log.info("This network needs torch.export, which can take a minute.")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It warns that torchvision is absent.
    program = torch.onnx.export(
        graph,
        (images,),
        input_names=["moire"],
        output_names=["restored"],
        dynamic_shapes=(_DYNAMIC_AXES,),
        opset_version=ONNX_OPSET,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # The metadata's stack traces contain local paths.
    return program.model_proto


def _serialize_model(proto: Any) -> bytes:
    proto.producer_name = _PRODUCER
    proto.graph.output[0].type.CopyFrom(proto.graph.input[0].type)
    return proto.SerializeToString()


def _is_earlier_export(path: Path) -> bool:
    """Return whether `path` is an ONNX file that names this package as its producer."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        file.seek(_PRODUCER_OFFSET)
        return file.read(len(_PRODUCER)) == _PRODUCER.encode()

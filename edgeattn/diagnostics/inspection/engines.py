"""Summarising an engine: its metadata anywhere, and its layers where it loads."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from edgeattn.backends.cuda.driver import require_gpu
from edgeattn.backends.tensorrt.engine import Engine
from edgeattn.backends.tensorrt.library import load_tensorrt
from edgeattn.core.description.metadata import ModelInfo
from edgeattn.core.description.model_info import read_engine, read_info
from edgeattn.core.errors import EdgeAttnError
from edgeattn.diagnostics.inspection.summary import Layer, Summary, attention_in, info_facts, layer_of, tally

_PRECISIONS = {"INT8": "INT8", "FP16": "FP16", "HALF": "FP16", "FP32": "FP32", "FLOAT": "FP32"}


def _read_layers(path: Path, info: ModelInfo) -> list[Any]:
    gpu, trt = require_gpu(0), load_tensorrt(prefer_rtx=info.built.get("edition") == "TensorRT-RTX", lean=True)
    with gpu.current():
        engine = Engine(trt, gpu, read_engine(path).plan, info.built.get("dla_core"))
        try:
            return engine.layers()
        except (AttributeError, ValueError, KeyError) as error:
            raise EdgeAttnError(f"This TensorRT does not describe them ({error}).") from error
        finally:
            engine.close()


def describe_layer(entry: Any, attention: dict[str, str]) -> Layer:
    """`entry` is from TensorRT's engine inspector: only a name, unless the engine was built with detailed profiling."""
    entry = entry if isinstance(entry, dict) else {"Name": entry}
    origin = layer_of(f"{entry['Name']} {entry.get('Metadata', '')}") or ""
    first: Any = next(iter(entry.get("Inputs") or entry.get("Outputs") or ()), {})
    words = re.findall(r"\w+", str(first.get("Format/Datatype") or first.get("Datatype")).upper())
    output: Any = next(iter(entry.get("Outputs") or ()), {})
    counts = [
        part["Count"] for part in map(entry.get, ("Weights", "Bias")) if isinstance(part, dict) and "Count" in part
    ]
    return Layer(
        origin or entry["Name"][:40],
        entry.get("LayerType", ""),
        attention_in(origin, attention),
        output="x".join(map(str, output.get("Dimensions", ())[1:])),
        parameters=sum(counts) if counts else None,
        precision=next((_PRECISIONS[word] for word in words if word in _PRECISIONS), ""),
    )


def summarise_engine(path: Path) -> Summary:
    info = read_info(path)
    summary = Summary(info_facts(info))
    try:
        summary.layers = [describe_layer(entry, info.attention) for entry in _read_layers(path, info)]
    except EdgeAttnError as error:
        summary.notes.append(f"Its layers can be listed only where it loads. {error}")
    precisions = Counter(layer.precision for layer in summary.layers if layer.precision)
    summary.facts["Layers"] = "; ".join(filter(None, (str(len(summary.layers) or ""), tally(precisions))))
    summary.notes.append("An engine does not record FLOPs. Inspect the ONNX file it was built from for those.")
    return summary

"""A model repository for Triton Inference Server."""

import shutil
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as schema

from edgeattn.core.description.metadata import KEY
from edgeattn.core.description.model_info import NAME_LIMIT, in_pieces, is_engine, read_info, read_onnx

MODEL_NAME = "detector"


def write_repository(folder: Path, onnx_path: Path, served: Path) -> None:
    """Write `folder/models` and `folder/client.py`. `served` is the ONNX file itself or an engine built from it."""
    info, (exported, image, outputs) = read_info(served), read_onnx(onnx_path)
    plan = is_engine(served)
    shapes = [output.shape for output in outputs]
    if info.output_layout != exported.output_layout:  # The engine was cut before top-k. Triton reads -1 from the model.
        shapes[0] = (info.batch, 4 + len(info.names) + info.head.width, -1)
    # Built from Triton's own message classes, so a field that its schema lacks cannot be written.
    config = schema.ModelConfig(
        name=MODEL_NAME,
        platform="tensorrt_plan" if plan else "onnxruntime_onnx",
        max_batch_size=0,  # Shapes are static, so the batch is part of `dims`.
        input=[
            {
                "name": image.name,
                "data_type": "TYPE_UINT8" if image.dtype == "uint8" else "TYPE_FP32",
                "dims": image.shape,
            }
        ],
        output=[
            {"name": name, "data_type": "TYPE_FP32", "dims": shape}
            for name, shape in zip(info.outputs, shapes, strict=True)
        ],
        instance_group=[{"count": 2}],
        parameters={KEY: {"string_value": info.to_json()}},
    )
    if plan:
        config.optimization.cuda.graphs = True
        # Triton wants every output of a plan described, those too whose names hold a long description.
        for name in in_pieces(text) if len(text := info.to_json()) >= NAME_LIMIT else ():
            config.output.add(name=name, data_type="TYPE_FP32", dims=[1])
    version = folder / "models" / MODEL_NAME / "1"
    version.mkdir(parents=True)
    shutil.copyfile(served, version / ("model.plan" if plan else "model.onnx"))
    (version.parent / "config.pbtxt").write_text(
        text_format.MessageToString(config, use_short_repeated_primitives=True)
    )
    shutil.copyfile(Path(__file__).with_name("triton_client.py"), folder / "client.py")

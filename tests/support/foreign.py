"""The tiny detector, dressed as Ultralytics and the THU-MIG fork export theirs."""

import json

from onnx import helper

from tests.support.standin import make_plan
from tests.support.tiny import NAMES, tiny_model

THU_MIG = {
    "description": "Ultralytics YOLOv10n model",
    "version": "8.1.34",
    "license": "AGPL-3.0",
    "stride": 32,
    "task": "detect",
    "batch": 1,
    "imgsz": [64, 64],
    "names": dict(enumerate(NAMES)),
}


def ultralytics(end2end=False, **args):
    return {**THU_MIG, "version": "8.4.190", "end2end": end2end, "args": {"dynamic": False, "nms": None, **args}}


def foreign_model(keys, output_layout, dynamic=False, **options):
    model = tiny_model(input_layout="float_nchw_rgb", output_layout=output_layout, **options)
    helper.set_model_props(model, {key: str(value) for key, value in keys.items()})
    if dynamic:
        for value, axes in (model.graph.input[0], (0, 2, 3)), (model.graph.output[0], (0, 1, 2)):
            for axis in axes:
                value.type.tensor_type.shape.dim[axis].dim_param = f"{value.name}_{axis}"
    return model


def write_prefixed(path, keys, model, **options):
    header = json.dumps(keys).encode()
    plan = make_plan(model.SerializeToString(), "Unnamed Network 0", **options)
    path.write_bytes(len(header).to_bytes(4, "little") + header + plan)
    return path

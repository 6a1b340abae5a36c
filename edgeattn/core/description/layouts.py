"""What a model from another exporter takes and gives, worked out from its tensors and Ultralytics' metadata keys."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from edgeattn.core.description.head import TASKS, Head
from edgeattn.core.description.metadata import (
    MAX_DETECTIONS,
    UNPARSABLE,
    ModelInfo,
    OutputLayout,
    Precision,
    candidate_width,
)
from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.names import in_order

UNNAMED_CLASSES = 1000
"""Final rows do not tell how many classes there are, so a model without names gets this many numbers."""
REMEDY = "Export the checkpoint with `edgeattn export`."
CONVERT = "`edgeattn deploy --weights MODEL.onnx -o out/` reads its graph, and converts it if it is a detector."
USUAL_PROTOTYPES = 32
_MOST_CLASSES = 100_000


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int | None, ...]
    """None stands for a dynamic axis."""

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype} [{', '.join(str(side or '?') for side in self.shape)}])"


def check_task(task: str, label: object) -> None:
    if task not in TASKS:
        kind = "classifier" if task == "classify" else f"{task} model"
        raise EdgeAttnError(
            f"{label} is a {kind}, which finds no objects. Use a detection, segmentation, pose or oriented-box model."
        )


def describe_input(label: str, keys: dict[str, Any], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> ModelInfo:
    """All but the layout. `names` is empty if the file has none. A dynamic model runs one frame at a time."""
    check_task(task := keys.get("task", "detect"), label)
    if "rtdetr" in f"{keys.get('head')} {keys.get('description')}".lower().replace("-", ""):
        raise EdgeAttnError(f"{label} is an RT-DETR model, whose input and boxes differ from YOLO's. Use a YOLO model.")
    if len(inputs) != 1:
        raise EdgeAttnError(f"{label} has {len(inputs)} inputs; a YOLO detector has one. {REMEDY}")
    image = inputs[0]
    if image.dtype not in ("float32", "float16") or len(image.shape) != 4 or image.shape[1] not in (1, 3):
        raise EdgeAttnError(
            f"{label} takes {image} and has no edgeattn metadata to say how to fill it. Without that, only float "
            f"[batch, 3 or 1, height, width] is understood. {REMEDY} Build its engine with `edgeattn build`."
        )
    try:
        stated_hw = keys.get("imgsz") or (0, 0)
        height, width = int(image.shape[2] or stated_hw[0]), int(image.shape[3] or stated_hw[1])
        stored = keys.get("names") or ()
        if isinstance(stored, dict):
            stored = in_order(stored)
        if not isinstance(stored, list | tuple):
            raise TypeError("the class names are not a list")
        names, args = tuple(map(str, stored)), dict(keys.get("args") or {})
        if min(height, width) <= 0:
            raise EdgeAttnError(
                f"{label} has a dynamic input size and no metadata that gives one. Fix its size with: "
                "edgeattn deploy --weights MODEL.onnx --imgsz 640 -o out/"
            )
        return ModelInfo(
            names,
            (height, width),
            image.shape[0] or 1,
            "float_nchw_rgb" if image.shape[1] == 3 else "float_nchw_grey",
            precision=_precision(args, image),
            license=str(keys.get("license", "")),
            provenance={key: str(keys[key]) for key in ("author", "version", "date") if key in keys},
            built=dla_choice(keys),
            head=_head(task, keys, outputs),
        ).checked()
    except UNPARSABLE as error:
        raise EdgeAttnError(f"{label} has damaged metadata ({error}). Export it again.") from error


def _head(task: str, keys: dict[str, Any], outputs: Sequence[Tensor]) -> Head:
    if task != "segment":
        return Head(task, extra=tuple(map(int, {"pose": keys.get("kpt_shape", ()), "obb": (1,)}.get(task, ()))))
    if not (maps := [output for output in outputs if len(output.shape) == 4]):
        raise ValueError("it calls itself a segmentation model, and gives no prototypes")
    return Head(task, extra=(maps[0].shape[1] or USUAL_PROTOTYPES,), prototypes=maps[0].name)


def describe_foreign(
    label: str, keys: dict[str, Any], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> ModelInfo:
    """For running the model as it is, at the size it was exported for. Refuses whatever could be misread."""
    info = describe_input(label, keys, inputs, outputs)
    # Old YOLOv5 exports also give each level's raw map.
    decoded = [output for output in outputs if len(output.shape) != 5 and output.name != info.head.prototypes]
    if not decoded or (len(decoded) > 1 and "task" not in keys):
        raise EdgeAttnError(f"{label} has {len(outputs)} outputs; a YOLO detector has one, decoded. {CONVERT}")
    output = min(decoded)
    layout, classes = _output_layout(label, output, info, keys)
    return replace(
        info,
        names=info.names or numbered(classes),
        output_layout=layout,
        head=replace(info.head, nms=layout != "rows"),
        output=output.name,
        max_det=(layout == "rows" and output.shape[1]) or MAX_DETECTIONS,
    )


def numbered(classes: int) -> tuple[str, ...]:
    return tuple(map(str, range(classes)))


def dla_choice(keys: dict[str, Any]) -> dict[str, Any]:
    return {"dla_core": int(keys["dla"])} if str(keys.get("dla")).isdecimal() else {}


def _output_layout(label: str, output: Tensor, info: ModelInfo, keys: dict[str, Any]) -> tuple[OutputLayout, int]:
    final, classes = keys.get("end2end") or dict(keys.get("args") or {}).get("nms"), len(info.names)
    extra = f" + {info.head.width}" if info.head.extra else ""
    if len(output.shape) == 3 and extra:
        (_, middle, last), width = output.shape, info.head.width
        if last == 6 + width or (final and last is None):
            return "rows", UNNAMED_CLASSES
        if not final and classes and middle in (4 + classes + width, None):
            return "anchors_nms", classes
    elif len(output.shape) == 3:
        _, middle, last = output.shape
        # YOLOv5 has three anchors in each cell. Without class names, one class cannot be told from final rows.
        three_a_cell = middle and middle / 3 in _cell_counts(info.size_hw)
        named = classes and last == 5 + classes and (three_a_cell or (middle is None and "task" not in keys))
        if last and not final and (named or (three_a_cell and not classes and 6 < last < _MOST_CLASSES)):
            return "objectness", last - 5
        # Other exporters write [anchors, 6] too, unsorted or with other columns, so a long list has to say it is final.
        if (last == 6 and (middle <= MAX_DETECTIONS if middle else "task" in keys)) or (final and last in (6, None)):
            return "rows", UNNAMED_CLASSES
        if last != 6 and not final:
            if classes and middle in (4 + classes, None):
                return "anchors_nms", classes
            if not classes and middle and last in _cell_counts(info.size_hw) and 4 < middle < min(last, _MOST_CLASSES):
                return "anchors_nms", middle - 4
    raise EdgeAttnError(
        f"{label} gives {output}, which is neither final rows [batch, {MAX_DETECTIONS}, 6{extra}] nor raw "
        f"predictions [batch, 4 + {classes or 'classes'}{extra}, anchors] or "
        f"[batch, anchors, 5 + {classes or 'classes'}]. {CONVERT}"
    )


def _cell_counts(size_hw: tuple[int, int]) -> set[int]:
    """How many cells each run of two or more of the usual strides has."""
    cells = [-(-size_hw[0] // stride) * -(-size_hw[1] // stride) for stride in (4, 8, 16, 32, 64)]
    return {sum(cells[first:end]) for first in range(len(cells)) for end in range(first + 2, len(cells) + 1)}


def _precision(args: dict[str, Any], image: Tensor) -> Precision:
    if args.get("quantize") == 8 or args.get("int8"):
        return "int8"
    return "fp16" if args.get("quantize") == 16 or args.get("half") or image.dtype == "float16" else "fp32"


def check_output(label: str, info: ModelInfo, shape: Sequence[int]) -> None:
    """Refuse a model whose real output is not what its metadata promised."""
    classes, extra = len(info.names), info.head.width
    listed = {"rows": 6, "candidates": candidate_width(classes), "objectness": 5 + classes}.get(info.output_layout)
    width = (listed or 4 + classes) + extra
    if len(shape) != 3 or shape[0] != info.batch or shape[2 if listed else 1] != width:
        promised = f"rows, {width}" if listed else f"{width}, anchors"
        raise EdgeAttnError(f"{label} gives {list(shape)}, but its metadata says [{info.batch}, {promised}]. {REMEDY}")


def input_shape(label: str, info: ModelInfo, image: Tensor) -> tuple[int, ...]:
    """The shape to feed a model, which must agree with its input tensor."""
    as_bytes = info.input_layout == "uint8_nhwc_bgr"
    shape = (info.batch, *info.size_hw, 3) if as_bytes else (info.batch, info.channels, *info.size_hw)
    fits = len(image.shape) == 4 and all(side in (None, fed) for side, fed in zip(image.shape, shape, strict=True))
    if not fits or image.dtype not in (("uint8",) if as_bytes else ("float32", "float16")):
        raise EdgeAttnError(f"{label} takes {image}, but its metadata says {info.input_layout} {list(shape)}. {REMEDY}")
    return shape

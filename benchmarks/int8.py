"""What INT8 costs in accuracy, time and memory: edgeattn beside NVIDIA ModelOpt as Ultralytics runs it.

    python -m benchmarks.int8 --peer-python PYTHON [--models coco yolov8n psa_ema ema cbam] [--methods mse minmax]

Every model is scored by edgeattn's evaluator on the CPU. Calibration is timed as a whole process with an empty cache.
ModelOpt runs on `coco`, which is YOLOv10n, only. yolov8n.pt is looked for beside that checkpoint.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.common import (
    EDGEATTN,
    Finished,
    given,
    machine,
    make_parser,
    measure,
    run_script,
    save,
    say,
    table,
)
from benchmarks.files import Files, count
from edgeattn.calibration.agreement import compare
from edgeattn.calibration.pictures import Pictures
from edgeattn.evaluation.datasets import Dataset, load_dataset
from edgeattn.evaluation.evaluate import evaluate
from edgeattn.graph.reading import read_network

MODELS = ("coco", "yolov8n", "psa_ema", "ema", "cbam")
FORMS = ("fp16", "modelopt", "int8")
MOST_LOST, LEAST_INT8 = 0.3, 0.8
"""The targets of our default: AP points for every model, and the share of output values for the COCO ones."""
DEFAULT = "INT8, edgeattn"
HEADER = ("Model", "Form", "AP", "Change", "Score change", "INT8 outputs", "Calibration, s", "Peak MiB", "Target")
Form = tuple[str, Path, Finished | None]


def forms(files: Files, images: Path | str, wanted: Sequence[str], methods: Sequence[str]) -> Iterator[Form]:
    source = files.ours()
    yield "FP32", source, None
    if "fp16" in wanted:
        read_network(source).with_info(precision="fp16").as_computed().save(path := files.folder / "fp16-rounded.onnx")
        yield "FP16, rounded as on a GPU", path, None
    if "modelopt" in wanted:
        path = files.folder / "int8-modelopt.onnx"
        yield "INT8, ModelOpt", path, files.modelopt(path, Path(images))
    for method in [None] * ("int8" in wanted) + list(methods):
        path = files.folder / f"int8-{method or 'default'}.onnx"
        options = ["--onnx", source, "--images", images, "-o", path] + ["--method", method] * bool(method)
        with tempfile.TemporaryDirectory() as cache:
            cost = measure(*EDGEATTN, "calibrate", *options, EDGEATTN_CACHE=cache)
        yield f"{DEFAULT} with {method} ranges" if method else DEFAULT, path, cost


def score_change(source: Path, quantized: Path, dataset: Dataset) -> float:
    """The mean change of FP32's confident scores, which tells methods apart with less noise than AP does."""
    original = read_network(source)
    canvases = Pictures.of(sample.path for sample in dataset.samples).canvases(original.info.size_hw)
    return compare(original, read_network(quantized), np.stack(list(canvases))).score_change


def rows(model: str, args: argparse.Namespace) -> Iterator[list[str]]:
    images: Path | str
    wanted = [form for form in args.forms if form != "modelopt" or model == "coco"]
    if on_coco := model in MODELS[:2]:
        weights = given(args, "weights")
        files = Files(weights if model == "coco" else weights.with_name("yolov8n.pt"), args.work, 640, args.peer_python)
        images, dataset = given(args, "calibration"), load_dataset(given(args, "labels"))
    else:
        files = Files(given(args, "bccd_weights") / f"bccd-yolov10n-{model}.pt", args.work, 320, args.peer_python)
        images, dataset = f"{given(args, 'bccd')}:train", load_dataset(given(args, "bccd"), "val+test")
    exact = None
    for form, path, cost in forms(files, images, wanted, args.methods):
        ap = 100 * evaluate(path, dataset, "cpu").ap
        change, exact = "" if exact is None else f"{ap - exact:+.2f}", ap if exact is None else exact
        cells = ["", "", "", ""]
        if cost:
            share = count(path).int8_outputs
            met = exact - ap <= MOST_LOST and (not on_coco or share >= LEAST_INT8)
            verdict = ("met" if met else "missed") if form == DEFAULT else ""
            cells = [f"{share:.1%}", f"{cost.seconds:.0f}", f"{cost.mebibytes:.0f}", verdict]
        drift = f"{score_change(files.ours(), path, dataset):.4f}" if form.startswith(DEFAULT) else ""
        yield [files.weights.stem, form, f"{ap:.2f}", change, drift, *cells]


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, "int8", "weights", "calibration", "labels", "bccd", "bccd_weights")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with ultralytics and nvidia-modelopt")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS, help="the last three are BCCD's")
    parser.add_argument("--forms", nargs="*", choices=FORMS, default=FORMS, help="what is compared with FP32")
    parser.add_argument("--methods", nargs="+", default=(), help="more values of `edgeattn calibrate --method`")
    args = parser.parse_args(argv)
    with_peer = "coco" in args.models and "modelopt" in args.forms
    footer = machine(Files(given(args, "weights"), args.work, 640, args.peer_python).peer_versions if with_peer else {})
    done = []
    for row in (row for model in args.models for row in rows(model, args)):
        say("  ".join(row))
        done.append(row)
        text = save(f"{table(HEADER, done)}\n\n{footer}", args.output)
    print(text)
    return any(row[-1] == "missed" for row in done)


if __name__ == "__main__":
    run_script(main)

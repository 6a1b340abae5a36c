"""From a checkpoint to a checked network, with the guards against a wrong one."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from edgeattn.api.calls import PathLike, Precision
from edgeattn.api.results import Export
from edgeattn.api.steps.forks import Code
from edgeattn.api.steps.inputs import Scorer
from edgeattn.calibration.pictures import Pictures
from edgeattn.core.description.metadata import MAX_DETECTIONS
from edgeattn.core.description.resizing import fitted_size
from edgeattn.core.description.sizes import Size, has_both_sides, parse_size
from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.files import digest
from edgeattn.core.names import read_names
from edgeattn.core.progress import report
from edgeattn.core.wording import counted, few
from edgeattn.export.checks import ALSO_COMPARED
from edgeattn.graph.network import Network
from edgeattn.graph.parity import check_stored
from edgeattn.graph.photos import SAMPLES

if TYPE_CHECKING:
    from edgeattn.export.forks import ForkModel
    from edgeattn.models.load import Loaded

LEAST_SHARE_OF_TRAINING_AP = 0.75
"""Validators and splits differ by a few points. So only arithmetic that ruins the model is caught."""


@dataclass(frozen=True)
class Checkpoint:
    """A model as the caller names it."""

    weights: PathLike | None
    model: PathLike | None = None
    scale: str | None = None
    names: PathLike | Sequence[str] | None = None
    layers: Sequence[PathLike] | None = None
    heads: int | None = None
    code: Code = field(default_factory=Code)

    @property
    def is_onnx(self) -> bool:
        return Path(self.weights or "").suffix.lower() == ".onnx"

    def uses_fork(self) -> bool:
        return self.code.is_used(self.weights, scale=self.scale, layers=self.layers, heads=self.heads)

    def in_fork(self) -> "AbstractContextManager[ForkModel]":
        from edgeattn.export.forks import open_fork

        return open_fork(self.weights, self.model, self.code.fork, self.code.python, self.names)

    def load(self) -> "Loaded":
        from edgeattn.models.load import load_model

        weights, model = (None if x is None else os.fspath(x) for x in (self.weights, self.model))
        names = Path(self.names) if isinstance(self.names, os.PathLike) else self.names
        layers = [self.layers] if isinstance(self.layers, str | os.PathLike) else self.layers or ()
        return load_model(
            weights, model, scale=self.scale, names=names, layers=list(map(Path, layers)), heads=self.heads
        )


@dataclass(frozen=True)
class Traced:
    network: Network
    canvases: np.ndarray
    """The images that it was checked on."""
    box_error: float
    score_error: float
    notes: Sequence[str]
    ap: float | None
    train_ap: float | None
    from_onnx: bool = False
    """Then the errors are from that file, whatever its own provenance says that it was compared with."""

    def in_precision(self, precision: Precision) -> Network:
        network = self.network.with_info(precision=precision)
        if precision == "fp16":
            check_stored(network, self.canvases)
        return network

    def save(self, path: Path, precision: Precision) -> Export:
        (network := self.in_precision(precision)).save(path)
        for line in network.info.warnings:
            report(line)
        return self.result(path, network)

    def result(self, path: Path, network: Network) -> Export:
        figures = len(self.canvases), self.box_error, self.score_error, len(network.pinned)
        return Export(path, network.info, *figures, self.ap, self.train_ap, self.notes)


def trace(
    checkpoint: Checkpoint,
    imgsz: Size | None,
    batch: int,
    input_kind: str,
    pictures: Pictures | None,
    scorer: Scorer | None,
    max_det: int = MAX_DETECTIONS,
) -> Traced:
    if checkpoint.is_onnx:
        return _adopt(checkpoint, imgsz, batch, input_kind, pictures, scorer, max_det)

    def settings(loaded: "Loaded | ForkModel", compared_with: str) -> Any:
        for note in loaded.notes:
            report(note)
        file = Path(checkpoint.weights or "")
        origin = {"weights": file.name, "sha256": digest(file)} if file.is_file() else {"weights": file.name}
        origin["compared_with"] = compared_with
        if loaded.untrained:
            origin["untrained"] = few(loaded.untrained)
        size_hw = parse_size(loaded.imgsz or 640 if imgsz is None else imgsz)
        layout = "uint8_nhwc_bgr" if input_kind == "uint8" else "float_nchw_rgb"
        return size_hw, batch, layout, pictures and pictures.some(SAMPLES), origin, not has_both_sides(imgsz)

    loaded: Loaded | ForkModel
    if checkpoint.uses_fork():
        with checkpoint.in_fork() as loaded:
            exported, basis = loaded.export(*settings(loaded, "fork"))
        original = "the fork's own forward pass"
    else:
        from edgeattn.export.to_onnx import export_onnx

        loaded = checkpoint.load()
        arguments = settings(loaded, "rebuild")
        if loaded.unused:
            raise EdgeAttnError(
                f"{checkpoint.model} has no place for trained layers ({', '.join(loaded.unused)}), and the model would "
                "be wrong without them. Leave out --model, give the config that the weights were trained from, or "
                "train this config first with `edgeattn train`."
            )
        exported, basis, original = export_onnx(loaded, *arguments), _basis(loaded), "edgeattn's rebuild in PyTorch"
    network = exported.network.with_max_det(max_det)
    if network.info != exported.network.info:
        check_stored(network, exported.canvases)
    report(
        "Exported at {}x{}. ".format(*network.info.size_hw)
        + f"On {counted(len(exported.canvases), 'image' if pictures else 'bundled photo')}, every anchor is within "
        f"{exported.box_error:.4f} px and {exported.score_error:.6f} in score of {original}."
    )
    if also := ALSO_COMPARED.get(network.info.head.task):
        report(also)
    if reason := exported.fixed_because:
        advice = "For 16:9 video, --imgsz {}x{} would be quicker, if the model takes it."
        basis.append(
            f"The input stays at this size and batch, because {reason}. "
            + advice.format(*fitted_size(network.info, (9, 16)))
        )
    for note in basis:
        report(note)
    if network.pinned:
        report(f"{len(network.pinned)} nodes could overflow FP16 and will stay FP32.")
    if (ap := scorer(network) if scorer else None) is not None:
        as_trained = min(network.info.size_hw) >= (loaded.imgsz or 0)  # A smaller size costs AP fairly.
        # A fork's own code was compared already, so a lower AP there says only that the labels are others.
        _check_against_training(ap, loaded.train_ap if as_trained and not checkpoint.uses_fork() else None)
    errors = exported.box_error, exported.score_error
    return Traced(network, exported.canvases, *errors, [*loaded.notes, *basis], ap, loaded.train_ap)


def _adopt(
    checkpoint: Checkpoint,
    imgsz: Size | None,
    batch: int,
    input_kind: str,
    pictures: Pictures | None,
    scorer: Scorer | None,
    max_det: int,
) -> Traced:
    from edgeattn.export.from_onnx import adopt_file

    path, given = Path(checkpoint.weights or ""), {**vars(checkpoint), **vars(checkpoint.code)}
    if extra := [f"--{name}" for name in ("model", "scale", "layers", "heads", "fork", "python") if given[name]]:
        raise EdgeAttnError(f"{path} is already exported. Leave out {' and '.join(extra)}, or give its checkpoint.")
    exported, original = adopt_file(
        path,
        read_names(checkpoint.names) if checkpoint.names else None,
        None if imgsz is None else parse_size(imgsz),
        input_kind == "uint8",
        pictures and pictures.some(SAMPLES),
        {"weights": path.name, "sha256": digest(path), "compared_with": "onnx"},
    )
    network = exported.network if max_det == MAX_DETECTIONS else exported.network.with_max_det(max_det)
    if batch not in (1, network.info.batch):
        raise EdgeAttnError(f"{path} has a batch of {network.info.batch}. Leave out --batch, or give its checkpoint.")
    note = (
        f"On {counted(len(exported.canvases), 'image' if pictures else 'bundled photo')}, the best detections are "
        f"within {exported.box_error:.4f} px and {exported.score_error:.6f} in score of {path.name}'s {original}."
    )
    report(note)
    if (ap := scorer(network) if scorer else None) is not None:
        _check_against_training(ap, None)
    return Traced(network, exported.canvases, exported.box_error, exported.score_error, [note], ap, None, True)


def _basis(loaded: "Loaded") -> list[str]:
    """What the comparison leaves open, where other code trained the weights."""
    evidence = "agree with the rebuild" if loaded.confirmed else "cannot test the rebuild"
    return [
        "The comparison was with edgeattn's rebuild of the model, not with the code that trained it. The checkpoint's "
        f"BatchNorm statistics {evidence}. To compare with that code, give its folder as --fork DIR."
    ] * loaded.rebuilt


def _check_against_training(ap: float, train_ap: float | None) -> None:
    """This catches a changed `forward` that the BatchNorm statistics do not show, if it ruins the model."""
    recorded = "" if train_ap is None else f"; training recorded {100 * train_ap:.1f}"
    report(f"FP32 scores {100 * ap:.1f} AP on these labels{recorded}.")
    if train_ap is not None and ap < LEAST_SHARE_OF_TRAINING_AP * train_ap:
        raise EdgeAttnError(
            f"The model scores {100 * ap:.1f} AP here{recorded}, so nothing was written. If these are the labels "
            "that it was validated on, your fork's layers compute something other than what is printed above: "
            "give its folder as --fork DIR. If they are not, leave out --data and score it with `edgeattn eval`."
        )

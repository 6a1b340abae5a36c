"""From a checkpoint and the code that trained it to a network that is checked against that code."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from edgeattn import __version__
from edgeattn.backends.ort.session import open_session
from edgeattn.core.description.head import Head
from edgeattn.core.description.layouts import check_task
from edgeattn.core.description.metadata import InputLayout, ModelInfo
from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.letterbox import to_input
from edgeattn.core.names import read_names
from edgeattn.core.wording import counted
from edgeattn.export.checks import Exported, canvases_for, check_size, differences, within_limits
from edgeattn.export.child import Child, File, started
from edgeattn.export.lowering import lower
from edgeattn.export.naming import attention_blocks, name_nodes
from edgeattn.export.resizable import with_resizing
from edgeattn.graph.answers import Answer, logit
from edgeattn.graph.editing import to_bytes
from edgeattn.graph.foreign.adoption import adopt
from edgeattn.graph.parity import check_stored
from edgeattn.graph.photos import batches
from edgeattn.graph.rules import check_rules

INSTALLED = "ultralytics"
"""As `--fork`, and where no folder has this name, it means the installed package."""
_LICENSE = "Not stated in the checkpoint. Forks of Ultralytics are AGPL-3.0"


def _answers(outputs: Sequence[np.ndarray], objectness: bool, head: Head) -> Iterator[Answer]:
    """From the outputs of `standalone.decoded.Decoded`."""
    for output, *prototypes in zip(*outputs, strict=True):
        rows, extra = np.split(output if objectness else output.T, [output.shape[objectness] - head.width], axis=1)
        scores = rows[:, 5:] * rows[:, 4:5] if objectness else rows[:, 4:]
        xyxy = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])
        yield Answer(xyxy, logit(scores), extra, *prototypes)


@dataclass
class ForkModel:
    """A model that is loaded in the child process."""

    child: Child
    label: str
    """The fork's name, without its folder."""
    names: tuple[str, ...]
    facts: dict[str, Any]
    """What `standalone.server.Session.open` tells."""
    imgsz: int | None
    train_ap: float | None
    untrained: list[str]
    notes: list[str]
    """Lines to show the user."""

    def export(
        self,
        size_hw: tuple[int, int],
        batch: int = 1,
        input_layout: InputLayout = "uint8_nhwc_bgr",
        frames: Iterable[np.ndarray] | None = None,
        provenance: dict[str, Any] | None = None,
        resizable: bool = False,
    ) -> tuple[Exported, list[str]]:
        """Trace the model, and compare with its unmodified forward pass on `frames` or bundled photos.

        Also gives lines for the user, on what was compared and how the head was read.
        """
        check_size(size_hw, batch, self.facts["stride"])
        canvases = canvases_for(frames, size_hw, self.facts["channels"])
        head = Head(self.facts["task"], extra=tuple(self.facts["extra"]))
        floats: InputLayout = "float_nchw_grey" if self.facts["channels"] == 1 else "float_nchw_rgb"
        info = ModelInfo(self.names, size_hw, input_layout=floats, head=head)
        form: dict[str, Any] = {}

        def forward(images: np.ndarray) -> list[Answer]:
            np.save(self.child.scratch / "images.npy", to_input(images, floats))
            form.update(self.child.ask("answer"))
            with np.load(self.child.scratch / "answers.npz") as outputs:
                return list(_answers(list(outputs.values()), form["objectness"], head))

        expected, whole = forward(canvases), self._trace(batch, size_hw)
        found = self._run(whole, replace(info, batch=batch), canvases, form["objectness"])
        errors = differences(expected, found, head)
        if not (passed := within_limits(errors)).all():
            raise self._mismatch(errors, int(passed.argmin()))

        attention = attention_blocks(whole, self.facts["kinds"], set(self.facts["written"]))
        keys = {"task": head.task, "kpt_shape": list(head.extra)}
        network = adopt(ir.to_proto(whole), self.label, keys=keys, names=self.names, nms=form["nms"], canvases=canvases)
        network = network.taking_bytes() if input_layout == "uint8_nhwc_bgr" else network
        origin = {"edgeattn": __version__, **(provenance or {}), "fork": self.label}
        network = network.with_info(license=self.facts["license"] or _LICENSE, attention=attention, provenance=origin)
        check_stored(network, canvases, expected)
        notes = [f"The model was run by the code of {self.label}."]
        if form["extra"]:
            notes.append(f"The head gives {counted(form['extra'], 'more number')} for each box, which are left out.")
        if network.info.head.own_decoding:
            notes.append("The head decodes boxes in a way of its own, which is kept, in FP32.")
        exported = Exported(network, canvases, *errors.max(axis=0).tolist())
        return with_resizing(exported, self._trace, forward) if resizable else exported, notes

    def _trace(self, batch: int, size_hw: tuple[int, int]) -> ir.Model:
        self.child.ask("trace", batch=batch, size=size_hw)
        proto = onnx.load(self.child.scratch / "traced.onnx")
        places = name_nodes(proto.graph)
        try:
            check_rules(whole := lower(proto))
        except (EdgeAttnError, RuntimeError, onnx.shape_inference.InferenceError) as error:
            named = dict.fromkeys(
                place for name, place in places.items() if re.search(rf"[ ('\"]{re.escape(name)}[ )'\"]", str(error))
            )
            lines = [f"{place} cannot be exported as it is written." for place in named]
            raise EdgeAttnError("\n".join([*lines, str(error)])) from error
        return whole

    @staticmethod
    def _run(whole: ir.Model, info: ModelInfo, canvases: np.ndarray, objectness: bool) -> Iterator[Answer]:
        session = open_session(to_bytes(whole))
        # A graph that the tracer lost hold of the image in has no input.
        for images, count in batches(canvases, info):
            outputs = session.run(None, {value.name: images for value in session.get_inputs()})
            yield from _answers([output[:count] for output in outputs], objectness, info.head)

    def _mismatch(self, errors: np.ndarray, image: int) -> EdgeAttnError:
        box_error, score_error = errors.max(axis=0)
        if layer := self.child.ask("blame", index=image):
            cause = (
                f"{layer} does what tracing cannot follow: it branches on its input's values, draws random numbers, or "
                "computes outside PyTorch, as in numpy or an extension. Write its forward without that."
            )
        else:
            cause = (
                "Each layer traces faithfully. If the model magnifies rounding, as one does that is barely trained or "
                "is shown unfamiliar images, check it on its own kind with --images. Otherwise look for a forward that "
                "changes a view of a tensor in place, which ONNX does not carry over to the tensor."
            )
        return EdgeAttnError(
            f"The ONNX graph differs from the fork's own forward pass by up to {box_error:.2f} px and "
            f"{score_error:.4f} in score, so it was not written. {cause}"
        )


def _existing(path: File | None, option: str) -> str | None:
    if path is not None and not Path(path).is_file():
        raise EdgeAttnError(f"{path} is not a file. With --fork, {option} takes the path of one.")
    return None if path is None else str(Path(path).resolve())


@contextmanager
def open_fork(
    weights: File | None,
    config: File | None,
    fork: File | None,
    python: File | None,
    names: Sequence[str] | File | None = None,
) -> Iterator[ForkModel]:
    """Load `weights` with the code in the folder `fork`, or else with the packages that `python` has."""
    folder = None if fork is None else Path(fork).expanduser().resolve()
    if folder and not folder.is_dir():
        if str(fork) != INSTALLED:
            raise EdgeAttnError(
                f"--fork {fork} is not a folder. Give the one that holds the training code, or `{INSTALLED}` for the "
                "installed package."
            )
        folder = None
    if weights is None and config is None:
        raise EdgeAttnError("There is nothing to load. Give weights (--weights), a config (--model) or both.")
    files = {"weights": _existing(weights, "--weights"), "config": _existing(config, "--model")}
    given = None if names is None else read_names(Path(names) if isinstance(names, os.PathLike) else names)
    with started(python) as child:
        facts = child.ask("open", folder=folder and str(folder), **files)
        check_task(facts["task"], weights or config)
        if not (count := facts["classes"]):
            raise EdgeAttnError(f"{weights or config} has neither class names nor a class count, so it is no YOLO.")
        if given and len(given) != count:
            raise EdgeAttnError(
                f"{len(given)} class names were given, and the model has {count} classes. Give {count}."
            )
        numbers = list(map(str, range(count)))
        chosen = given or facts["names"] or numbers
        notes = facts["notes"] + ["The classes have numbers, not names. Supply names with --names FILE."] * (
            chosen == numbers
        )
        label, untrained = folder.name if folder else f"the installed {INSTALLED}", ["model"] * (weights is None)
        yield ForkModel(child, label, tuple(chosen), facts, facts["imgsz"], facts["train_ap"], untrained, notes)

"""A whole training run."""

import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.memory import check_memory
from edgeattn.core.progress import listening, progress, report
from edgeattn.evaluation.labels import Dataset, Tally
from edgeattn.models.checkpoint import save_checkpoint
from edgeattn.models.load import Loaded, load_model
from edgeattn.training.batches import Batches, ImageCache
from edgeattn.training.learner import Learner
from edgeattn.training.loss import GAINS
from edgeattn.training.run_folder import Row, RunFolder, fresh_folder
from edgeattn.training.settings import DEFAULT_SIZE, Settings
from edgeattn.training.splits import training_sets
from edgeattn.training.validation import validate
from edgeattn.training.workers import Worker, join


@dataclass(frozen=True)
class Trained:
    path: Path
    """The checkpoint of the best epoch."""
    last: Path
    train: Tally
    val: Tally
    history: tuple[Row, ...]
    """The rows of history.csv. Under torchrun, only the first process has them."""

    @property
    def best(self) -> Row:
        """The row of the best epoch, whose `ap` is its AP50-95 on `val`, in 0..1."""
        return max(reversed(self.history), key=lambda row: row["ap"])


def _quiet(_: object) -> None:
    pass


def train(
    options: Mapping[str, Any],
    output: Path | None = None,
    *,
    resume: bool = False,
    device: str = "auto",
    layers: Sequence[Path] = (),
) -> Trained:
    """Train with `options`, which are fields of `Settings`. Only the first process reports."""
    if resume and output is None:
        raise EdgeAttnError("--resume needs to know which run. Give its folder with -o.")
    with join(device) as worker, listening(_quiet if worker.rank else None):
        first = worker.rank == 0
        folder = RunFolder(output or worker.from_first(fresh_folder))
        settings = worker.from_first(lambda: folder.settings(options, resume))
        continuing = resume and worker.from_first(folder.has_progress)
        data, val = training_sets(settings.data, settings.val, settings.range)
        report(f"For training, read {data.tally}.")
        report(f"For validation, read {val.tally}.")
        loaded = _load(settings, data.names, folder.last if continuing else None, layers)
        run = _Run(settings, folder, worker, loaded, data, val)
        report(
            f"Training {len(data.names)} classes at {run.size} px on {worker.count} x {worker.device.type} in "
            f"{str(run.learner.half or torch.float32).removeprefix('torch.')}, writing to {folder.path}"
        )
        with folder.open(settings, resume) if first else nullcontext():
            trained = Trained(folder.best, folder.last, data.tally, val.tally, tuple(run.all_epochs(continuing)))
        del run  # So that `join` can close the process group.
        if first:
            best = trained.best
            report(f"The best epoch is {best['epoch']}, with AP50-95 {100 * best['ap']:.1f} on val: {folder.best}")
        return trained


def _load(settings: Settings, names: Sequence[str], last: Path | None, layers: Sequence[Path]) -> Loaded:
    torch.manual_seed(settings.seed)
    if last is None:
        loaded = load_model(
            settings.weights,
            settings.model,
            scale=settings.scale,
            names=names,
            classes=len(names),
            layers=layers,
            training=True,
        )
        for note in loaded.notes:
            report(note)
        return loaded
    loaded = load_model(last, layers=layers)
    if loaded.names != tuple(names):
        raise EdgeAttnError(f"The classes in {settings.data} have changed. Start a new run with --weights {last}")
    return loaded


def _describe(row: Row, epochs: int) -> str:
    losses = "  ".join(f"{term} {row[f'{term}_loss']:.3f}" for term in GAINS)
    return (
        f"epoch {row['epoch']:{len(str(epochs))}}/{epochs}  {losses}  AP50-95 {100 * row['ap']:4.1f}  "
        f"AP50 {100 * row['ap50']:4.1f}  {row['seconds']:.1f} s"
    )


@dataclass
class _Run:
    settings: Settings
    folder: RunFolder
    worker: Worker
    loaded: Loaded
    data: Dataset
    val: Dataset

    def __post_init__(self) -> None:
        settings, worker, stride = self.settings, self.worker, max(self.loaded.model.strides)
        self.size = settings.imgsz or self.loaded.imgsz or DEFAULT_SIZE
        if self.size % stride:
            raise EdgeAttnError(
                f"The size must be a multiple of {stride}. Use --imgsz {(self.size // stride + 1) * stride}."
            )
        self.batches = Batches(
            self.data.samples,
            ImageCache((self.size, self.size)),
            settings.batch,
            settings.seed,
            settings.flip,
            worker.rank,
            worker.count,
            worker.loader_threads(),
        )
        self.learner = Learner(self.loaded.model, worker, settings.rate, settings.amp)

    def all_epochs(self, continuing: bool) -> list[Row]:
        history: list[Row] = []
        if continuing:
            state, history = self.folder.load_progress()
            self.learner.restore(state)
            report(f"Resuming after epoch {len(history)}.")
        for epoch in range(len(history), self.settings.epochs):
            start = time.perf_counter()
            row = {"epoch": epoch + 1, **self._learn(epoch)}
            if self.worker.rank == 0:
                row |= self._validate_and_save(history)
                history.append(row | {"seconds": time.perf_counter() - start})
                self.folder.save_progress(self.learner.state(), history)
                report(_describe(history[-1], self.settings.epochs))
        return history

    def _learn(self, epoch: int) -> Row:
        steps, epochs = len(self.batches), self.settings.epochs
        torch.manual_seed(hash((self.settings.seed, epoch, self.worker.rank)))  # For dropout in users' layers.
        batches = self.batches.epoch(epoch, mosaic=epoch < self.settings.mosaic_epochs)
        shown = progress(batches, f"epoch {epoch + 1}", steps)
        try:
            terms = [self.learner.step(*batch, step, steps * epochs) for step, batch in enumerate(shown, epoch * steps)]
        except torch.OutOfMemoryError as error:
            raise EdgeAttnError("The GPU is out of memory. Lower --batch or --imgsz.") from error
        except (MemoryError, RuntimeError) as error:
            check_memory(error, "training (a lower --batch or --imgsz needs less)")
            raise
        losses = self.worker.mean(torch.stack(terms).nanmean(0))
        if not (losses.isfinite().all() and self.learner.is_finite()):
            raise EdgeAttnError(
                f"Training diverged in epoch {epoch + 1}, which was not saved. Start a new run with a lower --lr "
                f"than {self.settings.rate:g}, or with --no-amp."
            )
        return {f"{term}_loss": value for term, value in zip(GAINS, losses.tolist(), strict=True)}

    def _validate_and_save(self, history: Sequence[Row]) -> Row:
        model, batches = self.learner.average, self.batches
        scores = validate(model, self.val, batches.cache, batches.size, batches.threads)
        improved = all(scores.ap >= row["ap"] for row in history)
        for path in [self.folder.last, self.folder.best] if improved else [self.folder.last]:
            save_checkpoint(
                path, model, self.data.names, imgsz=self.size, license=self.loaded.license, train_ap=scores.ap
            )
        return {"ap": scores.ap, "ap50": scores.ap50}

"""The child process. It answers each line of JSON on its input with one on its output."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from .blame import untraceable_layer
from .confinement import confine
from .decoded import Decoded, head_of, run, task_of
from .exporter import export
from .layers import Refusal
from .loading import load
from .sources import Fork


def _entry(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)


class Session:
    """Each method is a request. Arrays and graphs pass through files in the working folder."""

    def open(self, folder: str | None, weights: str | None, config: str | None) -> dict[str, Any]:
        fork = Fork(Path(folder) if folder else None)
        confine(fork.folder, Path.cwd())
        self.model, record = load(weights, config, fork)
        model, (task, extra) = self.model, task_of(self.model)
        names = _entry(model, "names") or record.get("names") or []
        names = [names[key] for key in sorted(names, key=int)] if isinstance(names, Mapping) else list(names)
        self.classes = getattr(head_of(model), "nc", len(names))
        size = _entry(record.get("train_args") or record.get("opt") or _entry(model, "args"), "imgsz")
        size = max(size) if isinstance(size, (list, tuple)) and size else size
        kind = {"detect": "B", "segment": "M", "pose": "P"}.get(task)
        ap, stride = _entry(record.get("train_metrics"), f"metrics/mAP50-95({kind})"), _entry(model, "stride")
        first = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
        return {
            "task": task,
            "extra": extra,
            "classes": self.classes,
            "names": [str(name) for name in names] if len(names) == self.classes else [],
            "channels": 1 if first is not None and first.in_channels == 1 else 3,
            "stride": 32 if stride is None else int(torch.as_tensor(stride).max()) or 32,
            "imgsz": size if isinstance(size, int) else None,
            "train_ap": float(ap) if isinstance(ap, float) and ap > 0 else None,
            "license": record["license"] if isinstance(record.get("license"), str) else "",
            "kinds": {path: type(module).__name__ for path, module in model.named_modules() if path},
            "written": [path for path, one in model.named_modules() if not type(one).__module__.startswith("torch.")][
                1:
            ],
            "notes": fork.notes,
        }

    def answer(self) -> dict[str, Any]:
        """Run the model, as it is, on each of the images. The first that it is ever given show its output's form."""
        self.images = torch.from_numpy(np.load("images.npy")).split(1)
        if not hasattr(self, "decoded"):
            self.decoded = run(self.model, lambda: Decoded(self.model, self.classes, self.images[0]))
        answers = run(self.model, lambda: [self.decoded(image.clone()) for image in self.images])
        np.savez("answers.npz", *(torch.cat(outputs).numpy() for outputs in zip(*answers)))
        return {key: getattr(self.decoded, key) for key in ("nms", "objectness", "extra")}

    def trace(self, batch: int, size: list[int]) -> None:
        image = nn.functional.interpolate(self.images[0], size)
        if not hasattr(self, "simple"):
            self.simple = self.decoded.simplified(image)
        example, simple = torch.cat([image] * batch), self.simple
        run(simple, lambda: simple(example.clone()))  # Heads keep their anchors, which are then traced as constants.
        Path("traced.onnx").write_bytes(export(simple, example, stacks=True))

    def blame(self, index: int) -> str:
        other = self.images[index] if index else torch.rand_like(self.images[0])
        return untraceable_layer(self.model, self.images[0], other)


def serve(replies: Any) -> None:
    session, requests = Session(), sys.stdin
    sys.stdin = Path(os.devnull).open()  # noqa: SIM115  A prompt in the fork's code must not wait for ever.
    torch.set_grad_enabled(False)
    for line in requests:
        name, arguments = json.loads(line)
        try:
            reply = {"result": getattr(session, name)(**arguments)}
        except Refusal as error:
            reply = {"refusal": str(error)}
        print(json.dumps(reply), file=replies, flush=True)

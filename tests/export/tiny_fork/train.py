"""Saves checkpoints in runs/, each with its answer to runs/image.npy. It has no guard against being imported."""

import sys
import types
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.utils import prune

from models import common, yolo


class Scale(nn.Module):
    def forward(self, x):
        return 1.5 * x


class Loss:
    """Pickled under a module that no longer exists."""

    __module__ = "gone"


def save(name, model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    model.train()(image)
    model.loss = Loss()
    torch.save({"model": None, "ema": model.eval().half(), "train_args": {"imgsz": 64}}, runs / f"{name}.pt")
    if name not in ("numpy", "nonzero"):
        np.save(runs / f"{name}.npy", model.float()(image)[0].numpy())


torch.manual_seed(0)
torch.set_grad_enabled(False)
torch.Tensor.cuda = lambda tensor: tensor
runs = Path(__file__).with_name("runs")
image = torch.from_numpy(np.load(runs / "image.npy"))
sys.modules["gone"] = types.SimpleNamespace(Loss=Loss)
old = sys.modules["models.old"] = types.ModuleType("models.old")
exec((runs.parent / "blocks" / "attention.py").read_text().replace("..models", "models"), vars(old))

pruned = yolo.Model(extra=nn.Sequential(old.Tokens(16), Scale()))
prune.l1_unstructured(pruned.model[2].conv, "weight", 0.3)
save("best", pruned)
save("landmarks", yolo.Model(head=yolo.Landmarks))
save("end2end", yolo.Model(head=yolo.EndToEnd))
for task in (yolo.Segment, yolo.Pose, yolo.OBB, yolo.Classify):
    save(task.__name__, yolo.Model(head=task))
for trouble in ("numpy", "nonzero"):
    save(trouble, yolo.Model(extra=common.Odd(trouble)))
torch.save({"model": yolo.Model(extra=common.Odd("extension"))}, runs / "extension.pt")
torch.save(torch.load(runs / "end2end.pt", weights_only=False)["ema"].state_dict(), runs / "state.pt")

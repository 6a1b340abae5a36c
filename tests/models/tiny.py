"""Very small but complete YOLOv10 models, with seeded weights under which the output depends on the picture."""

import torch
from torch import nn

from edgeattn.models.attention import VARIANTS
from edgeattn.models.checkpoint import save_checkpoint
from edgeattn.models.load import load_model

NAMES = ("red", "green", "blue")
SCALES = {"t": [0.1, 0.125, 512]}  # Widths 8, 16, 32, 64, 64.


def tiny_config(attention=None):
    """`attention` is a key of VARIANTS or an `insert` entry. It goes at stride 16, on 64 channels."""
    config = {"base": "yolov10", "scales": SCALES, "nc": len(NAMES)}
    if attention:
        entry = VARIANTS[attention] if isinstance(attention, str) else attention
        # A DCA block needs one before it, here of another width and size.
        config["insert"] = {4: entry, 6: entry} if entry["module"] == "DCA" else {6: entry}
    return config


def pictures(count=2, size=64, seed=0):
    """Smooth random pictures, float RGB NCHW in 0..1."""
    generator = torch.Generator().manual_seed(seed)
    coarse = torch.rand(count, 3, 6, 6, generator=generator)
    smooth = nn.functional.interpolate(coarse, size, mode="bilinear")
    return (smooth + 0.1 * torch.randn(smooth.shape, generator=generator)).clamp(0, 1)


@torch.no_grad()
def randomise(module, seed=0):
    """Fill every weight, so that no gate is saturated and no branch is zero."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in module.state_dict().items():
        if not tensor.is_floating_point() or ".dfl." in name:
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith(("running_var", "weight", "alpha", "beta", "gamma")) and tensor.squeeze().dim() < 2:
            tensor.copy_(0.6 + 0.3 * noise.sigmoid())
        else:
            tensor.copy_(noise * (tensor[0].numel() ** -0.5 if tensor.dim() > 1 else 0.2))
    return module


@torch.no_grad()
def steady(model, seed=0):
    """Give each BatchNorm the statistics of what reaches it from pictures, as training would."""
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.momentum = 1.0
    model.train()(pictures(8, 128, seed))
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum
        norm.running_var += 0.25 * norm.running_var.mean()  # Keeps rounding errors from growing with depth.
    return model.eval()


@torch.no_grad()
def settle(model, seed=0):
    """Random weights, then BatchNorm statistics measured on pictures, then a few confident detections."""
    steady(randomise(model, seed), seed)
    head, bins = model.head, torch.arange(16).repeat(4)
    for level, (boxes, scores) in enumerate(model(pictures(8, 64, seed))):
        targets = (head.one2one_cv2, boxes, 0.7, -0.7 * bins), (head.one2one_cv3, scores, 1.2, -3.0)
        for branches, logits, spread, centre in targets:
            deployed, gain = branches[level][-1], spread / logits.std((0, 2, 3))
            deployed.weight *= gain[:, None, None, None]
            deployed.bias.copy_((deployed.bias - logits.mean((0, 2, 3))) * gain + centre)
    return model


def tiny_model(attention=None, seed=0, config=None):
    """A `Loaded`, as if trained at 64 pixels."""
    loaded = load_model(config=config or tiny_config(attention), names=NAMES)
    settle(loaded.model, seed)
    loaded.imgsz, loaded.untrained, loaded.notes = 64, [], []
    return loaded


def tiny_checkpoint(path, attention=None, seed=0):
    """Write `tiny_model` to `path`, a .safetensors file, and return the path."""
    loaded = tiny_model(attention, seed)
    save_checkpoint(path, loaded.model, loaded.names, imgsz=loaded.imgsz)
    return path

"""Finding the weights that a user named, and reading them by their content."""

import json
import re
import zipfile
from pathlib import Path

from edgeattn.core.errors import EdgeAttnError
from edgeattn.models.checkpoint import read_safetensors
from edgeattn.models.pickles import YOLO_LICENSE, read_pickle
from edgeattn.models.stored import Stored

_HUB_WEIGHTS, _HUB_CONFIG = "model.safetensors", "config.json"
_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".onnx", ".engine", ".yaml", ".yml")


def read_weights(weights: str | Path) -> Stored:
    """Read a file, a Hugging Face repository given as `owner/name`, or a local copy of one."""
    path = Path(weights).expanduser()
    if not path.exists():
        is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path.as_posix()) and path.suffix.lower() not in _SUFFIXES
        if not is_name or path.parent.exists():
            raise EdgeAttnError(
                f"There is no file {weights}. Check the path, or name a Hugging Face repository such as "
                "jameslahm/yolov10n."
            )
        path = _download(path.as_posix())
    if path.is_dir():
        if not (path / _HUB_WEIGHTS).is_file():
            raise EdgeAttnError(f"{weights} has no {_HUB_WEIGHTS}. Name the weights file itself, such as best.pt.")
        path /= _HUB_WEIGHTS
    stored = _read_file(path)
    if path.name == _HUB_WEIGHTS and not stored.layers and path.with_name(_HUB_CONFIG).is_file():
        try:
            stored.names = json.loads(path.with_name(_HUB_CONFIG).read_bytes()).get("names")
        except (ValueError, AttributeError) as error:
            raise EdgeAttnError(f"The {_HUB_CONFIG} of {weights} is damaged ({error}). Download it again.") from error
        stored.license = YOLO_LICENSE
    if broken := [key for key, tensor in stored.tensors.items() if not tensor.isfinite().all()]:
        raise EdgeAttnError(
            f"{weights} has NaN or infinite weights, first in {broken[0]}: its training diverged or overflowed. "
            "Use an earlier checkpoint."
        )
    return stored


def _download(repository: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=[_HUB_WEIGHTS, _HUB_CONFIG]))
    except Exception as error:  # Its errors come from whichever HTTP library it is using.
        raise EdgeAttnError(
            f"There is no local file or folder {repository}. Check the path. If it is a Hugging Face repository, that "
            f"could not be fetched ({type(error).__name__}): check the name and the connection, or download its "
            f"{_HUB_WEIGHTS} and {_HUB_CONFIG} and give their folder."
        ) from error


def _read_file(path: Path) -> Stored:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise EdgeAttnError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    if start.startswith(b"version https://git-lfs"):
        raise EdgeAttnError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository.")
    if not start or (start.startswith(b"PK") and not zipfile.is_zipfile(path)):
        raise EdgeAttnError(f"{path} is {'cut short' if start else 'empty'}. Copy or download it again.")
    if start[8:10] == b'{"':
        return read_safetensors(path)
    if start.startswith((b"PK", b"\x80")):
        return read_pickle(path)
    if start.lstrip().startswith(b"<"):
        raise EdgeAttnError(f"{path} is a web page, not a checkpoint. Download the file itself, by its raw link.")
    remedy = "A config goes with --model." if path.suffix in (".yaml", ".yml") else "Give a .pt or .safetensors file."
    raise EdgeAttnError(f"{path} is not a PyTorch or safetensors checkpoint. {remedy}")

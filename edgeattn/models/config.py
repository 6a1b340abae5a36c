"""Model configs: named or in a file, as edits to stock YOLOv10 or as the rows that YOLO users already have."""

import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import yaml

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.names import read_names
from edgeattn.models.limits import check_yaml
from edgeattn.models.stock import SCALES, stock_rows

FORMAT = 1
Config = dict[str, Any]
_FOLDER = Path(__file__).with_name("configs")
_SCALE_IN_NAME = re.compile(r"(?:(?<=yolov\d)|(?<=yolov\d\d)|(?<=yolo\d\d))[nsmblx](?![a-z])")
_KEPT_KEYS = ("activation", "names", "anchors", "reg_max", "end2end", "kpt_shape", "channels", "ch")
_EDIT_KEYS = ("format", "base", "insert", "replace", "nc", "names", "scale", "scales", "activation")


def config_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.yaml"))


def is_config(name: str) -> bool:
    """Whether a name that could also be weights' is a config's."""
    is_named = _SCALE_IN_NAME.sub("", name) in config_names() and not Path(name).exists()
    return is_named or name.lower().endswith((".yaml", ".yml"))


def read_config(config: str | Path | Mapping[str, Any]) -> Config:
    """Read a file, or a named config. A scale letter in the name, as in `yolov10s-cbam`, sets the scale."""
    if isinstance(config, Mapping):
        return _checked(dict(config), "The config")
    path = Path(config)
    letter = _SCALE_IN_NAME.search(path.name)
    plain = path.with_name(_SCALE_IN_NAME.sub("", path.name)) if letter else path
    named = [_FOLDER / f"{plain.name.removesuffix('.yaml')}.yaml"] if path.parent == Path() else []
    found = next((one for one in (path, plain, *named) if one.is_file()), None)
    if not found:
        raise EdgeAttnError(f"There is no config {config}. Give a YAML file, or one of: {', '.join(config_names())}.")
    try:
        check_yaml(yaml.compose(text := found.read_bytes(), yaml.SafeLoader))
        content = _checked(yaml.safe_load(text), str(config))
        if content.get("names") and isinstance(content["names"], list | dict):
            # As they were written, since YAML makes False of "no".
            content["names"] = read_names(yaml.load(text, yaml.BaseLoader).get("names", content["names"]))
    except (OSError, yaml.YAMLError, ValueError, RecursionError) as error:
        raise EdgeAttnError(f"{config} is not a YAML config: {error}. Weights go with --weights.") from error
    if letter and letter[0] in scales_of(content) and not content.get("scale"):
        content["scale"] = letter[0]
    return content


def _checked(config: Any, name: str) -> Config:
    if not isinstance(config, dict) or not ("backbone" in config or config.get("base") == "yolov10"):
        raise EdgeAttnError(f"{name} is not a model config. It needs `base: yolov10`, or `backbone` and `head` rows.")
    check_format(config.get("format", FORMAT), FORMAT, name)
    if "backbone" not in config and (unknown := [key for key in config if key not in _EDIT_KEYS]):
        raise EdgeAttnError(f"{name} has an unknown key, {unknown[0]!r}. The keys are: {', '.join(_EDIT_KEYS)}.")
    if not isinstance(config.get("scales") or {}, dict):
        raise EdgeAttnError(f"In {name}, `scales` must map each scale to [depth, width, largest width].")
    return config


def check_format(version: Any, latest: int, name: object) -> None:
    """A version may be written as a number or as text. Only a later one calls for an upgrade."""
    number = re.fullmatch(r"\s*0*([1-9]\d{0,8})(\.0*)?\s*", str(version))
    if not number:
        raise EdgeAttnError(f"{name} has format {version!r}, which is no version of edgeattn's. Write {latest}.")
    if int(number[1]) > latest:
        raise EdgeAttnError(f"{name} has format {version}, and this edgeattn reads up to {latest}. Upgrade edgeattn.")


def channels_of(config: Config) -> Any:
    """Ultralytics wrote `ch` before it wrote `channels`."""
    return config.get("channels") or config.get("ch") or 3


def scales_of(config: Config) -> dict[str, Any]:
    if "backbone" not in config:
        return config.get("scales") or SCALES
    return config.get("scales") or {"": [config.get("depth_multiple", 1), config.get("width_multiple", 1), 1 << 20]}


def expand(config: Config, scale: str | None = None) -> Config:
    """The config as plain rows, under `backbone` and `head`, at one scale."""
    scales = scales_of(config)
    scale = scale or config.get("scale") or next(iter(scales))
    if not isinstance(scale, Hashable) or scale not in scales:
        choices = (
            f"Choose from: {', '.join(map(str, scales))}"
            if any(scales)
            else "It has one size only; leave the scale out"
        )
        raise EdgeAttnError(f"The config has no scale {scale!r}. {choices}.")
    factors = scales[scale]
    if not isinstance(factors, list | tuple) or len(factors) != 3 or not all(_positive(one) for one in factors):
        raise EdgeAttnError(f"Scale {scale!r} is {factors}. Write three positive numbers: depth, width, largest width.")
    try:
        if "backbone" in config:
            rows = [list(row) for row in (*config["backbone"], *config.get("head", ()))]
        else:
            rows = _edited(stock_rows(scale), config.get("insert") or {}, config.get("replace") or {})
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise EdgeAttnError(
            "The config's layers are malformed. Write rows as [from, repeats, module, arguments], and edits as "
            "`8: {module: CBAM, kernel: 7}`."
        ) from error
    kept = {key: config[key] for key in _KEPT_KEYS if config.get(key)}
    sizes = {"nc": config.get("nc", 80), "scale": scale, "scales": {scale: list(factors)}}
    return {**sizes, **kept, "backbone": rows[:-1], "head": rows[-1:]}


def rows_of(config: Config) -> list[list[Any]]:
    return [*config["backbone"], *config["head"]]


def describes(config: Config, scale: str | None, own: Config) -> bool:
    """Whether `config` is the one that a checkpoint was trained from. The stored layers are then the better record."""
    if "backbone" not in own or "head" not in own:
        return False
    try:
        given, trained = expand(config, scale or config.get("scale") or own.get("scale")), expand(own)
    except EdgeAttnError:
        return False
    keys = ("scales", "activation", "reg_max", "end2end")
    return rows_of(given) == rows_of(trained) and all(given.get(key) == trained.get(key) for key in keys)


def _positive(value: Any) -> bool:
    return isinstance(value, int | float) and value > 0


def _edited(stock: list[list[Any]], insert: dict[int, Any], replace: dict[int, Any]) -> list[list[Any]]:
    """Whatever read a stock layer reads the last module inserted after it."""
    if outside := [index for index in (*insert, *replace) if index not in range(len(stock) - 1)]:
        raise EdgeAttnError(f"The config edits layer {outside[0]!r}. Use stock numbers, from 0 to {len(stock) - 2}.")
    rows: list[list[Any]] = []
    moved = {-1: -1}

    def renumbered(source: Any) -> Any:
        if isinstance(source, list):
            return [renumbered(one) for one in source]
        if source not in moved:
            raise EdgeAttnError(f"An edit reads from layer {source}. Give -1 or the number of an earlier stock layer.")
        return moved[source]

    def row(edit: Any, source: Any) -> list[Any]:
        arguments = {"module": edit} if isinstance(edit, str) else dict(edit)
        return [renumbered(arguments.pop("from", source)), 1, arguments.pop("module"), [arguments]]

    for index, (source, *rest) in enumerate(stock):
        rows.append(row(replace[index], source) if index in replace else [renumbered(source), *rest])
        added = insert.get(index, [])
        rows += [row(edit, -1) for edit in (added if isinstance(added, list) else [added])]
        moved[index] = len(rows) - 1
    return rows

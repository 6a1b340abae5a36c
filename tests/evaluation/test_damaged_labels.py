"""Label and name files on which a parser could crash or hang."""

import pytest

from edgeattn import EdgeAttnError
from edgeattn.core.names import read_names
from edgeattn.evaluation.datasets import load_dataset
from tests.evaluation.formats import edit, write_coco, write_voc, write_yolo_project


def aliases(depth):
    """A short YAML value that holds 9 ** depth strings."""
    return f"&z{depth} [{aliases(depth - 1)}{f', *z{depth - 1}' * 8}]" if depth else "&z0 a"


YAML_VALUES = {"deep": "[" * 600, "aliases": aliases(11), "escape": '"\\UFFFFFFFF"', "self": "&a [*a]"}


@pytest.mark.parametrize("old", ["images/val", "[blue, green, red]"])
@pytest.mark.parametrize("kind", [*YAML_VALUES, "long", "nul"])
def test_data_yaml(tmp_path, old, kind):
    edit(file := write_yolo_project(tmp_path), old, (YAML_VALUES | {"long": "x" * 300, "nul": '"\\0"'})[kind])
    with pytest.raises(EdgeAttnError, match=r"data\.yaml"):
        load_dataset(file)


@pytest.mark.parametrize("value", ["9" * 5000, aliases(11)], ids=["huge", "aliases"])
def test_a_class_count_that_is_no_number_is_ignored(tmp_path, value):
    edit(file := write_yolo_project(tmp_path), "names", f"nc: {value}\nnames")
    assert len(load_dataset(file).names) == 3


@pytest.mark.parametrize("kind", YAML_VALUES)
def test_names(tmp_path, kind):
    (file := tmp_path / "names.yaml").write_text(f"names: {YAML_VALUES[kind]}")
    with pytest.raises(EdgeAttnError, match=r"names\.yaml"):
        read_names(file)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("160", "[" * 100_000),
        ("160", "9" * 400),
        ("160", "1e-320"),
        ("a.png", "x" * 300),
        ("[10,", "[1e308,"),
        ('"bbox"', '"iscrowd": Infinity, "bbox"'),
    ],
    ids=["deep", "huge", "tiny", "long", "far", "infinite"],
)
def test_coco(tmp_path, old, new):
    edit(file := write_coco(tmp_path / "labels.json", tmp_path), old, new)
    with pytest.raises(EdgeAttnError, match=r"labels\.json"):
        load_dataset(file)


@pytest.mark.parametrize(("old", "new"), [(">160<", ">inf<"), (">160<", ">nan<"), (">10<", ">1e308<")])
def test_voc(tmp_path, old, new):
    edit(write_voc(tmp_path, tmp_path) / "a.xml", old, new)
    with pytest.raises(EdgeAttnError, match=r"a\.xml"):
        load_dataset(tmp_path)

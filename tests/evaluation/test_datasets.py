import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from edgeattn import EdgeAttnError
from edgeattn.evaluation.datasets import dataset_images, load_dataset, split_names
from edgeattn.media.sources.images import read_image
from tests.evaluation.formats import (
    SCENES,
    edit,
    edit_json,
    scenes_of,
    write_coco,
    write_images,
    write_voc,
    write_yolo,
    write_yolo_project,
)
from tests.support.tiny import NAMES, picture

OTHER = {"d": {"red": (0, 0, 50, 50)}}


@pytest.mark.parametrize(
    ("labels", "images"),
    [
        ("annotations.json", "images"),
        ("annotations/instances_val2017.json", "val2017"),
        ("annotations/instances_default.json", "images/default"),
        ("valid/_annotations.coco.json", "valid"),
        ("labels.json", "data"),
    ],
)
def test_coco_layouts(tmp_path, labels, images):
    file = write_coco(tmp_path / labels, tmp_path / images)
    for path in file, tmp_path:
        dataset = load_dataset(path)
        assert (dataset.names, scenes_of(dataset)) == (NAMES, SCENES)


@pytest.mark.parametrize(("labels", "images"), [("Annotations", "JPEGImages"), (".", "."), ("valid", "valid")])
def test_voc_layouts(tmp_path, labels, images):
    write_voc(tmp_path / labels, tmp_path / images)
    (tmp_path / labels / "._a.xml").write_bytes(b"\0\5\26\7")
    dataset = load_dataset(tmp_path)
    assert (dataset.names, dataset.ordered, scenes_of(dataset)) == (NAMES, False, SCENES)


@pytest.mark.parametrize(("labels", "images"), [("labels", "images"), (".", "."), ("labels/val", "images/val")])
def test_yolo_folders_without_a_yaml(tmp_path, labels, images):
    write_yolo(tmp_path / labels, tmp_path / images)
    assert load_dataset(tmp_path).names == ("0", "1", "2")
    (tmp_path / "classes.txt").write_text("\n".join(NAMES))
    assert scenes_of(load_dataset(tmp_path)) == SCENES


@pytest.mark.parametrize(
    "text",
    [
        "train: ../train/images\nval: ../valid/images\nnc: 3\nnames: ['blue', 'green', 'red']",
        "path: /content/gone\nval: valid/images\ntest:\nnames:\n  2: red\n  0: blue\n  1: green",
        "val: C:\\Users\\me\\set\\valid\\images\nnames: [blue, green, red]",
        "\ufeffval: [valid/images]\r\nnames:\r\n- blue\r\n- green\r\n- red\r\n",
        "val: list.txt\nnames: [blue, green, red]",
    ],
)
def test_data_yaml_as_tools_save_it(tmp_path, text):
    write_yolo(tmp_path / "valid/labels", tmp_path / "valid/images")
    (tmp_path / "list.txt").write_text("".join(f".\\valid\\images\\{stem}.png\n" for stem in SCENES))
    (tmp_path / "data.yaml").write_bytes(text.encode())
    assert scenes_of(load_dataset(tmp_path / "data.yaml")) == SCENES


def test_a_missing_split_folder_is_not_replaced_by_another(tmp_path):
    file = write_yolo_project(tmp_path, train=OTHER)
    edit(file, "names", "val: valid/images\nnames")
    with pytest.raises(EdgeAttnError, match="refers to valid/images"):
        load_dataset(file)


@pytest.mark.parametrize("name", ["data.yaml", "classes.txt", "annotations.json"])
def test_an_empty_file_in_a_folder_is_not_passed_over(tmp_path, name):
    write_yolo(tmp_path, tmp_path)
    (tmp_path / name).touch()
    with pytest.raises(EdgeAttnError, match=name):
        load_dataset(tmp_path)


def test_yaml_names_stay_text(tmp_path):
    file = write_yolo_project(tmp_path)
    edit(file, "blue, green, red", "no, 007, null")
    assert load_dataset(file).names == ("no", "007", "null")


def test_untidy_yolo_labels_equal_clean_ones(tmp_path):
    file = write_yolo_project(tmp_path)
    labels = tmp_path / "labels/val"
    (labels / "c.txt").unlink()
    first = (labels / "a.txt").read_text()
    (labels / "a.txt").write_bytes(f"\ufeff{first}\n{first}1 0.5 0.5 0 0.2\n".replace("\n", " \r\n").encode())
    (labels / "b.txt").write_text(f"1.0\t0.25 0.25 0.75 0.5 0.5 {100 / 120}")
    dataset = load_dataset(file)
    assert scenes_of(dataset) == SCENES
    assert dataset.box_counts().tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("3 .5 .5 .1 .1", "class 3 is not one of 0 to 2"),
        ("0 80 60 20 20", "80 is not between"),
        ("0 .5 .5 .1 nan", "nan is not between"),
        ("0 .5 .5 .1 .1 .9", "5 numbers"),
        ("0 0,5 0,5 0,1 0,1", "0,5"),
        ("red .5 .5 .1 .1", "red"),
    ],
)
def test_a_bad_yolo_line_is_named(tmp_path, line, cause):
    file = write_yolo_project(tmp_path)
    (tmp_path / "labels/val/b.txt").write_text(f"\n{line}\n")
    with pytest.raises(EdgeAttnError, match=rf"b\.txt, line 2: .*{cause}"):
        load_dataset(file)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda stored: stored.pop("categories"), "'categories' is missing"),
        (lambda stored: stored["annotations"][1].update(category_id=2), r"annotations\[1\]: category_id 2"),
        (lambda stored: stored["annotations"][0].update(bbox=[1, 2]), r"annotations\[0\]: the bbox"),
        (lambda stored: stored["images"][0].update(file_name="gone.png"), "gone.png, which is not there"),
        (lambda stored: stored["images"][0].update(width=100), "160x120, but its labels were drawn on a 100x120"),
        (lambda stored: stored["images"][0].update(id=1), "same id"),
        (lambda stored: stored["annotations"].clear(), "no labelled objects"),
    ],
)
def test_bad_coco_is_explained(tmp_path, change, cause):
    file = write_coco(tmp_path / "labels.json", tmp_path)
    edit_json(file, change)
    with pytest.raises(EdgeAttnError, match=cause):
        load_dataset(file)


@pytest.mark.parametrize(("old", "new", "cause"), [("</annotation>", "", "line"), (">40<", ">x<", "xmin> must be")])
def test_bad_voc_is_explained(tmp_path, old, new, cause):
    edit(write_voc(tmp_path, tmp_path) / "b.xml", old, new)
    with pytest.raises(EdgeAttnError, match=rf"b\.xml: .*{cause}"):
        load_dataset(tmp_path)


def test_voc_ignores_stale_names_body_parts_and_zero_sizes(tmp_path):
    file = write_voc(tmp_path, tmp_path) / "b.xml"
    edit(file, "b.png", "a.png")
    edit(file, "<width>160", "<width>0")
    edit(file, "<bndbox>", "<part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part><bndbox>")
    assert scenes_of(load_dataset(tmp_path)) == SCENES


def test_roboflows_project_category_is_not_a_class(tmp_path):
    def add_parent(stored):
        for category in stored["categories"]:
            category["supercategory"] = "shapes"
        stored["categories"].append({"id": 0, "name": "shapes", "supercategory": "none"})

    file = write_coco(tmp_path / "_annotations.coco.json", tmp_path)
    edit_json(file, add_parent)
    assert load_dataset(file).names == NAMES


def test_labels_follow_an_image_that_was_resized(tmp_path):
    write_voc(tmp_path, tmp_path)
    Image.new("RGB", (80, 60)).save(tmp_path / "b.png")
    assert scenes_of(load_dataset(tmp_path))["b"] == {"green": (20, 15, 60, 50)}


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("tool_reads_exif", [False, True])
def test_boxes_land_on_the_object_in_a_rotated_photo(tmp_path, orientation, tool_reads_exif):
    write_voc(tmp_path, tmp_path, {"a": {"red": (10, 20, 70, 50)}})
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(picture(red=(10, 20, 70, 50))[..., ::-1]).save(tmp_path / "a.png", exif=exif)
    rows, columns = np.nonzero(read_image(tmp_path / "a.png")[..., 2] == 255)
    upright = (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
    if tool_reads_exif:
        write_voc(tmp_path, tmp_path / ".spare", {"a": {"red": upright}})
        edit(tmp_path / "a.xml", "160</width><height>120", "120</width><height>160")
    assert scenes_of(load_dataset(tmp_path)) == {"a": {"red": upright}}


def test_choosing_splits(tmp_path):
    file = write_yolo_project(tmp_path, train={"e": {}}, val=SCENES, test=OTHER)
    assert split_names(file) == ["train", "val", "test"]
    assert scenes_of(load_dataset(file)) == SCENES
    assert scenes_of(load_dataset(file, "test")) == OTHER
    assert scenes_of(load_dataset(f"{file}:valid+test", "train")) == SCENES | OTHER
    with pytest.raises(EdgeAttnError, match=r"no split 'dev'\. Choose from train, val, test"):
        load_dataset(f"{file}:dev")


def test_an_undivided_data_set_refuses_a_split_that_the_user_named(tmp_path):
    file = write_coco(tmp_path / "labels.json", tmp_path)
    assert split_names(file) == []
    assert len(dataset_images(file, "train")) == 3
    with pytest.raises(EdgeAttnError, match="not divided"):
        load_dataset(f"{file}:test")


def test_voc_splits_with_different_classes_join_by_name(tmp_path):
    write_voc(tmp_path / "Annotations", tmp_path / "JPEGImages", SCENES | OTHER)
    (lists := tmp_path / "ImageSets/Main").mkdir(parents=True)
    for name, text in {"val": "d\r\n", "test": "a\nb.png\nc\nd", "red_val": "d 1"}.items():
        (lists / f"{name}.txt").write_text(text)
    assert split_names(tmp_path) == ["test", "val"]
    both = load_dataset(f"{tmp_path}:val+test")
    assert (both.names, len(both.samples), scenes_of(both)) == (NAMES, 4, SCENES | OTHER)


@pytest.mark.parametrize(("lists", "splits"), [(["default"], []), (["Train", "Validation"], ["train", "val"])])
def test_cvats_subset_names(tmp_path, lists, splits):
    write_voc(tmp_path / "Annotations", tmp_path / "JPEGImages")
    (tmp_path / "ImageSets/Main").mkdir(parents=True)
    for name in lists:
        (tmp_path / f"ImageSets/Main/{name}.txt").write_text("a\nb\nc")
    assert (split_names(tmp_path), scenes_of(load_dataset(tmp_path, "train"))) == (splits, SCENES)


def test_images_need_no_labels_but_scores_do(tmp_path):
    write_images(tmp_path / "images/train")
    (tmp_path / "data.yaml").write_text("train: images/train")
    assert [path.stem for path in dataset_images(tmp_path / "data.yaml", "train")] == list(SCENES)
    with pytest.raises(EdgeAttnError, match="Found no labels"):
        load_dataset(tmp_path / "data.yaml")


boxes = st.tuples(st.integers(0, 79), st.integers(0, 59), st.integers(80, 160), st.integers(60, 120))


@pytest.mark.slow
@given(scene=st.dictionaries(st.sampled_from(NAMES), boxes, min_size=1))
def test_every_format_gives_back_the_boxes_written(tmp_path_factory, scene):
    root, scenes = tmp_path_factory.mktemp("set"), {"a": scene}
    paths = (
        write_coco(root / "coco/labels.json", root / "coco", scenes),
        write_voc(root / "voc", root / "voc", scenes),
        write_yolo_project(root / "yolo", val=scenes),
    )
    assert [scenes_of(load_dataset(path)) for path in paths] == [scenes] * 3


def test_real_data_sets(data):
    cells = load_dataset(f"{data / 'bccd'}:trainval+test")
    assert (cells.names, len(cells.samples)) == (("Platelets", "RBC", "WBC"), 364)
    assert cells.box_counts().sum() == 4888 - 2  # two have no size
    coco = load_dataset(data / "coco-val")
    assert (len(coco.names), coco.names[-1], sum(len(sample.xyxy) for sample in coco.samples)) == (
        80,
        "toothbrush",
        2844,
    )

"""Data sets that would give a wrong score without a word: each gives the clean result, or names the cause."""

import shutil
import unicodedata

import pytest

from edgeattn import EdgeAttnError
from edgeattn.evaluation.classes import match_classes
from edgeattn.evaluation.datasets import load_dataset, split_names
from edgeattn.evaluation.labels import Tally
from tests.evaluation.formats import (
    HEIGHT,
    SCENES,
    WIDTH,
    edit,
    edit_json,
    scenes_of,
    write_coco,
    write_images,
    write_voc,
    write_yolo,
    write_yolo_project,
)

ACCENTED = {f"café {stem}": boxes for stem, boxes in SCENES.items()}
WRITERS = {
    "yolo": lambda root, scenes: write_yolo_project(root, val=scenes),
    "voc": lambda root, scenes: write_voc(root / "Annotations", root / "JPEGImages", scenes),
    "coco": lambda root, scenes: write_coco(root / "annotations/instances_val.json", root / "images/val", scenes),
}


def decomposed(name):
    return unicodedata.normalize("NFD", name)


def by_stem(dataset):
    return [boxes for _, boxes in sorted(scenes_of(dataset).items())]


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("respell", [str.upper, decomposed])
@pytest.mark.parametrize("which", ["images", "all the rest"])
def test_letter_case_and_unicode_form_do_not_matter(tmp_path, kind, respell, which):
    WRITERS[kind](tmp_path, ACCENTED)
    for path in sorted(tmp_path.rglob("*"), reverse=True):
        if (path.suffix == ".png") == (which == "images"):
            path.rename(path.with_name(respell(path.name)))
    dataset = load_dataset(tmp_path)
    assert (by_stem(dataset), dataset.tally) == (list(SCENES.values()), Tally(3, 3))


def test_names_that_differ_only_in_case_keep_their_own_labels(tmp_path):
    data = write_yolo_project(tmp_path)
    write_images(tmp_path / "images/val", {"A": {}})
    assert scenes_of(load_dataset(data)) == SCENES | {"A": {}}
    (labels := tmp_path / "labels/val/b.txt").rename(labels.with_name("B.txt"))
    shutil.copy(labels.with_name("B.txt"), labels.with_name("b.TXT"))
    with pytest.raises(EdgeAttnError, match=r"between .*B\.txt and .*b\.TXT"):
        load_dataset(data)


def test_class_names_pair_in_either_unicode_form(tmp_path):
    (data := write_yolo_project(tmp_path)).write_text("val: images/val\nnames: [bleu, vert, doré]", "utf-8")
    assert match_classes(load_dataset(data), [decomposed("DORÉ"), "vert", "bleu"])[1] == ()


@pytest.mark.parametrize("kind", WRITERS)
def test_lost_images_are_an_error(tmp_path, kind):
    WRITERS[kind](tmp_path, SCENES)
    next(tmp_path.rglob("b.png")).unlink()
    with pytest.raises(EdgeAttnError, match=r"b\.(txt has no image|xml has no image|png, which is not there)"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(("kind", "images"), [("yolo", 4), ("voc", 3), ("coco", 3)])
def test_images_without_labels_are_counted(tmp_path, kind, images):
    WRITERS[kind](tmp_path, SCENES)
    write_images(next(tmp_path.rglob("a.png")).parent, {"new": {}})
    assert load_dataset(tmp_path).tally == Tally(images, 3, images_without_labels=1)


def test_a_stray_label_among_many_is_counted_and_other_text_is_not(tmp_path):
    write_yolo(tmp_path, tmp_path, {str(index): SCENES["b"] for index in range(60)})
    (tmp_path / "7.png").unlink()
    (tmp_path / "README.txt").write_text("2024 field trial\n")
    tally = load_dataset(tmp_path).tally
    assert str(tally) == "59 images and 59 boxes; 1 file found no partner: 1 label file without an image"


@pytest.mark.parametrize(
    ("labels", "images"),
    [
        ("day2", "day2"),
        ("Annotations/day2", "JPEGImages/day2"),
        ("Annotations/day2", "JPEGImages"),
        ("day2/Annotations", "day2/JPEGImages"),
    ],
)
@pytest.mark.parametrize("at_the_top_too", [False, True])
def test_voc_subfolders(tmp_path, labels, images, at_the_top_too):
    write_voc(tmp_path / labels, tmp_path / images)
    top = ("Annotations", "JPEGImages") if labels.startswith("Annotations") else (".", ".")
    extra = {"d": SCENES["b"]} if at_the_top_too else {}
    write_voc(*(tmp_path / name for name in top), extra)
    assert scenes_of(load_dataset(tmp_path)) == SCENES | extra


def test_voc_subfolders_may_repeat_names_and_be_splits(tmp_path):
    for split, boxes in ("train", SCENES["a"]), ("val", SCENES["b"]):
        write_voc(tmp_path / "Annotations" / split, tmp_path / "JPEGImages" / split, {"0": boxes})
    dataset = load_dataset(tmp_path)
    assert (split_names(tmp_path), dataset.tally) == (["train", "val"], Tally(1, 1))
    assert dataset.samples[0].path == tmp_path / "JPEGImages/val/0.png"


@pytest.mark.parametrize("write", [write_voc, write_yolo])
def test_linked_subfolders_are_followed_without_looping(tmp_path, write):
    root, elsewhere = tmp_path / "set", tmp_path / "elsewhere"
    write(root / "labels", root / "images", {"d": SCENES["b"]})
    write(elsewhere / "labels", elsewhere / "images")
    for name in "labels", "images":
        (root / name / "day2").symlink_to(elsewhere / name)
        (elsewhere / name / "back").symlink_to(root / name)
    assert load_dataset(root).tally == Tally(4, 4)


def test_an_image_listed_twice_keeps_its_boxes_unless_the_entries_disagree(tmp_path):
    file = write_coco(tmp_path / "labels.json", tmp_path)
    edit_json(file, lambda stored: stored["images"].append(stored["images"][0] | {"id": 99}))
    assert (scenes_of(load_dataset(file)), load_dataset(file).tally) == (SCENES, Tally(3, 3))
    edit_json(file, lambda stored: stored["annotations"][0].update(image_id=99))
    with pytest.raises(EdgeAttnError, match=r"labels .*a\.png twice"):
        load_dataset(file)


@pytest.mark.parametrize(
    ("rewrite", "cause"),
    [
        (lambda x, y, w, h: {"bbox": [x, y, x + w, y + h]}, "as corners"),
        (lambda x, y, w, h: {"bbox": [x / 4, y / 4, (x + w) / 4, (y + h) / 4], "area": w * h / 16}, "as corners"),
        (lambda x, y, w, h: {"bbox": [x / WIDTH, y / HEIGHT, w / WIDTH, h / HEIGHT]}, "as fractions"),
        (lambda x, y, w, h: {"bbox": [9 * x, 9 * y, w, h]}, "lie outside their images"),
    ],
)
def test_coco_boxes_in_another_convention(tmp_path, rewrite, cause):
    file = write_coco(tmp_path / "labels.json", tmp_path)
    edit_json(file, lambda stored: [entry.update(rewrite(*entry["bbox"])) for entry in stored["annotations"]])
    with pytest.raises(EdgeAttnError, match=rf"labels\.json.*{cause}"):
        load_dataset(file)


def test_a_box_may_overhang_its_image(tmp_path):
    scenes = {"a": {"red": (120, 20, 200, 50), "blue": (5, 5, 165, 125)}}
    assert scenes_of(load_dataset(write_coco(tmp_path / "labels.json", tmp_path, scenes))) == scenes


def test_voc_boxes_as_fractions(tmp_path):
    file = write_voc(tmp_path, tmp_path, {"a": {"red": (11, 22, 33, 44)}}) / "a.xml"
    for number in 11, 22, 33, 44:
        edit(file, f">{number}<", f">0.{number}<")
    with pytest.raises(EdgeAttnError, match="as fractions"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 .5 .5 .2 .2 .9 1", "confidence and a track id"),
        ("0 .5 .5 .2 .2 17 .9", "confidence and a track id"),
        ("0 .7 .1 .9 .4", "corners"),
    ],
)
def test_yolo_lines_in_another_convention(tmp_path, line, cause):
    data = write_yolo_project(tmp_path, val={"a": {}})
    (tmp_path / "labels/val/a.txt").write_text(line)
    with pytest.raises(EdgeAttnError, match=rf"a\.txt, line 1: .*{cause}"):
        load_dataset(data)


def test_real_awkward_labels(data):
    folder = data / "awkward/labels"
    for name in "upper_TXT", "voc_subfolder", "coco_image_twice", "clean/voc", "clean/coco.json":
        assert load_dataset(folder / name).tally == load_dataset(folder / "clean").tally == Tally(6, 119)
    causes = {"images_missing": "5 of 6", "coco_xyxy": "corners", "coco_normalised": "fractions"}
    for name, cause in (causes | {"conf_and_track": "track id"}).items():
        with pytest.raises(EdgeAttnError, match=f"{name}.*{cause}"):
            load_dataset(folder / name)

"""Small data sets of coloured rectangles, written in each label format."""

import json

import cv2

from tests.support.tiny import NAMES, picture

WIDTH, HEIGHT = 160, 120
SCENES = {
    "a": {"red": (10, 20, 70, 80), "blue": (90, 10, 150, 60)},
    "b": {"green": (40, 30, 120, 100)},
    "c": {},
}


def write_images(folder, scenes=SCENES):
    folder.mkdir(parents=True, exist_ok=True)
    for stem, boxes in scenes.items():
        cv2.imwrite(str(folder / f"{stem}.png"), picture(HEIGHT, WIDTH, **boxes))


def write_coco(file, images, scenes=SCENES, ids=(1, 5, 9)):
    write_images(images, scenes)
    boxes = [(index, name, box) for index, scene in enumerate(scenes.values()) for name, box in scene.items()]
    stored = {
        "images": [
            {"id": index, "file_name": f"{stem}.png", "width": WIDTH, "height": HEIGHT}
            for index, stem in enumerate(scenes)
        ],
        "categories": [{"id": number, "name": name} for number, name in zip(ids, NAMES, strict=True)][::-1],
        "annotations": [
            {"id": 0, "image_id": index, "category_id": ids[NAMES.index(name)], "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for index, name, (x1, y1, x2, y2) in boxes
        ],
    }
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(stored))
    return file


def write_voc(labels, images, scenes=SCENES):
    write_images(images, scenes)
    labels.mkdir(parents=True, exist_ok=True)
    for stem, boxes in scenes.items():
        objects = "".join(
            f"<object><name>{name}</name><difficult>0</difficult>\n<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
            f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
            for name, (x1, y1, x2, y2) in boxes.items()
        )
        size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
        (labels / f"{stem}.xml").write_text(
            f"<annotation><filename>{stem}.png</filename>{size}\n{objects}</annotation>"
        )
    return labels


def write_yolo(labels, images, scenes=SCENES):
    write_images(images, scenes)
    labels.mkdir(parents=True, exist_ok=True)
    for stem, boxes in scenes.items():
        lines = [
            f"{NAMES.index(name)} {(x1 + x2) / 2 / WIDTH} {(y1 + y2) / 2 / HEIGHT} {(x2 - x1) / WIDTH} "
            f"{(y2 - y1) / HEIGHT}\n"
            for name, (x1, y1, x2, y2) in boxes.items()
        ]
        (labels / f"{stem}.txt").write_text("".join(lines))
    return labels


def write_yolo_project(root, **splits):
    """A data.yaml with the splits given, or with `SCENES` as val."""
    splits = splits or {"val": SCENES}
    for name, scenes in splits.items():
        write_yolo(root / "labels" / name, root / "images" / name, scenes)
    entries = "".join(f"{name}: images/{name}\n" for name in splits)
    (root / "data.yaml").write_text(f"{entries}names: [{', '.join(NAMES)}]\n")
    return root / "data.yaml"


def scenes_of(dataset):
    """The data set in the form of `SCENES`."""
    return {
        sample.path.stem: {
            dataset.names[class_id]: tuple(round(float(value), 2) for value in box)
            for class_id, box in zip(sample.class_id, sample.xyxy, strict=True)
        }
        for sample in dataset.samples
    }


def edit(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))


def edit_json(file, change):
    stored = json.loads(file.read_text())
    change(stored)
    file.write_text(json.dumps(stored))

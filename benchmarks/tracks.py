"""The accuracy of our tracker beside the ByteTrack of `trackers`, on the same boxes, and its time a frame.

    python -m benchmarks.tracks --peer-python PYTHON

The sequences are TUD-Campus and TUD-Stadtmitte of MOT15, as motmetrics ships them. "Real" boxes are the results that it
ships with them, without their ids; they have no scores. "Noisy" ones are the labels, shaken, scored and thinned.
"""

import json
import sys
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from time import process_time

import numpy as np

from benchmarks.common import machine, make_parser, measure, run_script, save, table
from edgeattn import Detections
from edgeattn.media.records import Frame
from edgeattn.runtime.tracking.sequences import Tracker
from edgeattn.tasks.detect import Wanted

PEER = Path(__file__).with_name("peer.py")
CONF, FPS, MOST_BEHIND, MOST_MILLISECONDS = 0.25, 25.0, 1.0, 0.3
PACES = {"all": (1, 1.0), "half dropped": (1, 0.5), "every 5th": (5, 1.0)}
HEADER = ("Sequence", "Boxes", "Frames", "edgeattn", "trackers", "trackers, starting tracks at once", "Target")


def boxes_of(rows: np.ndarray, noisy: bool, random: np.random.Generator) -> np.ndarray:
    """[N, 5] corners and scores, from the rows of a MOTChallenge file."""
    size, scores = rows[:, 4:6], np.full(len(rows), 0.9)
    xyxy = np.hstack((rows[:, 2:4], rows[:, 2:4] + size))
    if noisy:
        xyxy += random.normal(0, 0.04, xyxy.shape) * np.tile(size, 2)
        scores = random.choice([0.85, 0.5, 0.18, 0], len(rows), p=[0.6, 0.15, 0.15, 0.1])
    return np.column_stack((xyxy, scores))[scores > 0]


def track(tracker: Tracker, boxes: np.ndarray, index: int) -> Detections:
    found = Detections(boxes[:, :4], boxes[:, 4], np.zeros(len(boxes), int))
    return tracker(found, Frame(boxes, "sequence", index, index / FPS, FPS))


def write_case(sequence: Path, noisy: bool, pace: str, folder: Path) -> Path:
    """The labels, boxes and our tracks, for the frames that are run, numbered again from 1."""
    labels, real = (np.loadtxt(sequence / name, delimiter=",") for name in ("gt.txt", "test.txt"))
    random, (stride, share), given = np.random.default_rng(0), PACES[pace], labels if noisy else real
    indexes = [index for index in range(1, int(labels[:, 0].max()) + 1, stride) if random.random() < share]
    tracker, truth, ours, frames = Tracker(Wanted(CONF)), [], [], []
    for number, index in enumerate(indexes, 1):
        truth += [[number, *row[1:6], 1, 1, 1] for row in labels[labels[:, 0] == index]]
        boxes = boxes_of(given[given[:, 0] == index], noisy, random)
        frames.append([index / FPS, boxes.tolist()])
        found = track(tracker, boxes, index)
        for (x1, y1, x2, y2), track_id in zip(found.xyxy, found.tracker_id, strict=True):
            ours.append([number, track_id, x1, y1, x2 - x1, y2 - y1, 1, -1, -1, -1])
    folder.mkdir(parents=True, exist_ok=True)
    np.savetxt(folder / "gt.txt", truth, "%g", ",")
    np.savetxt(folder / "ours.txt", ours, "%g", ",")
    (folder / "boxes.json").write_text(json.dumps(frames))
    return folder


def milliseconds(objects: int = 30, frames: int = 2000) -> float:
    """Noisy boxes make every stage of the matching run in most frames."""
    random = np.random.default_rng(0)
    rows = np.column_stack((np.zeros((objects, 2)), random.uniform(0, 1000, (objects, 2)), np.full((objects, 2), 80)))
    step = np.pad(random.normal(0, 0.3, (objects, 2)), ((0, 0), (2, 2)))
    scene, tracker = [boxes_of(rows + index * step, True, random) for index in range(frames)], Tracker(Wanted(CONF))
    start = process_time()
    for index, boxes in enumerate(scene):
        track(tracker, boxes, index)
    return 1000 * (process_time() - start) / frames


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, "tracks")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with trackers and motmetrics")
    args = parser.parse_args(argv)

    def peer(function: str, **options: object):
        return json.loads(measure(args.peer_python, PEER, function, json.dumps(options, default=str)).output)

    data = Path(peer("sequences"))
    cases = list(product(("TUD-Campus", "TUD-Stadtmitte"), ("real", "noisy"), PACES))
    folders = [
        write_case(data / name, kind == "noisy", pace, args.work / f"{name}-{kind}-{pace}")
        for name, kind, pace in cases
    ]
    rows = [
        [*case, *(f"{each:.1f}" for each in scores), "met" if scores[0] >= max(scores) - MOST_BEHIND else "missed"]
        for case, scores in zip(cases, peer("hota", cases=folders, conf=CONF, fps=FPS), strict=True)
    ]
    cost = milliseconds()
    speed = f"30 objects take {cost:.2f} ms of CPU time a frame; the target is {MOST_MILLISECONDS}."
    print(save(f"{table(HEADER, rows)}\n\n{speed}\n\n{machine(peer('versions'))}", args.output))
    return cost > MOST_MILLISECONDS or any(row[-1] == "missed" for row in rows)


if __name__ == "__main__":
    run_script(main)

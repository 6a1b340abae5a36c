"""Count the objects that cross a line, in each direction."""

import argparse
from collections import Counter

import numpy as np

from edgeattn import Detector

MARGIN = 0.1  # A centre must pass the line by this share of its box, so that a box that trembles on it counts once.
REMEMBERED = 10_000

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="an ONNX file or an engine")
parser.add_argument("source", help="a video, camera or URL")
parser.add_argument("--line", type=float, nargs=4, required=True, metavar=("X1", "Y1", "X2", "Y2"), help="in pixels")
parser.add_argument("--classes", nargs="+", help="names or ids; the default is all")
parser.add_argument("--stride", type=int, default=1, help="run every Nth frame")
args = parser.parse_args()
start, end = complex(*args.line[:2]), complex(*args.line[2:])
if start == end:
    parser.error("--line needs two different points")

counts, last_seen = Counter(left=0, right=0), {}
with Detector(args.model, classes=args.classes) as detector:
    for result in detector.stream(args.source, track=True, stride=args.stride):
        found = result.detections
        for box, track, name in zip(found.xyxy, found.tracker_id, found.class_name, strict=True):
            # The real part runs along the line, from 0 to 1, and the imaginary part is positive on its right.
            here = (complex(*(box[:2] + box[2:]) / 2) - start) / (end - start)
            if abs(here.imag * (end - start)) <= MARGIN * np.min(box[2:] - box[:2]):
                continue
            before = last_seen.pop(track, here)
            last_seen[track] = here
            if before.imag * here.imag < 0:
                crossing = before + (here - before) * before.imag / (before.imag - here.imag)
                if 0 <= crossing.real <= 1:
                    side = "right" if here.imag > 0 else "left"
                    counts[side] += 1
                    print(f"frame {result.index}: {name} #{track} crossed to the {side}", flush=True)
            if len(last_seen) > REMEMBERED:
                del last_seen[next(iter(last_seen))]
print(f"{counts['left']} to the left, {counts['right']} to the right")

"""Report how many objects stand in each zone, whenever that changes."""

import argparse
from collections import Counter

import cv2
import numpy as np

from edgeattn import Detector


def zone(text):
    name, _, numbers = text.partition("=")
    corners = np.array(numbers.replace(",", " ").split(), np.float32).reshape(-1, 2)
    if len(corners) < 3:
        raise argparse.ArgumentTypeError("give a name and three or more corners, as in 'door=0,0 200,0 200,400'")
    return name, corners


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="an ONNX file or an engine")
parser.add_argument("source", help="a video, camera or URL")
parser.add_argument("--zone", type=zone, action="append", required=True, help="'NAME=X,Y X,Y X,Y ...', in pixels")
parser.add_argument("--hold", type=float, default=1, help="seconds for which a change must last")
parser.add_argument("--classes", nargs="+", help="names or ids; the default is all")
parser.add_argument("--stride", type=int, default=1, help="run every Nth frame")
args = parser.parse_args()

zones, occupied, entries, changed_at = dict(args.zone), Counter(), Counter(), {}
# An `iou` removes the second box that an NMS-free head can put on one object.
with Detector(args.model, classes=args.classes, iou=0.7) as detector:
    for result in detector.stream(args.source, stride=args.stride):
        if result.seconds is None:
            parser.error("the source must be a video or a camera")
        feet = [((left + right) / 2, bottom) for left, _, right, bottom in result.detections.xyxy.tolist()]
        for name, corners in zones.items():
            count = sum(cv2.pointPolygonTest(corners, point, False) >= 0 for point in feet)
            if count == occupied[name]:
                changed_at.pop(name, None)
            elif result.seconds - changed_at.setdefault(name, result.seconds) >= args.hold:
                entries[name] += max(count - occupied[name], 0)
                occupied[name] = count
                print(f"{changed_at.pop(name):.1f} s: {count} in {name}", flush=True)
for name in zones:
    print(f"{entries[name]} entered {name}")

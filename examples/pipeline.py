"""Deploy a checkpoint in INT8, stop unless its accuracy is proven, and detect with the file that was chosen."""

import argparse
import sys

import edgeattn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("weights", help="a checkpoint or an ONNX file")
parser.add_argument("data", help="COCO JSON, a YOLO data.yaml or a Pascal VOC folder")
parser.add_argument("source", help="images or a video to try it on")
parser.add_argument("--output", default="out/deployed")
parser.add_argument("--allow-unproven", action="store_true", help="go on even if the labels are too few to tell")
args = parser.parse_args()

deployed = edgeattn.deploy(args.weights, args.output, precision="int8", data=args.data)
for variant in deployed.variants:
    print(f"{variant.precision}: AP {100 * variant.ap:.2f}", variant.change or "")

verdict = deployed.verdict
print(verdict.headline, *verdict.reasons, *verdict.doubts, sep="\n- ")
if not verdict.file or not (verdict.accuracy_proven or args.allow_unproven):
    sys.exit(f"Its accuracy is not proven. See {deployed.path / 'report.html'}.")

with edgeattn.Detector(deployed.path / verdict.file, precision=verdict.precision) as detector:
    for result in detector.stream(args.source):
        print(f"{result.source}, frame {result.index}: {len(result.detections)} found")

"""Detect through a Triton server, with edgeattn's own letterbox and decoding.

python client.py photos/ --url localhost:8001
"""

import argparse
import json

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

from edgeattn import Codec, Detections, EdgeAttnError, read_frames


class RemoteDetector:
    def __init__(self, url: str, model: str = "detector", conf: float = 0.25) -> None:
        self.client, self.model = triton.InferenceServerClient(url), model
        self.config = self.client.get_model_config(model).config
        self.codec = Codec(self.config.parameters["edgeattn"].string_value, conf)

    def __call__(self, bgr: np.ndarray) -> Detections:
        images, placement = self.codec.prepare(bgr)
        request = triton.InferInput(self.config.input[0].name, list(images.shape), np_to_triton_dtype(images.dtype))
        request.set_data_from_numpy(images)
        reply = self.client.infer(self.model, [request])
        return self.codec.decode({each.name: reply.as_numpy(each.name) for each in self.config.output}, placement)


def main() -> None:
    parser = argparse.ArgumentParser(description="Print a JSON line of detections for each frame.")
    parser.add_argument("source", help="an image, a folder or a video")
    parser.add_argument("--url", default="localhost:8001", help="Triton's gRPC address")
    args = parser.parse_args()
    try:
        detector = RemoteDetector(args.url)
        for frame in read_frames(args.source):
            source, found = json.dumps(frame.source), detector(frame.bgr).to_json()
            print(f'{{"source": {source}, "frame": {frame.index}, "detections": {found}}}', flush=True)
    except (EdgeAttnError, triton.InferenceServerException) as error:
        raise SystemExit(f"error: {error}") from error


if __name__ == "__main__":
    main()

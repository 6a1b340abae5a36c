"""Answer each image that is POSTed to /detect with its detections, as JSON."""

import argparse
import json
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from edgeattn import Detector, EdgeAttnError, read_frames

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="an ONNX file or an engine")
parser.add_argument("--host", default="127.0.0.1", help="anyone who can reach it may use it")
parser.add_argument("--port", type=int, default=8080)
parser.add_argument("--max-mb", type=float, default=20, help="the largest upload")
args = parser.parse_args()


class Handler(BaseHTTPRequestHandler):
    timeout = 10

    def do_POST(self):
        length = self.headers.get("Content-Length", "")
        if self.path != "/detect":
            return self.refuse(404, "POST an image to /detect.")
        if not length.isdecimal():
            return self.refuse(411, "Send a Content-Length.")
        if float(length) > args.max_mb * 1e6:
            return self.refuse(413, f"The limit is {args.max_mb:g} MB. Shrink the image.")
        # From a file, it is read as `edgeattn detect` reads it: upright, at any depth, and not if it is damaged.
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "upload.jpg")).write_bytes(self.rfile.read(int(length)))
            try:
                with lanes:
                    found = detector(next(read_frames(path)).bgr)
            except EdgeAttnError as error:
                return self.refuse(400, str(error).replace(str(path), "the upload"))
        self.reply(200, f'{{"detections": {found.to_json()}}}')

    def refuse(self, status, reason):
        self.reply(status, json.dumps({"error": reason}))

    def reply(self, status, text):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body := text.encode())))
        self.end_headers()
        self.wfile.write(body)


with Detector(args.model) as detector, ThreadingHTTPServer((args.host, args.port), Handler) as server:
    lanes = threading.Semaphore(detector.concurrency)  # So that only a few decoded images are in memory at once.
    print(f"Listening on http://{args.host}:{server.server_port}/detect", flush=True)
    server.serve_forever()

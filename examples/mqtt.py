"""Publish each frame's tracked detections to an MQTT broker. Needs: pip install 'paho-mqtt>=2'"""

import argparse
import json
import os
import sys
import threading

import paho.mqtt.client as paho

from edgeattn import Detector

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="an ONNX file or an engine")
parser.add_argument("source", help="a video, camera or URL")
parser.add_argument("--host", default="127.0.0.1")
parser.add_argument("--port", type=int, default=1883)
parser.add_argument("--topic", default="edgeattn/detections")
parser.add_argument("--tls", action="store_true", help="encrypt, and check the broker's certificate")
parser.add_argument("--patience", type=float, default=60, help="seconds to wait for the broker")
args = parser.parse_args()

delivered = threading.Semaphore(0)
client = paho.Client(paho.CallbackAPIVersion.VERSION2, userdata="no answer")
client.on_publish = lambda *_: delivered.release()
client.on_connect = lambda _client, _data, _flags, reason, _properties: client.user_data_set(reason)
client.username_pw_set(os.environ.get("MQTT_USERNAME"), os.environ.get("MQTT_PASSWORD"))
client.reconnect_delay_set(1, 5)
if args.tls:
    client.tls_set()
client.connect_async(args.host, args.port)
client.loop_start()

with Detector(args.model) as detector:
    for result in detector.stream(args.source, track=True):
        detections = json.loads(result.detections.to_json())
        message = {"frame": result.index, "seconds": result.seconds, "detections": detections}
        client.publish(args.topic, json.dumps(message), qos=1)
        # Nothing piles up while the broker is away: a video waits, and a camera drops frames.
        if not delivered.acquire(timeout=args.patience):
            sys.exit(
                f"The broker at {args.host}:{args.port} took no message for {args.patience:g} s (last login: "
                f"{client.user_data_get()}). Check that it runs, and MQTT_USERNAME and MQTT_PASSWORD if it needs them."
            )
client.disconnect()
client.loop_stop()

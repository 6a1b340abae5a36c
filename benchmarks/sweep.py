"""Time and peak memory of every command, and of the API, on small and large inputs.

    python -m benchmarks.sweep [--cases 'export/*' 'detect/*4K*'] [--small] [--list]

Each case is a fresh process. The `detect` and `api` cases run a model that was used before, and the rest have an empty
cache. Scales other than n have random weights. With a GPU, models run as FP16 engines; without one they run as ONNX,
and `build` uses TensorRT-RTX for sm86.
"""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import media
from benchmarks.common import EDGEATTN, given, machine, make_parser, measure, run_script, save, say, table
from benchmarks.sweep_inputs import Inputs
from edgeattn import EdgeAttnError
from edgeattn.backends.cuda.driver import find_gpu

MODELS = [("n", size) for size in (320, 640, 1280)] + [(scale, 640) for scale in "smblx"] + [("x", 1280)]
FILE_COUNTS, SOURCE_COUNTS, IMAGE_COUNTS = (10, 100, 1000, 10_000), (1, 4, 16), (16, 128, 1280)
FIRST_USES = [("n", 640), ("x", 640), ("yolov8n-seg", 640)]
HEADER = ("Case", "Seconds", "Peak MiB", "Frames/s")
_API = """
import sys, time, numpy
from edgeattn import Detector
clock, model, how, count, *sources = getattr(time, sys.argv[1]), *sys.argv[2:]
with Detector(model) as detector:
    if sources and sources[0].endswith(".npy"):
        sources = [(list(numpy.load(sources[0])) * int(count))[: int(count)]]
        list(map(detector, sources[0][:2]) if how == "call" else detector.stream(sources[0][:2]))
    start = clock()
    results = map(detector, sources[0]) if how == "call" else detector.stream(*sources)
    print(sum(1 for _ in results) / (clock() - start))
"""
_CALL = """
import json, sys, edgeattn
getattr(edgeattn, sys.argv[1])(*sys.argv[2:4], **json.loads(sys.argv[4]))
"""


class Case(NamedTuple):
    name: str
    small: bool
    command: Callable[[Path], list]
    """Makes the inputs, and takes the folder for outputs."""
    frames: int = 0


def _model_cases(inputs: Inputs, scale: str, size: int) -> Iterator[Case]:
    onnx, model = partial(inputs.onnx, scale, size), partial(inputs.model, scale, size)
    target, is_other = [] if find_gpu() else ["--target", "sm86"], scale in inputs.others

    def calibrate(count: int, out: Path) -> list:
        images = inputs.folder_for(scale, count) if is_other else inputs.folder(count)
        return ["calibrate", "--onnx", onnx(), "--images", images, "-o", out / "m.onnx"]

    commands: dict[str, Callable[[Path], list]] = {
        "export": lambda out: ["export", "--weights", inputs.weights(scale), "--imgsz", size, "-o", out / "m.onnx"],
        "calibrate": partial(calibrate, IMAGE_COUNTS[0]),
        "build": lambda out: ["build", "--onnx", onnx(), *target, "-o", out / "m.engine"],
        "eval": lambda out: ["eval", "--engine", model(), "--data", given(inputs.args, "labels")],
        "start": lambda out: ["detect", "--engine", model(), "--source", next(inputs.folder(10).iterdir())],
    }
    if is_other:  # They have classes of their own, which the labels lack.
        del commands["eval"]
    for name, command in commands.items():
        yield Case(f"{name}/{scale}-{size}", (scale, size) == MODELS[0], command)

    def detect(engine: Callable[[], Path], out: Path) -> list:
        return ["detect", "--engine", engine(), "--source", inputs.clip("1080p"), "--json", out / "rows.jsonl"]

    if is_other:
        used = partial(inputs.used_before, "1080p", scale, size)
        yield Case(f"detect/{scale}-{size}", False, partial(detect, used), inputs.args.frames)
    if (scale, size) in FIRST_USES:
        yield Case(f"first-use/{scale}-{size}", False, partial(detect, model), inputs.args.frames)
    if (scale, size) == ("n", 640):
        yield from (Case(f"calibrate/n-640-{n}-images", False, partial(calibrate, n)) for n in IMAGE_COUNTS[1:])


def _function_cases(inputs: Inputs) -> Iterator[Case]:
    """The same work as the commands' at n-640, through the public functions."""
    weights, onnx = partial(inputs.weights, "n"), partial(inputs.onnx, "n", 640)
    target = {} if find_gpu() else {"target": "sm86"}

    def images() -> str:
        return json.dumps({"images": str(inputs.folder(IMAGE_COUNTS[0]))})

    calls: dict[str, Callable[[Path], list]] = {
        "export_onnx": lambda out: [weights(), out / "m.onnx", "{}"],
        "calibrate": lambda out: [onnx(), out / "m.onnx", images()],
        "build_engine": lambda out: [onnx(), out / "m.engine", json.dumps(target)],
        "evaluate": lambda out: [inputs.model(), given(inputs.args, "labels"), "{}"],
        "deploy": lambda out: [weights(), out / "deployed", images()],
    }
    for name, call in calls.items():
        yield Case(f"python/{name}", False, lambda out, name=name, call=call: [name, *call(out)])


def _source_cases(
    inputs: Inputs,
    name: str,
    small: bool,
    frames: int,
    source: Callable[[], Path],
    size: str | None = None,
    copies: int = 1,
) -> Iterator[Case]:
    model = partial(inputs.used_before, size)

    def detect(flags: dict[str, str], out: Path) -> list:
        outputs = [word for flag, place in flags.items() for word in (flag, out / place)]
        return ["detect", "--engine", model(), *outputs, "--source", *[source()] * copies]

    for suffix, flags in {"": {}, "-json": {"--json": "rows.jsonl"}, "-save": {"--save": "saved"}}.items():
        yield Case(f"detect/{name}{suffix}", small, partial(detect, flags), frames)
    yield Case(f"api/stream-{name}", small, lambda _: [model(), "stream", frames, *[source()] * copies])


def cases(inputs: Inputs) -> Iterator[Case]:
    frames = inputs.args.frames
    yield Case("start/help", True, lambda _: ["--help"])
    for model in (*MODELS, *((name, 640) for name in inputs.others)):
        yield from _model_cases(inputs, *model)
    yield from _function_cases(inputs)
    for n in FILE_COUNTS:
        yield from _source_cases(inputs, f"{n}-files", n == FILE_COUNTS[0], n, partial(inputs.folder, n))
    clips = [(size, 1) for size in media.SIZES] + [("1080p", n) for n in SOURCE_COUNTS[1:]]
    for size, n in clips:
        name = f"{size}-video" + f"-x{n}" * (n > 1)
        yield from _source_cases(inputs, name, size == "480p", n * frames, partial(inputs.clip, size), size, n)

    def arrays(how: str, size: str, model: tuple[str, int], _: Path) -> list:
        return [inputs.used_before(size if how == "stream" else None, *model), how, frames, inputs.frames(size)]

    for how in "call", "stream":
        for size in media.SIZES:
            yield Case(f"api/{how}-{size}-arrays", size == "480p", partial(arrays, how, size, ("n", 640)))
        for model in MODELS:
            yield Case("api/{}-{}-{}".format(how, *model), False, partial(arrays, how, "1080p", model))


def run(case: Case, cpu_time: bool, kept: Path) -> list[str]:
    kind = case.name.partition("/")[0]
    api = kind == "api"
    with tempfile.TemporaryDirectory() as out:
        script = {"api": _API, "python": _CALL}.get(kind)
        program = (sys.executable, "-c", script) if script else EDGEATTN
        clock = ["process_time" if cpu_time else "perf_counter"] * api
        cache = kept if kind in ("api", "detect") else Path(out, "cache")
        done = measure(*program, *clock, *case.command(Path(out)), EDGEATTN_CACHE=cache)
    seconds = done.cpu_seconds if cpu_time else done.seconds
    rate = float(done.output) if api else case.frames / seconds
    return [case.name, f"{seconds:.2f}", f"{done.mebibytes:.0f}", f"{rate:.1f}" if rate else ""]


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, "sweep", "weights", "images", "video", "labels")
    parser.add_argument("--cases", nargs="+", default=["*"], help="patterns of case names")
    parser.add_argument("--others", nargs="+", type=Path, default=[], help="more checkpoints, which run at 640")
    parser.add_argument("--small", action="store_true", help="only the smallest input of each kind")
    parser.add_argument("--list", action="store_true", help="print the cases' names and stop")
    parser.add_argument("--frames", type=int, default=120, help="frames in each video and list of arrays (120)")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU seconds, for a machine that is not idle")
    args = parser.parse_args(argv)
    inputs = Inputs(args)
    chosen = [
        case
        for case in cases(inputs)
        if any(fnmatchcase(case.name, pattern) for pattern in args.cases) and (case.small or not args.small)
    ]
    if not chosen:
        raise EdgeAttnError("No case has such a name. --list prints them.")
    if args.list:
        print(*(case.name for case in chosen), sep="\n")
        return 0
    rows, footer = [], f"A command's frames/s include its start-up; the API's do not. {machine()}"
    for case in chosen:
        try:
            rows.append(run(case, args.cpu_time, inputs.cache))
        except EdgeAttnError as error:
            say(str(error))
            rows.append([case.name, "failed", "", ""])
        say("  ".join(rows[-1]))
        text = save(f"{table(HEADER, rows)}\n\n{footer}", args.output)
    print(text)
    return any(row[1] == "failed" for row in rows)


if __name__ == "__main__":
    run_script(main)

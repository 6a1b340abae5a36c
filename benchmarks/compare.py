"""edgeattn beside Ultralytics: the same weights, frames and TensorRT library, timed in turns.

    python -m benchmarks.compare --peer-python PYTHON [--rows latency video] [-o table.md]

GPU rows run FP16 engines, and are reported as unmeasured where there is no GPU. The exit status is 1 if a target is
missed or a row fails, as it does when detections disagree.
"""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from benchmarks.common import given, machine, make_parser, run_script, save, say, table
from edgeattn import EdgeAttnError

if TYPE_CHECKING:
    from benchmarks.entries import Field
    from benchmarks.files import Files
    from benchmarks.rows import Row

NAMES = (
    *("latency", "latency-equal", "overhead", "engine", "frames", "frames-equal", "folder", "int8", "int8-32"),
    *("attention", "video", "video-int8", "video-ap", "video-equal", "start", "graph"),
)
HEADER = ("Row", "edgeattn", "Against", "Result", "Target", "Status", "Agreement")
VERDICTS = {True: "met", False: "missed", None: ""}
SUM = ", a sum"
SUM_NOTE = (
    "A sum: Ultralytics could not run in the Python that has TensorRT. Its time is that of its real `predict` around "
    "an instant engine that returns real outputs, plus that of its own graph's engine, both measured in this run."
)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = make_parser(__doc__, "compare", "weights", "images", "video", "calibration", "labels")
    add = parser.add_argument
    add("--python", help="the Python with TensorRT, which runs edgeattn (default: this one)")
    add("--peer-python", default=sys.executable, help="the Python with ultralytics (default: this one)")
    add("--rows", nargs="+", choices=NAMES, default=NAMES, help="they run in the order listed here")
    add("--prepare", action="store_true", help="only write the rows' ONNX files, which takes PyTorch and no GPU")
    add("--imgsz", type=int, default=640)
    add("--rounds", type=int, default=7, help="timed laps of each entry (7)")
    add("--frames", type=int, help="frames a lap (512 with a GPU, else 128)")
    add("--batches", type=int, nargs="+", default=(1, 8, 32), help="Ultralytics gets the best of these (1 8 32)")
    add("--cpu-batches", type=int, nargs="+", default=(1, 4), help="the same on the CPU (1 4)")
    add("--heads", nargs="+", choices=("raw", "NMS-free"), default=("raw", "NMS-free"), help="and of these exports")
    args = parser.parse_args(argv)
    if min(args.rounds, args.frames or 1, *args.batches, *args.cpu_batches) < 1:
        parser.error("counts must be 1 or more")
    return args


def measure_row(row: "Row", field: "Field") -> Iterator[list[str]]:
    from benchmarks.race import race

    results = race(row.entries(field), field.args.rounds)
    for result in results:
        say(f"  {result.name}: p50 {result.ms():.4g} ms a call, p99 {result.ms(99):.4g} ms")
    shares = [result.agreement for result in results[1:] if result.agreement is not None]
    for line in row.scores(field) if row.scores else row.judge(results):
        yield [
            ", ".join(filter(None, (row.title, line.detail))),
            line.ours,
            line.other + SUM * (row.may_sum and field.summed),
            line.outcome,
            "" if line.met is None else row.target,
            VERDICTS[line.met],
            f"{min(shares):.0%}" if shares else "",
        ]


def graph_table(files: "Files") -> str:
    from benchmarks.files import HEADS, count

    counts = {"edgeattn": count(files.ours())} | {f"Ultralytics, {head}": count(files.theirs(head)) for head in HEADS}
    rows = [(name, each.nodes, f"{each.multiply_adds / 1e9:.3f}") for name, each in counts.items()]
    return table(("Graph", "Nodes", "Multiply-adds, billions"), rows)


def compare(args: argparse.Namespace) -> int:
    from benchmarks.entries import Field
    from benchmarks.files import Files
    from benchmarks.rows import ROWS
    from edgeattn.backends.cuda.driver import find_gpu

    files, gpu = Files(given(args, "weights"), args.work, args.imgsz, args.peer_python), find_gpu()
    field, rows = Field(args, files), [row for name, row in ROWS.items() if name in args.rows]
    args.frames = args.frames or (512 if gpu else 128)
    graphs = [graph_table(files)] if "graph" in args.rows else []
    if args.prepare:
        for row in rows:
            row.entries(field)
        print(f"The ONNX files are in {files.folder}")
        return 0
    method = (
        f"{files.weights.name} at {args.imgsz} px; {args.rounds} laps of {args.frames} frames, in turns. Agreement is "
        "the least share of confident detections that a peer has in common with edgeattn. "
    ) + machine(files.peer_versions)
    lines: list[list[str]] = []

    def report() -> str:
        notes = [SUM_NOTE] * any(line[2].endswith(SUM) for line in lines)
        return save("\n\n".join([table(HEADER, lines)] * bool(lines) + notes + graphs + [method]), args.output)

    for row in rows:
        if row.needs_gpu and not gpu:
            lines.append([row.title, "", "", "", row.target, "unmeasured: no GPU", ""])
            continue
        say(row.title)
        try:
            lines += list(measure_row(row, field))
        except EdgeAttnError as error:
            say(str(error))
            lines.append([row.title, "", "", "", row.target, "failed", ""])
        report()
    print(report())
    return any(line[5] in ("missed", "failed") for line in lines)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    if args.python:
        # Until here only the standard library is needed, so the peer's Python can start the run.
        words = [*(sys.argv[1:] if argv is None else argv), "--python=", f"--peer-python={args.peer_python}"]
        os.execvp(args.python, [args.python, "-m", "benchmarks.compare", *words])
    return compare(args)


if __name__ == "__main__":
    run_script(main)

"""The rows of the comparison: who runs in each, and its target."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from benchmarks.common import given
from benchmarks.entries import LIKENESS, Field
from benchmarks.files import HEADS
from benchmarks.race import SIMILAR, Entry, Result

ATTENTION = {"PSA_EMA": "yolov10-psa_ema", "inserted EMA": "yolov10-ema", "CBAM": "yolov10-cbam"}
MOST_OVERHEAD_MS, MOST_ATTENTION_COST, MOST_MEMORY = 0.15, 1.05, 1 / 3


class Line(NamedTuple):
    detail: str
    ours: str
    other: str
    outcome: str
    met: bool | None
    """None for a figure that has no target."""


@dataclass(frozen=True)
class Row:
    title: str
    target: str
    entries: Callable[[Field], list[Entry]]
    judge: Callable[[list[Result]], Iterator[Line]]
    may_sum: bool = False
    scores: Callable[[Field], Iterator[Line]] | None = None
    """For a row that is scored and not timed."""

    @property
    def needs_gpu(self) -> bool:
        return self.title.startswith("GPU")


def _quicker(results: list[Result], least: float | None, detail: str = "", percentile: int = 50) -> Line:
    ours, peer = results[0], min(results[1:], key=lambda result: result.ms(percentile))
    own, theirs = ours.ms(percentile), peer.ms(percentile)
    met = None if least is None else theirs / own >= least
    return Line(detail, f"{own:.4g} ms", f"{theirs:.4g} ms ({peer.name})", f"{theirs / own:.2f}x as fast", met)


def _latency(least: float, results: list[Result]) -> Iterator[Line]:
    return (_quicker(results, least, f"p{percentile}", percentile) for percentile in (50, 99))


def _overhead(results: list[Result]) -> Iterator[Line]:
    call, bare = (result.ms() for result in results)
    met = call - bare <= MOST_OVERHEAD_MS
    yield Line("", f"{call:.4g} ms", f"{bare:.4g} ms ({results[1].name})", f"{call - bare:+.3f} ms", met)


def _engine(least: float, results: list[Result]) -> Iterator[Line]:
    yield _quicker(results, least)


def _throughput(least: float, results: list[Result]) -> Iterator[Line]:
    ours, peer = results[0], max(results[1:], key=lambda result: result.fps)
    ratio = ours.fps / peer.fps
    yield Line("", f"{ours.fps:.1f}/s", f"{peer.fps:.1f}/s ({peer.name})", f"{ratio:.2f}x as fast", ratio >= least)


def _int8(results: list[Result]) -> Iterator[Line]:
    fp16, ours, modelopt = results
    yield _quicker([ours, modelopt], 1, "against ModelOpt")
    yield _quicker([ours, fp16], None, "against FP16")


def _attention(results: list[Result]) -> Iterator[Line]:
    stock = results[0].ms()
    for result in results[1:]:
        cost = result.ms() / stock
        met = cost <= MOST_ATTENTION_COST
        yield Line(result.name, f"{result.ms():.4g} ms", f"{stock:.4g} ms (stock)", f"{cost - 1:+.1%}", met)


def _start(least: float, results: list[Result]) -> Iterator[Line]:
    yield _quicker(results, least, "time")
    ours, peer = results[0].mebibytes, min(results[1:], key=lambda result: result.mebibytes)
    share, theirs = ours / peer.mebibytes, f"{peer.mebibytes:.0f} MiB ({peer.name})"
    yield Line("memory", f"{ours:.0f} MiB", theirs, f"{share:.2f}x the memory", share <= MOST_MEMORY)


def _our_engine(field: Field, name: str = "our bare engine", batch: int = 1) -> Entry:
    return field.bare(name, field.files.ours(batch), field.files.our_engine)


def _engines(field: Field) -> list[Entry]:
    files = field.files
    return [_our_engine(field)] + [
        field.bare(f"Ultralytics' {head} graph", files.theirs(head), files.untouched_engine, LIKENESS[head])
        for head in HEADS
    ]


def _calls(fitted: bool, field: Field) -> list[Entry]:
    return [field.our_calls("1080p", fitted), *field.ultralytics("1080p", [1], alike=not fitted)]


def _streams(kind: str, fitted: bool, field: Field) -> list[Entry]:
    return [field.our_stream(kind, fitted), *field.ultralytics(kind, field.args.batches, alike=not fitted)]


def _videos(field: Field, int8: bool = False) -> list[Entry]:
    images = given(field.args, "calibration") if int8 else None
    return [field.our_stream("video", int8=images), *field.ultralytics("video", field.args.cpu_batches, int8=images)]


def _ap_lost(field: Field) -> Iterator[Line]:
    ours, theirs = field.ap_lost(head := field.args.heads[0])
    yield Line("", f"{ours:.2f}", f"{theirs:.2f} (Ultralytics, {head})", f"{ours - theirs:+.2f}", ours < theirs)


def _int8_engines(batch: int, field: Field) -> list[Entry]:
    files, images = field.files, given(field.args, "calibration")
    untouched = partial(files.untouched_engine, precision="int8")
    return [
        _our_engine(field, "our FP16 engine", batch),
        field.bare("our INT8 engine", files.ours_int8(images, batch), files.our_engine, SIMILAR),
        field.bare("ModelOpt's graph", files.theirs_int8(images, batch), untouched, SIMILAR),
    ]


def _attention_engines(field: Field) -> list[Entry]:
    files = field.files
    return [_our_engine(field, "stock")] + [
        field.bare(name, files.ours(config=config), files.our_engine, None) for name, config in ATTENTION.items()
    ]


def _rate(title: str, least: float, entries: Callable[[Field], list[Entry]]) -> Row:
    return Row(title, f"{least}x as fast", entries, partial(_throughput, least), title.startswith("GPU"))


def _frame(title: str, least: float, fitted: bool) -> Row:
    return Row(title, f"{least}x as fast", partial(_calls, fitted), partial(_latency, least), may_sum=True)


def _int8_row(batch: int) -> Row:
    return Row(f"GPU: INT8 engine, batch {batch}", "no slower than ModelOpt's", partial(_int8_engines, batch), _int8)


ROWS = {
    "latency": _frame("GPU: a 1080p frame to detections, each side's default", 4, fitted=True),
    "latency-equal": _frame("GPU: a 1080p frame to detections, both square", 3, fitted=False),
    "overhead": Row(
        "GPU: a 640x480 frame to detections",
        f"at most {MOST_OVERHEAD_MS} ms over the engine",
        lambda field: [field.our_calls("480p"), _our_engine(field)],
        _overhead,
    ),
    "engine": Row("GPU: the bare engine, batch 1", "1.2x as fast", _engines, partial(_engine, 1.2)),
    "frames": _rate("GPU: decoded 1080p frames, each side's default", 6, partial(_streams, "1080p", True)),
    "frames-equal": _rate("GPU: decoded 1080p frames, both square", 5, partial(_streams, "1080p", False)),
    "folder": _rate("GPU: a folder of JPEGs", 4, partial(_streams, "folder", False)),
    "int8": _int8_row(1),
    "int8-32": _int8_row(32),
    "attention": Row(
        "GPU: attention's cost", f"at most {MOST_ATTENTION_COST - 1:+.0%}", _attention_engines, _attention
    ),
    "video": _rate("CPU: a video, each side's default export", 2.5, _videos),
    "video-int8": _rate("CPU: a video, each side's INT8", 2.5, partial(_videos, int8=True)),
    "video-ap": Row("CPU: AP lost to that INT8", "less", lambda _: [], lambda _: iter(()), scores=_ap_lost),
    "video-equal": _rate("CPU: a video, both exported for 16:9", 1.6, lambda field: _videos(field.shaped())),
    "start": Row(
        "CPU: process start to first result", "6x as fast, in a third of the memory", Field.starts, partial(_start, 6)
    ),
}

"""Stage times, in memory that does not grow."""

import threading

import numpy as np


class Latency:
    """Count, mean and maximum cover the whole run; percentiles cover each stage's last `history` samples."""

    def __init__(self, history: int = 10_000) -> None:
        self._history = history
        self._recent: dict[str, np.ndarray] = {}
        self._totals: dict[str, tuple[int, float, float]] = {}
        self._lock = threading.Lock()

    def add(self, stage: str, seconds: float) -> None:
        with self._lock:
            count, total, longest = self._totals.get(stage, (0, 0.0, 0.0))
            if not count:
                self._recent[stage] = np.empty(self._history)
            self._recent[stage][count % self._history] = seconds
            self._totals[stage] = count + 1, total + seconds, max(longest, seconds)

    def summary(self) -> dict[str, dict[str, float]]:
        """Each stage, in the order first seen: `count`, and `mean`, `p50`, `p90`, `p99` and `max` in milliseconds."""
        stages = {}
        with self._lock:
            for stage, (count, total, longest) in self._totals.items():
                p50, p90, p99 = np.percentile(self._recent[stage][:count], (50, 90, 99))
                seconds = {"mean": total / count, "p50": p50, "p90": p90, "p99": p99, "max": longest}
                stages[stage] = {"count": count, **{key: 1000 * float(value) for key, value in seconds.items()}}
        return stages

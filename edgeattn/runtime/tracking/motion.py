"""Where boxes are going: a constant-velocity Kalman filter for each, all advanced at once by any length of time."""

import numpy as np

# Lengths are in the box's own size and times in seconds. The centre, width and height then have the same noise and
# do not depend on each other, so they share one 2x2 covariance, and no matrix needs inverting.
_BOX_NOISE = 0.05**2
_PLACE_DRIFT, _SPEED_DRIFT = 0.075, 1.0
"""The variance that a second adds."""
_FIRST_SPEED_NOISE = 3.0**2
_STANDING_SPEED = 0.15
_TO_CENTRE = np.array([[0.5, 0, 0.5, 0], [0, 0.5, 0, 0.5], [-1, 0, 1, 0], [0, -1, 0, 1]])
_TO_CORNERS = np.linalg.inv(_TO_CENTRE)
_PLACE, _SIZE, _SPEED, _COVARIANCE = slice(0, 4), slice(2, 4), slice(4, 8), slice(8, 11)
_LEAST_SIZE = 1e-3


class Motion:
    """Boxes go in and out as [4, N] corners. The state has a column for each."""

    def __init__(self) -> None:
        self._state = np.zeros((11, 0))

    def add(self, boxes: np.ndarray) -> None:
        new = np.zeros((11, boxes.shape[1]))
        new[_PLACE], new[_COVARIANCE].T[:] = _TO_CENTRE @ boxes, (_BOX_NOISE, 0, _FIRST_SPEED_NOISE)
        self._state = np.hstack((self._state, new))

    def keep(self, kept: np.ndarray) -> None:
        self._state = self._state[:, kept]

    def advance(self, seconds: float) -> np.ndarray:
        """The boxes as they are expected after this long."""
        state = self._state
        state[_PLACE] += seconds * state[_SPEED]
        np.maximum(state[_SIZE], _LEAST_SIZE, out=state[_SIZE])
        carried = np.array([[1, 2 * seconds, seconds**2], [0, 1, seconds], [0, 0, 1]])
        drift = _SPEED_DRIFT * seconds
        added = [[_PLACE_DRIFT * seconds + drift * seconds**2 / 3], [drift * seconds / 2], [drift]]
        state[_COVARIANCE] = carried @ state[_COVARIANCE] + added
        return _TO_CORNERS @ state[_PLACE]

    def correct(self, which: np.ndarray, boxes: np.ndarray) -> None:
        state = self._state[:, which]
        place_variance, covariance, speed_variance = state[_COVARIANCE]
        place_gain, speed_gain = state[8:10] / (place_variance + _BOX_NOISE)
        surprise = _TO_CENTRE @ boxes - state[_PLACE]
        state[_PLACE] += place_gain * surprise
        state[_SPEED] += speed_gain * surprise
        speed_variance -= speed_gain * covariance
        state[8:10] *= 1 - place_gain
        self._state[:, which] = state

    def stop_growing(self, which: np.ndarray) -> None:
        """A box shrinks as its object goes behind another, and would shrink to nothing while it is hidden."""
        self._state[6:8, which] = 0

    def halt_standing(self) -> np.ndarray:
        """Which boxes hardly move. Their speed is only noise, which a long wait would magnify, so it is set to zero."""
        state = self._state
        standing = (np.abs(state[4:6]) / state[_SIZE].clip(_LEAST_SIZE)).max(axis=0) <= _STANDING_SPEED
        state[_SPEED, standing] = 0
        return standing

    def compare(self, which: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """[which, boxes]: the distance in box sizes, its expected deviation, and the factor by which sizes differ."""
        expected, seen = self._state[_PLACE, which, None], (_TO_CENTRE @ boxes)[:, None]
        size, other = expected[_SIZE], np.maximum(seen[_SIZE], _LEAST_SIZE)
        distance = np.hypot(*(seen[:2] - expected[:2]) / np.sqrt(size * other))
        factor = np.maximum(size / other, other / size).max(axis=0)
        return distance, np.sqrt(self._state[8, which, None] + _BOX_NOISE), factor

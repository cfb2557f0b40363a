"""Changing the rate or the times of samples, with the same result however the signal is cut into pieces."""

from fractions import Fraction

import numpy as np

from patchloom.data.lengths import describe_rate
from patchloom.errors import InputError, check_memory

Samples = tuple[np.ndarray, np.ndarray | None]  # (..., time) values, and their seconds if they carry any

_MOST_UP, _MOST_DOWN = 10_000, 250_000  # the filter grows with the ratio
_LOBES = 10  # on each side of the anti-alias filter, in samples of the lower rate


class Resampler:
    """Resamples the last axis. What was missing stays missing.

    A `causal` one reads no later sample than the one it stands at, and so delays the signal by ten samples.
    """

    def __init__(self, rate: float, wanted: float, causal: bool = False) -> None:
        from scipy.signal import firwin

        if not 1 / _MOST_DOWN <= wanted / rate <= _MOST_UP:
            mismatch = f"the data has {describe_rate(rate)}, too far from {describe_rate(wanted)} to resample"
            raise InputError(f"{mismatch}; check its times and their unit, or give rate")
        low, high = sorted((rate, wanted))
        few, many = Fraction(low / high).limit_denominator(max(1000, int(4 * high / low))).as_integer_ratio()
        self.rate = rate
        self.up, self.down = (few, many) if wanted < rate else (many, few)
        self.half = _LOBES * many
        self.ahead = 0 if causal else self.half  # in ticks of the common clock, `up` times as fast as the input
        self.taps = firwin(2 * self.half + 1, 1 / many, window=("kaiser", 5.0))
        phase = np.arange(len(self.taps)) % self.up
        self.taps /= np.bincount(phase, self.taps)[phase]  # a constant stays exactly itself, whatever its level
        self.margin = len(self.taps) // self.up + 1
        self.first, self.made = -self.margin, 0  # the number of the oldest sample kept, and of the next output
        self.kept: dict[str, np.ndarray] = {}

    def push(self, values: np.ndarray, times: np.ndarray | None = None, last: bool = False) -> Samples:
        """The outputs that these samples complete, and their times. `last` takes the signal to end here."""
        from scipy.signal import upfirdn

        up, down = self.up, self.down
        for name, new in ({"values": values} | ({} if times is None else {"times": times})).items():
            before = self.kept[name] if name in self.kept else np.full((*new.shape[:-1], self.margin), np.nan)
            self.kept[name] = np.concatenate([before, new], -1)
        raw = self.kept["values"]
        total = self.first + raw.shape[-1]
        outputs = np.arange(self.made, max(self.made, -(((0 if last else self.ahead) - total * up) // down)))

        bridged = held(raw, self.kept.get("carried"))
        shift = self.ahead - self.first * up
        taps = np.pad(self.taps, (-shift % down, 0))
        padded = np.pad(bridged, [(0, 0)] * (raw.ndim - 1) + [(0, self.margin)], "edge") if last else bridged
        resampled = upfirdn(taps, padded, up, down)[..., outputs - (-shift // down)]
        nearest = ((outputs * down + self.ahead - self.half + up // 2) // up).clip(0, total - 1) - self.first
        resampled[np.isnan(raw[..., nearest])] = np.nan
        if times is not None:
            whole, part = np.divmod(outputs * down, up)
            times = self.kept["times"][whole - self.first] + part / up / self.rate

        self.made += len(outputs)
        spent = max(0, min(total - 1, (self.made * down + self.ahead) // up - self.margin) - self.first)
        self.first += spent
        self.kept = {name: self.kept[name][..., spent:] for name in ("values", "times") if name in self.kept}
        self.kept["carried"] = bridged[..., spent : spent + 1]
        return resampled, times

    def state(self) -> dict[str, np.ndarray]:
        return {"place": np.array([self.first, self.made]), **self.kept}

    def restore(self, state: dict[str, np.ndarray]) -> None:
        self.kept = dict(state)
        self.first, self.made = self.kept.pop("place").tolist()


def held(values: np.ndarray, carried: np.ndarray | None) -> np.ndarray:
    """Fill gaps: a missing sample repeats the one before it, or else what was `carried`, or the first one present."""
    present = ~np.isnan(values)
    if present.all():
        return values
    first = np.take_along_axis(values, present.argmax(-1, keepdims=True), -1)
    latest = np.maximum.accumulate(np.where(present, np.arange(values.shape[-1]), -1), -1)
    leading = first if carried is None else np.where(np.isnan(carried), first, carried)
    return np.where(latest < 0, leading, np.take_along_axis(values, latest, -1))


class Interpolator:
    """From samples at any times to the ticks of an even clock. Ticks far from every sample are left out, as gaps.

    With `hold`, a tick takes the latest sample of up to that many seconds before, so that it reads nothing later.
    """

    def __init__(self, rate: float, hold: float | None = None, origin: float | None = None) -> None:
        self.rate, self.hold, self.origin = rate, hold, origin
        self.made = -np.inf  # the last tick
        self.kept: dict[str, np.ndarray] = {}  # the last sample

    def push(self, values: np.ndarray, times: np.ndarray, last: bool = False) -> tuple[np.ndarray, np.ndarray]:
        if self.kept:
            values, times = np.concatenate([self.kept["values"], values], -1), np.append(self.kept["times"], times)
        if not len(times):
            return values, times
        self.origin = float(times[0]) if self.origin is None else self.origin
        self.kept = {"values": values[..., -1:].copy(), "times": times[-1:].copy()}
        places = (times - self.origin) * self.rate
        if self.hold is None:
            ticks = np.unique(np.round(places)[:, None] + np.arange(-2, 3))
            ticks = ticks[(ticks > max(self.made, -1)) & (ticks <= (np.round(places[-1]) if last else places[-1]))]
            rows = [np.interp(ticks, places, row) for row in values.reshape(-1, len(times))]
            values = np.reshape(rows, (*values.shape[:-1], len(ticks)))
        else:
            near = np.abs(places - np.round(places)) < 0.03 * min(1.0, self.hold * self.rate)
            places = np.where(near, np.round(places), places)
            first = np.maximum(np.ceil(places), self.made + 1)
            next_sample = np.append(np.ceil(places[1:]), np.floor(places[-1]) + 1)
            end = np.minimum(next_sample, np.ceil(places + self.hold * self.rate))
            counts = (end - first).clip(min=0).astype(np.int64)
            check_memory("resampling", 24.0 * counts.sum() * values[..., 0].size, "check the rate of the data")
            rows_of = np.arange(len(times)).repeat(counts)
            ticks = first[rows_of] + np.arange(len(rows_of)) - (counts.cumsum() - counts)[rows_of]
            values = values[..., rows_of]
        self.made = ticks[-1] if len(ticks) else self.made
        return values, self.origin + ticks / self.rate

    def state(self) -> dict[str, np.ndarray]:
        return {"place": np.array([self.origin, self.made]), **self.kept} if self.kept else {}

    def restore(self, state: dict[str, np.ndarray]) -> None:
        self.kept = dict(state)
        self.origin, self.made = self.kept.pop("place").tolist()

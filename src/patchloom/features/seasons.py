"""The seasons of a series, and the forecast that repeats one."""

from collections.abc import Sequence

import numpy as np

from patchloom.data.windows import Windows

_LONGEST = 2048  # samples in a season
_MOST_SERIES, _MOST_SAMPLES = 256, 2**15  # that are searched
USUAL = (4, 5, 7, 12, 24, 48, 52, 96, 144, 168, 288, 336, 365, 672, 720, 1008, 1440, 2016)  # of clocks and calendars


def seasonal_naive(context: np.ndarray, season: int, horizon: int) -> np.ndarray:
    """Repeat the last `season` samples of (..., context); where one is missing, the context's mean."""
    repeated = context[..., np.arange(horizon) % season - season]
    if not np.isnan(repeated).any():
        return repeated
    mean = np.nansum(context, -1, keepdims=True) / (~np.isnan(context)).sum(-1, keepdims=True).clip(min=1)
    return np.where(np.isnan(repeated), mean, repeated)


def best_season(windows: Windows, context: int, scale: np.ndarray) -> int:
    """The period whose repetition best forecasts these windows; 1 repeats the last value."""
    horizon, channels = windows.length - context, len(scale)
    count = len(windows) * channels
    series = np.linspace(0, count - 1, int(np.clip(2**25 // (context * horizon), 8, 400))).astype(np.int64)
    series = series // channels * channels + np.arange(len(series)) % channels
    values = windows.take(series // channels, series % channels)[:, 0] / scale[series % channels, None]
    past, future = values[:, :context], values[:, context : context + 1024]
    past = seasonal_naive(past, context, context)  # its gaps are filled once, not for every period
    errors = []
    for season in range(1, min(context, _LONGEST) + 1):
        squared = np.square(past[:, np.arange(future.shape[1]) % season - season] - future)
        known = squared[~np.isnan(squared)]
        errors.append(known.mean() if len(known) else np.inf)
    # The shortest period that is about as good: its multiples differ only by chance.
    return int(np.argmax(np.array(errors) <= 1.02 * min(errors) + 1e-12)) + 1


def likely_seasons(series: Sequence[np.ndarray], most: int = 4) -> list[int]:
    """Periods at which the series repeat, the strongest first. Each fits twice into most of them.

    >>> likely_seasons([np.arange(200) + 10 * np.sin(np.arange(200) * 2 * np.pi / 7)], 1)
    [7]
    """
    series = [each[-_MOST_SAMPLES:] for each in series[:: 1 + len(series) // _MOST_SERIES]]
    longest = min(_LONGEST, int(np.median(list(map(len, series))) // 2))
    totals, counts = np.zeros((2, longest + 2)), np.zeros(longest + 2)
    for values in series:
        present = np.flatnonzero(~np.isnan(values))
        if len(present) < 8 or not np.ptp(values[present]):
            continue
        times = np.arange(len(values))
        values = np.interp(times, present, values[present].astype(np.float64) - values[present[0]])
        trend = np.polyval(np.polyfit(times, values, 1), times)
        reach = min(len(values) * 2 // 3, longest + 2)
        # Changes show short seasons beside a wandering level, and the level shows long ones under noise.
        totals[:, :reach] += [_autocorrelation(rest)[:reach] for rest in (np.diff(values), values - trend)]
        counts[:reach] += 1
    strengths: dict[int, float] = {}
    for correlation in totals / counts.clip(min=1):
        for lag in range(2, longest + 1):
            near = max(1, lag // 8)
            if correlation[lag] > 0.05 and correlation[lag] >= correlation[lag - near : lag + near + 1].max():
                # A broad peak gives its period only roughly, and then a usual one that is as good is the likelier.
                usual = (each for each in USUAL if abs(each - lag) <= lag / 16 and each <= longest)
                rise = correlation[lag] - correlation[lag // 2 : lag].min()
                period = next((each for each in usual if correlation[each] > correlation[lag] - 0.05 * rise), lag)
                strength = min(rise, 2 * correlation[lag]) * (1.5 if period in USUAL else 1) / period**0.02
                strengths[period] = max(strengths.get(period, 0), strength)
    kept: list[int] = []
    for period in sorted(strengths):  # a multiple of a season is one too only if it is clearly stronger, or its week
        parts = [each for each in kept if abs(period / each - round(period / each)) < 0.03 * period / each]
        if all(strengths[period] > 1.2 * strengths[each] or period == 7 * each for each in parts):
            kept.append(period)
    return sorted(kept, key=strengths.__getitem__, reverse=True)[:most]


def _autocorrelation(values: np.ndarray) -> np.ndarray:
    values = values - values.mean()
    products = np.fft.irfft(np.abs(np.fft.rfft(values, 2 * len(values))) ** 2)[: len(values)]
    return products / max(products[0], 1e-300) / np.sqrt(1 - np.arange(len(values)) / len(values))

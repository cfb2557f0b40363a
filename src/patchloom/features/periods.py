"""The rhythms in a signal, and the patch that suits them."""

import numpy as np

_MOST_SAMPLES = 2**19
_LATITUDE = 1.5  # by what factor a rhythm may lengthen a patch past the length that the token budget gives


def dominant_periods(values: np.ndarray, most: int = 3) -> list[float]:
    """In samples, the strongest first: the peaks of the spectrum that stand well above the noise around them.

    Of (rows, time), every row counts alike.

    >>> [round(period) for period in dominant_periods(np.sin(np.arange(2400) * 2 * np.pi / 24))]
    [24]
    """
    rows, table = [], np.atleast_2d(values)[:, :_MOST_SAMPLES]
    for row in table[:: 1 + table.size // (2 * _MOST_SAMPLES)].astype(np.float64):
        present = np.flatnonzero(~np.isnan(row))
        if len(present) >= 32 and np.ptp(row[present]):
            row = np.interp(np.arange(len(row)), present, row[present])
            rows.append((row - row.mean()) / row.std())
    if not rows:
        return []
    table = np.stack(rows)
    length = min(max(table.shape[1] // 4, min(table.shape[1], 256)), 2**14)
    # A rhythm that wanders, as a pulse does, is a peak only in a coarser spectrum.
    return _peaks(table, length, most) or (_peaks(table, length // 16, most) if length >= 2**12 else [])


def _peaks(rows: np.ndarray, length: int, most: int) -> list[float]:
    from scipy import ndimage, signal

    power = signal.welch(rows, nperseg=length, detrend="linear")[1].mean(0) + 1e-300
    around = ndimage.median_filter(power, min(65, len(power) // 4 * 2 + 1), mode="mirror")
    # Averaging more stretches lets a lower peak stand out from chance.
    height = around * (3 + 12 * length / rows.size)
    peaks = signal.find_peaks(power, height=height, distance=4, prominence=power / 2)[0]
    peaks = peaks[(peaks >= 3) & (power[peaks] > 0.002 * power.sum())]
    peaks = peaks[np.argsort(-power[peaks])][:most]
    below, top, above = (np.log(power[peaks + offset]) for offset in (-1, 0, 1))
    return (length / (peaks + (below - above) / (2 * (below - 2 * top + above)))).tolist()


def patch_for(period: float, budgeted: int) -> int:
    """The shortest patch from the `budgeted` one up that is a whole number of periods, or a whole part of one.

    Every patch then starts at one of a few phases, so there are fewer shapes to learn.

    >>> patch_for(24.02, 32), patch_for(96, 30), patch_for(7, 32), patch_for(101, 32)
    (48, 32, 35, 32)
    """
    whole = round(period)
    for patch in range(budgeted, min(int(budgeted * _LATITUDE), budgeted + 4096) + 1):
        if whole % patch == 0 or abs(patch - period * round(patch / period)) < 0.25:
            return patch
    return budgeted

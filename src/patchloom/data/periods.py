"""The rhythms in a signal."""

import numpy as np

_MOST_SAMPLES = 2**19


def dominant_periods(values: np.ndarray, most: int = 3) -> list[float]:
    """In samples, the strongest first: the peaks of the spectrum that stand well above the noise around them.

    >>> [round(period) for period in dominant_periods(np.sin(np.arange(2400) * 2 * np.pi / 24))]
    [24]
    """
    values = values[:_MOST_SAMPLES].astype(np.float64)
    present = np.flatnonzero(~np.isnan(values))
    if len(present) < 32 or not np.ptp(values[present]):
        return []
    values = np.interp(np.arange(len(values)), present, values[present])
    length = min(max(len(values) // 4, min(len(values), 256)), 2**14)
    # A rhythm that wanders, as a pulse does, is a peak only in a coarser spectrum.
    return _peaks(values, length, most) or (_peaks(values, length // 16, most) if length >= 2**12 else [])


def _peaks(values: np.ndarray, length: int, most: int) -> list[float]:
    from scipy import ndimage, signal

    power = signal.welch(values, nperseg=length, detrend="linear")[1] + 1e-300
    around = ndimage.median_filter(power, min(65, len(power) // 4 * 2 + 1), mode="mirror")
    # Averaging more stretches lets a lower peak stand out from chance.
    peaks = signal.find_peaks(power, height=around * (3 + 12 * length / len(values)), distance=4, prominence=power / 2)[
        0
    ]
    peaks = peaks[(peaks >= 3) & (power[peaks] > 0.002 * power.sum())]
    peaks = peaks[np.argsort(-power[peaks])][:most]
    below, top, above = (np.log(power[peaks + offset]) for offset in (-1, 0, 1))
    return (length / (peaks + (below - above) / (2 * (below - 2 * top + above)))).tolist()

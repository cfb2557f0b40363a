"""The picture that `inspect` draws."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from patchloom.data.recording import Recording
from patchloom.data.shaft import Shaft
from patchloom.scoring.plots import INK, MOST_CHANNELS, drawing, extremes, label_orders

if TYPE_CHECKING:
    from patchloom.windows.diagnosis import Diagnosis

_DRAWN_PATCHES = 16


def plot_recording(
    recording: Recording, patch: int | None, shaft: Shaft, diagnoses: "dict[str, Diagnosis]", path: Path
) -> None:
    """For each channel, its whole range on the left, its first patches and its spectrum; envelope spectra go below."""
    from scipy.signal import welch

    main, units = recording.main, recording.units
    shown = [(track, name) for track in recording.tracks for name in track.names][:MOST_CHANNELS]
    edges = main.seconds(np.arange(0, min(len(main), _DRAWN_PATCHES * (patch or 16) + 1), patch or 1))
    strongest = sorted(diagnoses, key=lambda name: -max(diagnoses[name].strengths.values()))[:2]
    heights = [1 + 1.4 * len(shown), *[3.4] * len(strongest)]
    with drawing(path, 13, sum(heights)) as figure:
        top, *below = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
        for part, name in zip(below, strongest, strict=True):
            axes, envelope = part.subplots(), diagnoses[name].envelope
            axes.plot(envelope.index, envelope, color=INK, linewidth=0.8, label="envelope spectrum")
            axes.set(xlim=(0, envelope.index[-1]), ylim=(0, 1.3 * envelope.max()), ylabel="height (× the noise)")
            label_orders(axes, shaft)
            axes.legend(loc="upper center", ncols=5, fontsize=8)
            part.suptitle(f"{name[-24:]}: {diagnoses[name]}", fontsize=10)
        grid = top.subplots(len(shown), 3, sharex="col", squeeze=False, width_ratios=[1, 2, 1.5])
        for (track, name), (whole, close, spectrum) in zip(shown, grid, strict=True):
            values = recording[name]
            rows, outline = extremes(values)
            whole.plot(track.seconds(rows), outline, linewidth=0.6)
            rows = np.arange(max(0, track.row(edges[0])), min(len(track), track.row(edges[-1]) + 1))
            close.plot(track.seconds(rows), values[rows], ".-" if len(rows) < 150 else "-", linewidth=0.8)
            for edge in edges if patch else ():
                close.axvline(edge, color="grey", linewidth=0.5)
            title = f"{name} ({units[name]})" if name in recording.stated_units else name
            filled = np.nan_to_num(values[: 2**20] - np.nanmean(values[: 2**20]))
            if not track.irregular and filled.any():
                frequencies, power = welch(filled, track.rate or 1, nperseg=min(len(filled), 4096))
                spectrum.plot(frequencies[1:], 10 * np.log10(power[1:] + 1e-12 * power.max()), linewidth=0.6)
            whole.set_ylabel(title[-24:], fontsize=8)
        grid[-1, 2].set_xlabel("Hz" if recording.rate else "cycles a sample")
        grid[0, 2].set_title("power spectrum (dB)")
        for axes in grid[-1, :2]:
            axes.set_xlabel("seconds" if recording.rate else "samples")
        grid[0, 0].set_title(Path(recording.source).name)
        grid[0, 1].set_title(f"patches of {patch:,} samples" if patch else "the first readings")

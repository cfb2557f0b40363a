"""Pictures of recordings."""

from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from patchloom.data.recording import Recording
from patchloom.errors import InputError
from patchloom.store.atomic import publishing

_MOST_CHANNELS = 8
_PATCHES = 16


def plot_patches(recording: Recording, patch: int | None, path: Path) -> None:
    """For each channel, its whole range on the left, and the first patches on the right."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"{path} must end in .png, .svg or .pdf")
    main, units = recording.main, recording.units
    shown = [(stream, name) for stream in recording.streams for name in stream.names][:_MOST_CHANNELS]
    edges = main.seconds(np.arange(0, min(len(main), _PATCHES * (patch or 16) + 1), patch or 1))
    with rc_context({"text.parse_math": False}), publishing(path) as draft:  # a name with $ in it stays text
        figure = Figure((12, 1 + 1.4 * len(shown)), layout="constrained")
        grid = figure.subplots(len(shown), 2, sharex="col", squeeze=False, width_ratios=[1, 2])
        for (stream, name), (whole, close) in zip(shown, grid, strict=True):
            values = recording[name]
            firsts = np.arange(0, len(values), 1 + len(values) // 1000)
            low, high = np.fmin.reduceat(values, firsts), np.fmax.reduceat(values, firsts)
            whole.plot(stream.seconds(firsts).repeat(2), np.stack([low, high], 1).ravel(), linewidth=0.6)
            rows = np.arange(max(0, stream.row(edges[0])), min(len(stream), stream.row(edges[-1]) + 1))
            close.plot(stream.seconds(rows), values[rows], ".-" if len(rows) < 150 else "-", linewidth=0.8)
            for edge in edges if patch else ():
                close.axvline(edge, color="grey", linewidth=0.5)
            whole.set_ylabel(
                (name if name not in recording.stated_units else f"{name} ({units[name]})")[-24:], fontsize=8
            )
        for axes in grid[-1]:
            axes.set_xlabel("seconds" if recording.rate else "samples")
        grid[0, 0].set_title(Path(recording.source).name)
        grid[0, 1].set_title(f"patches of {patch:,} samples" if patch else "the first readings")
        figure.savefig(draft, format=path.suffix[1:].lower(), dpi=100)

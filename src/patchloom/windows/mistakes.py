"""The scored windows as rows of a manifest, and a gallery of the worst."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from patchloom.data.shaft import Shaft
from patchloom.data.windows import Corpus, Windows
from patchloom.reading.labelled.dataset import Dataset
from patchloom.scoring.plots import Picture, extremes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN, _SHOWN_CHANNELS = 6, 4


def places(data: Dataset, corpus: Corpus, windows: Windows, whole_cases: bool) -> pd.DataFrame:
    """`path`, `start` and `end` in the rows of each recording, and what else a manifest needs to read it alike."""
    cases = data.segments.iloc[np.unique(windows.case) if whole_cases else windows.case]
    source, bounds = cases["recording"].to_numpy(), cases[["start", "end"]].to_numpy(np.int64, copy=True)
    if not whole_cases:
        first, after = np.maximum(windows.start, windows.low), np.minimum(windows.start + windows.length, windows.high)
        columns = np.stack([first, after - 1], 1) - corpus.offsets[source, None]
        for index, rows in pd.Series(source).groupby(source).indices.items():
            signal, track = corpus.signals[index], corpus.signals[index].recording.main
            seconds = columns[rows] / (signal.rate or 1) if signal.times is None else signal.times[columns[rows]]
            found = (
                np.round(seconds * (track.rate or 1))
                if track.times is None
                else track.times.searchsorted(seconds - 1e-9)
            )
            bounds[rows] = found.clip(0, len(track) - 1) + np.arange(2)
    files = pd.DataFrame([recording.shaft for recording in data.recordings], columns=Shaft._fields)
    files["rate"] = [(each.main.times is None and each.rate) or 0 for each in data.recordings]
    known = files.where(files > 0).dropna(axis=1, how="all").iloc[source].reset_index(drop=True)
    paths = np.array([recording.source for recording in data.recordings])[source]
    return pd.DataFrame({"path": paths, "start": bounds[:, 0], "end": bounds[:, 1]}).join(known)


def gallery(worst: pd.DataFrame, samples: list[np.ndarray], channels: list[str], rate: float | None) -> Picture:
    """`worst` are rows of an evaluation, and `samples` the (channels, time) of each."""

    def draw(figure: "Figure", details: pd.DataFrame) -> None:
        figure.set_size_inches(9, 0.6 + 2 * -(-len(worst) // 2))
        for number, (row, values) in enumerate(zip(worst.itertuples(), samples, strict=True), 1):
            axes = figure.add_subplot(-(-len(worst) // 2), 2, number)
            for name, channel in zip(channels[:_SHOWN_CHANNELS], values, strict=False):
                rows, outline = extremes(channel)
                axes.plot(rows / (rate or 1), outline, linewidth=0.7, label=name[:24])
            said = [f"{cell:.4g}" if isinstance(cell, float) else str(cell)[:20] for cell in (row.label, row.answer)]
            axes.set_title(f"{row.path[-32:]}, from row {row.start:,}\nis {said[0]}, predicted {said[1]}", fontsize=9)
            axes.set_xlabel("seconds" if rate else "samples", fontsize=8)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=4, frameon=False)

    return Picture("The worst mistakes", draw)

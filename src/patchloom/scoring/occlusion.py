"""Which channels and moments decided a sensor model's answer: each is blanked in turn, and the change is measured."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from patchloom.data.grid import Signal
from patchloom.data.schema import Schema
from patchloom.data.shaft import Shaft
from patchloom.data.windows import Corpus, Windows
from patchloom.errors import InputError, check_limit
from patchloom.scoring.plots import INK, MOST_CHANNELS, drawing, extremes, label_orders

_MOST_MOMENTS = 32
_MOST_EXPLAINED = 256  # channels


class Spectrum(NamedTuple):
    channel: str
    table: pd.DataFrame  # `hz`, `order` if the speed is known, the envelope's `height`, and `evidence` for the answer
    shaft: Shaft


@dataclass(frozen=True)
class SensorExplanation:
    answer: Any  # the class or the value explained; None for a forecast or for alarms
    channels: pd.Series  # how much each counted, the most first
    moments: pd.DataFrame  # the same for each stretch, by its start, and each channel
    samples: np.ndarray  # (channels, time) of the part explained
    schema: Schema = field(repr=False)
    probability: float | None = None
    spectrum: Spectrum | None = None  # for a model of vibration

    def save(self, path: str | os.PathLike[str]) -> None:
        """Draw the frequencies and the moments that counted most: PNG, SVG or PDF."""
        moments, rate, has_spectrum = self.moments, self.schema.rate or 1, self.spectrum is not None
        shown, darkest = self.channels.index[: 2 if has_spectrum else MOST_CHANNELS], max(np.nanmax(moments), 1e-30)
        heights = [2.6] * has_spectrum + [1.3] * len(shown)
        with drawing(Path(path), 10, 1.4 + sum(heights)) as figure:
            rows = list(figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0])
            if self.spectrum is not None:
                _draw_spectrum(rows.pop(0), self.spectrum)
            for axes, name in zip(rows, shown, strict=True):
                place = list(moments).index(name)
                times, outline = extremes(self.samples[place])
                axes.plot(times / rate, outline, color=INK, linewidth=0.6)
                box, shades = (0, self.samples.shape[1] / rate, *axes.get_ylim()), extremes(moments[name].to_numpy())[1]
                shading = {"aspect": "auto", "interpolation": "nearest", "vmin": 0, "vmax": 1.3 * darkest}
                image = axes.imshow(shades[None, 1::2], "Oranges", extent=box, **shading)
                unit = [*self.schema.units, *[None] * len(moments.columns)][place]
                axes.set_ylabel((name if not unit or unit in name else f"{name} ({unit})")[-24:], fontsize=9)
            start = round(start, 3) if isinstance(start := moments.index[0], float) else start
            axes.set_xlabel(f"{'seconds' if self.schema.rate else 'samples'} from {start}")
            bar = figure.colorbar(image, ax=rows, ticks=[0, darkest], label="effect on the answer", pad=0.01)
            bar.ax.set_yticklabels(["none", "most"])
            answer = f"{self.answer:.4g}" if isinstance(self.answer, float) else self.answer
            chance = "over 99%" if (self.probability or 0) > 0.99 else f"{self.probability or 0:.0%}"
            sureness = "" if self.probability is None else f", with a probability of {chance}"
            figure.suptitle("What counted" if self.answer is None else f"Answer: {answer}{sureness}", fontweight="bold")


def _draw_spectrum(axes: Any, spectrum: Spectrum) -> None:
    table, by_order = spectrum.table, "order" in spectrum.table
    along, evidence = table["order" if by_order else "hz"], table["evidence"].rolling(3, 1, center=True).max()
    axes.plot(along, table["height"], color=INK, linewidth=0.9, label=f"envelope spectrum of {spectrum.channel[-24:]}")
    decisive = (evidence > 0.5 * evidence.max()) & (evidence > 0)
    shading = {"color": "C1", "alpha": 0.4, "linewidth": 0, "transform": axes.get_xaxis_transform()}
    axes.fill_between(along, 0, 1, decisive, label="frequencies that decided the answer", **shading)
    axes.set(xlim=(0, along.max()), ylim=(0, 1.45 * table["height"].max()), ylabel="height (× the noise)", xlabel="Hz")
    if by_order:
        label_orders(axes, spectrum.shaft._replace(rpm=60 * table["hz"].iloc[0] / along.iloc[0]))
    axes.legend(loc="upper center", ncols=3, fontsize=8)


def refuse_label(label: Any) -> None:
    if label is not None:
        raise InputError("label is for a classifier; this model has no classes")


def windows_to_explain(signal: Signal, segments: pd.DataFrame, length: int, hop: int) -> Windows:
    check_limit("channels to explain", len(signal.values), _MOST_EXPLAINED, "fit on fewer channels")
    windows = Corpus([signal]).windows(segments, length, hop, reach_end=True)
    if not len(windows := windows[windows.share_present() > 0]):
        raise InputError(f"{signal.recording.source} holds no values")
    return windows


def occlude(
    schema: Schema, patch: int, signal: Signal, window: Windows, change: Callable[[np.ndarray], np.ndarray], answer: Any
) -> SensorExplanation:
    """A stretch is flattened to its channel's mean in the window, and a whole channel to its mean in training.

    `change` takes (cases, channels, time) copies of the window, and says how far each moves the answer.
    """
    samples = window.take()[0].astype(np.float64)
    stretch = patch * -(-window.length // (patch * _MOST_MOMENTS))
    starts = np.arange(window.length - stretch, -stretch, -stretch)[::-1].clip(0)  # patches count back from the end
    effects = []
    for row, (values, training_mean) in enumerate(zip(samples, schema.mean, strict=True)):
        cases, present = np.repeat(samples[None], len(starts) + 1, 0), ~np.isnan(values)
        for case, first, last in zip(cases, starts, [*starts[1:], window.length], strict=False):
            case[row, first:last] = np.where(present[first:last], values[present].sum() / max(1, present.sum()), np.nan)
        cases[-1, row, present] = training_mean
        effects.append(change(cases))
    table = pd.DataFrame(np.transpose(effects), columns=schema.channels)
    moments = table[:-1].set_axis(pd.Index(signal.timeline.stamps(window.start[0] + starts), name="start"))
    return SensorExplanation(answer, table.iloc[-1].rename(None).sort_values(ascending=False), moments, samples, schema)

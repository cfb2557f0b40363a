"""Which channels and moments decided a sensor model's answer: each is blanked in turn, and the change is measured."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.grid import Signal
from patchloom.data.schema import Schema
from patchloom.data.windows import Corpus, Windows
from patchloom.errors import InputError, check_limit
from patchloom.scoring.plots import INK, MOST_CHANNELS, drawing, extremes

_MOST_MOMENTS = 32
_MOST_EXPLAINED = 256  # channels


@dataclass(frozen=True)
class SensorExplanation:
    answer: Any  # the class or the value explained; None for a forecast or for alarms
    channels: pd.Series  # how much each counted, the most first
    moments: pd.DataFrame  # the same for each stretch, by its start, and each channel
    samples: np.ndarray  # (channels, time) of the part explained

    def save(self, path: str | os.PathLike[str]) -> None:
        """Draw the channels that counted most, shaded where they did: PNG, SVG or PDF."""
        moments, shown = self.moments, self.channels[:MOST_CHANNELS]
        darkest = 1.3 * max(float(np.nanmax(moments.to_numpy())), 1e-30)
        with drawing(Path(path), 10, 1 + 1.3 * len(shown)) as figure:
            rows = figure.subplots(len(shown), squeeze=False, sharex=True)[:, 0]
            for axes, (name, weight) in zip(rows, shown.items(), strict=True):
                axes.plot(*extremes(self.samples[list(moments).index(name)]), color=INK, linewidth=0.8)
                shades = extremes(moments[name].to_numpy())[1][None, 1::2]
                box = (0, self.samples.shape[1], *axes.get_ylim())
                axes.imshow(shades, "Oranges", aspect="auto", interpolation="nearest", extent=box, vmin=0, vmax=darkest)
                axes.set_ylabel(f"{name[-20:]}\n{weight:.3g}", fontsize=9)
            axes.set_xlabel(f"samples from {moments.index[0]}")
            figure.suptitle("What counted" + ("" if self.answer is None else f" for {self.answer}"))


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
    return SensorExplanation(answer, table.iloc[-1].rename(None).sort_values(ascending=False), moments, samples)

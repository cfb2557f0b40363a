"""Pictures of recordings, sweeps, explanations and scores."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.figure import Figure

from patchloom.data.recording import Recording
from patchloom.errors import check_picture_name
from patchloom.scoring.fonts import rendered
from patchloom.store.atomic import publishing

_MOST_CHANNELS = 8
_PATCHES = 16


@contextmanager
def plain_text() -> Iterator[None]:
    """A name with $ in it stays text."""
    with rc_context({"text.parse_math": False}), warnings.catch_warnings(action="ignore", category=UserWarning):
        yield


@contextmanager
def _drawing(path: Path, width: float, height: float) -> Iterator[Figure]:
    check_picture_name(path)
    with plain_text(), publishing(path) as draft:
        yield (figure := Figure((width, height), layout="constrained"))
        draft.write_bytes(rendered(figure, path.suffix[1:].lower(), 100))


def _envelope(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows and values that draw like all of them, with at most about 2,000 points."""
    firsts = np.arange(0, len(values), 1 + len(values) // 1000)
    return firsts.repeat(2), np.stack([np.fmin.reduceat(values, firsts), np.fmax.reduceat(values, firsts)], 1).ravel()


def plot_patches(recording: Recording, patch: int | None, path: Path) -> None:
    """For each channel, its whole range on the left, and the first patches on the right."""
    main, units = recording.main, recording.units
    shown = [(track, name) for track in recording.tracks for name in track.names][:_MOST_CHANNELS]
    edges = main.seconds(np.arange(0, min(len(main), _PATCHES * (patch or 16) + 1), patch or 1))
    with _drawing(path, 12, 1 + 1.4 * len(shown)) as figure:
        grid = figure.subplots(len(shown), 2, sharex="col", squeeze=False, width_ratios=[1, 2])
        for (track, name), (whole, close) in zip(shown, grid, strict=True):
            values = recording[name]
            rows, extremes = _envelope(values)
            whole.plot(track.seconds(rows), extremes, linewidth=0.6)
            rows = np.arange(max(0, track.row(edges[0])), min(len(track), track.row(edges[-1]) + 1))
            close.plot(track.seconds(rows), values[rows], ".-" if len(rows) < 150 else "-", linewidth=0.8)
            for edge in edges if patch else ():
                close.axvline(edge, color="grey", linewidth=0.5)
            whole.set_ylabel(
                (name if name not in recording.stated_units else f"{name} ({units[name]})")[-24:], fontsize=8
            )
        for axes in grid[-1]:
            axes.set_xlabel("seconds" if recording.rate else "samples")
        grid[0, 0].set_title(Path(recording.source).name)
        grid[0, 1].set_title(f"patches of {patch:,} samples" if patch else "the first readings")


def plot_sweep(table: pd.DataFrame, path: Path) -> None:
    score, timed = table.columns[-3], table["duration_s"].notna().all()
    along, overlaps = (
        "duration_s" if timed else "patch",
        np.where(table["stride"] < table["patch"], ", overlapping", ""),
    )
    with _drawing(path, 10, 3.8) as figure:
        scores, costs = figure.subplots(1, 2, sharex=True)
        for name, rows in table.sort_values(along).groupby(table["tokenizer"] + overlaps):
            scores.errorbar(rows[along], rows[score], rows["spread"].fillna(0), marker="o", capsize=3, label=name)
            costs.plot(rows[along], rows["seconds"], marker="o")
        for axes, name in (scores, score), (costs, "seconds to fit and score"):
            axes.set(xscale="log", xlabel=f"patch ({'seconds' if timed else 'samples'})", ylabel=name)
            axes.set_xticks(ticks := table[along].unique(), [f"{tick:.3g}" for tick in ticks])
            axes.minorticks_off()
            axes.grid(alpha=0.3)
        scores.legend()


def plot_explanation(explanation: Any, path: Path) -> None:
    moments, shown = explanation.moments, explanation.channels[:_MOST_CHANNELS]
    length, most = explanation.samples.shape[1], max(float(np.nanmax(moments.to_numpy())), 1e-30)
    with _drawing(path, 10, 1 + 1.3 * len(shown)) as figure:
        for axes, (name, weight) in zip(
            figure.subplots(len(shown), squeeze=False, sharex=True)[:, 0], shown.items(), strict=True
        ):
            axes.plot(*_envelope(explanation.samples[list(moments).index(name)]), color="#1c2430", linewidth=0.8)
            shades = _envelope(moments[name].to_numpy())[1][None, 1::2]
            box = (0, length, *axes.get_ylim())
            axes.imshow(shades, "Oranges", aspect="auto", interpolation="nearest", extent=box, vmin=0, vmax=1.3 * most)
            axes.set_ylabel(f"{name[-20:]}\n{weight:.3g}", fontsize=9)
        axes.set_xlabel(f"samples from {moments.index[0]}")
        figure.suptitle("What counted" + ("" if explanation.answer is None else f" for {explanation.answer}"))


def draw_details(details: pd.DataFrame) -> tuple[str, Figure]:
    """A heading and a picture for an evaluation's details, whose columns tell what kind they are."""
    figure = Figure((9, 5), layout="constrained")
    for column, (heading, draw) in _DETAILS.items():
        if column in details:
            draw(figure, details)
            return heading, figure
    raise ValueError(f"no picture shows {list(details)}")


def _confusion(figure: Figure, answers: pd.DataFrame) -> None:
    names = sorted(pd.concat([answers["truth"], answers["label"]]).value_counts().index[:30])
    counts = pd.crosstab(answers["truth"], answers["label"]).reindex(names, columns=names, fill_value=0).to_numpy()
    shares, axes = counts / counts.sum(1, keepdims=True).clip(1), figure.subplots()
    figure.set_size_inches(np.array([4.5, 3.5]) + 0.3 * len(names))
    axes.imshow(shares, "Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column, row, f"{counts[row, column]:,}", ha="center", va="center", color=colour, fontsize=9)
    axes.set_xticks(range(len(names)), [name[:24] for name in names], rotation=40, ha="right")
    axes.set_yticks(range(len(names)), [name[:24] for name in names])
    axes.set(xlabel="predicted", ylabel="true")


def _scatter(figure: Figure, answers: pd.DataFrame) -> None:
    some, axes = answers[:: 1 + len(answers) // 5000], figure.subplots()
    axes.plot(some["truth"], some["value"], ".", alpha=0.5)
    axes.axline((some["truth"].mean(),) * 2, slope=1, color="grey", linewidth=0.8)
    axes.set(xlabel="true", ylabel="predicted")


def _panels(figure: Figure, details: pd.DataFrame, by: str) -> Iterator[tuple[Any, pd.DataFrame]]:
    groups = list(details.groupby(by, sort=False))[:6]
    figure.set_size_inches(9, 0.8 + 1.7 * len(groups))
    for axes, (name, rows) in zip(figure.subplots(len(groups), squeeze=False)[:, 0], groups, strict=True):
        axes.set_title(str(name)[-70:], fontsize=9, loc="left")
        yield axes, rows
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=4, frameon=False)


def _fan(figure: Figure, forecasts: pd.DataFrame) -> None:
    recording = forecasts[forecasts["path"] == forecasts["path"].iloc[-1]]
    last = recording[recording["origin"].isin(recording["origin"].unique()[-4:])]
    for axes, rows in _panels(figure, last, "channel"):
        for number, (_, own) in enumerate(rows.groupby("origin")):
            names = ["80% interval", "truth", "forecast"] if number == 0 else [None] * 3
            axes.fill_between(own["time"], own["low"], own["high"], color="C0", alpha=0.25, linewidth=0, label=names[0])
            axes.plot(
                own["time"], own["truth"], color="#1c2430", linewidth=0.8, marker=".", markersize=2, label=names[1]
            )
            axes.plot(own["time"], own["forecast"], color="C0", marker=".", markersize=2, label=names[2])
        axes.tick_params(labelsize=8)


def _timeline(figure: Figure, scores: pd.DataFrame) -> None:
    for axes, rows in _panels(figure, scores, "path"):
        axes.plot(rows["seconds"], rows["score"], linewidth=0.8, label="score")
        axes.axhline(rows["threshold"].iloc[0], color="C3", linewidth=0.8, label="threshold")
        axes.fill_between(
            rows["seconds"],
            0,
            1,
            rows["fault"],
            color="C1",
            alpha=0.25,
            transform=axes.get_xaxis_transform(),
            label="labelled fault",
        )
        axes.set_yscale("symlog", linthresh=rows["threshold"].iloc[0])
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("seconds, or samples where there is no rate")


_DETAILS = {
    "label": ("Confusion matrix", _confusion),
    "value": ("Predicted against true", _scatter),
    "forecast": ("The last forecasts", _fan),
    "threshold": ("Alarm timeline", _timeline),
}

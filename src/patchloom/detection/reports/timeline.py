"""The pictures of a detector's report: every recording's score along its own time."""

from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd

from patchloom.scoring.plots import MOST_PANELS, Picture, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_PANELS = 60  # more recordings than this are one point each


def pictures(scores: pd.DataFrame, snapshots: bool) -> list[Picture]:
    paths = scores["path"].unique()
    if len(paths) > _MOST_PANELS or (snapshots and len(scores) == len(paths) > 1):
        return [Picture("Health trend: the highest score of each file", _trend)]
    pages = [paths[first : first + MOST_PANELS] for first in range(0, len(paths), MOST_PANELS)]
    title = "Health trend" if snapshots else "Alarm timeline"
    return [
        Picture(title + (f" ({number})" if number > 1 else ""), partial(_timelines, page))
        for number, page in enumerate(pages, 1)
    ]


def _timelines(paths: Any, figure: "Figure", scores: pd.DataFrame) -> None:
    for axes, rows in panels(figure, scores[scores["path"].isin(paths)], "path"):
        _draw(axes, rows, rows["time"].infer_objects(), "seconds, or samples where there is no rate")


def _trend(figure: "Figure", scores: pd.DataFrame) -> None:
    files = scores.groupby("path", sort=False).agg(
        {"time": "first", "score": "max", "fault": "max", "threshold": "max"}
    )
    times = files["time"].infer_objects()
    in_time = times.dtype.kind == "M" and times.is_unique
    files = files.loc[times.sort_values().index] if in_time else files
    for axes, _ in panels(figure, pd.DataFrame({"path": [f"{files.index[0]} and {len(files) - 1:,} more"]}), "path"):
        _draw(axes, files, times.sort_values() if in_time else pd.Series(range(1, len(files) + 1)), "files, in order")
    figure.set_size_inches(9, 3.4)


def _draw(axes: Any, rows: pd.DataFrame, times: pd.Series, label: str) -> None:
    from matplotlib.dates import ConciseDateFormatter

    threshold, dated = rows["threshold"].iloc[0], times.dtype.kind == "M"
    times = times.dt.tz_localize(None) if dated else times
    axes.plot(times, rows["score"], linewidth=0.8, marker="." * (len(rows) < 200), label="score")
    axes.axhline(threshold, color="C3", linewidth=0.8, label="threshold")
    shading = {"color": "C1", "alpha": 0.25, "transform": axes.get_xaxis_transform()}
    axes.fill_between(times, 0, 1, rows["fault"], label="labelled fault", **shading)
    axes.set_yscale("symlog", linthresh=threshold)
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter("{x:g}")
    if dated:
        axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
    else:
        axes.set_xlabel(label, fontsize=8)

"""What all pictures share. matplotlib is imported only once something is drawn."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from patchloom.data.shaft import FAULT_MULTIPLES, FAULTS, Shaft
from patchloom.errors import check_picture_name
from patchloom.store.atomic import publishing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

INK = "#1c2430"
MOST_CHANNELS = 8
MOST_PANELS = 6


class Picture(NamedTuple):
    """How a report draws an evaluation's details."""

    heading: str
    draw: Callable[["Figure", pd.DataFrame], None]


@contextmanager
def new_figure(width: float, height: float) -> Iterator["Figure"]:
    """Within this block, a name with $ in it stays text."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False}), warnings.catch_warnings(action="ignore", category=UserWarning):
        yield Figure((width, height), layout="constrained")


@contextmanager
def drawing(path: Path, width: float, height: float) -> Iterator["Figure"]:
    """A figure that is saved when the block ends."""
    from patchloom.scoring.fonts import rendered

    check_picture_name(path)
    with new_figure(width, height) as figure, publishing(path) as draft:
        yield figure
        draft.write_bytes(rendered(figure, path.suffix[1:].lower(), 100))


def extremes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """At most about 2,000 rows and values that look like all of them when drawn."""
    firsts = np.arange(0, len(values), 1 + len(values) // 1000)
    return firsts.repeat(2), np.stack([np.fmin.reduceat(values, firsts), np.fmax.reduceat(values, firsts)], 1).ravel()


def panels(figure: "Figure", details: pd.DataFrame, by: str) -> Iterator[tuple[Any, pd.DataFrame]]:
    """Axes and rows for each of the first values of a column."""
    groups = list(details.groupby(by, sort=False))[:MOST_PANELS]
    figure.set_size_inches(9, 0.8 + 1.7 * len(groups))
    for axes, (name, rows) in zip(figure.subplots(len(groups), squeeze=False)[:, 0], groups, strict=True):
        axes.set_title(str(name)[-70:], fontsize=9, loc="left")
        yield axes, rows
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=4, frameon=False)


def label_orders(axes: Any, shaft: Shaft) -> None:
    """For axes that run along orders of the shaft's speed: the scale in Hz, and the fault frequencies' harmonics."""
    axes.set_xlabel(f"orders: times per revolution, at {shaft.rpm:,.0f} rpm")
    axes.secondary_xaxis("top", (lambda order: order * shaft.rpm / 60, lambda hz: hz * 60 / shaft.rpm)).set_xlabel("Hz")
    for (name, part), colour in zip(FAULTS.items(), ("C0", "C3", "C2", "C4"), strict=True):
        if order := getattr(shaft, name) * FAULT_MULTIPLES[name]:
            style = {"color": colour, "linestyle": "--", "linewidth": 0.9, "transform": axes.get_xaxis_transform()}
            axes.vlines(order * np.arange(1, 4), 0, 1, label=f"{part} ({order:.4g} per revolution)", **style)

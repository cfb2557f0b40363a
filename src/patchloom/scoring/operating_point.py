"""The trade-off between faults that pass as normal and false alarms."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from patchloom.data.labels import label_key, spelled_as
from patchloom.errors import InputError, check_positive, listed
from patchloom.feedback import note
from patchloom.scoring.evaluation import Evaluation
from patchloom.scoring.plots import Picture

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def normal_class(classes: Sequence[Any], normal: Any, miss_rate: float | None) -> int | None:
    """Which of the classes means no fault."""
    if miss_rate is not None and (check_positive("miss_rate", miss_rate) >= 1 or normal is None):
        raise InputError("miss_rate is a share below 1, such as 0.02, and needs normal, the class that is no fault")
    if normal is None:
        return None
    if (key := label_key(spelled_as(pd.Series([normal]), classes).iloc[0])) not in map(label_key, classes):
        raise InputError(f"normal is {normal!r}, but the classes are {listed(classes)}")
    return list(map(label_key, classes)).index(key)


def about_rule(classes: Sequence[Any], normal: int | None, least_normal: float) -> dict[str, Any]:
    """What an exported file's reader must know to keep the miss rate."""
    if normal is None or not least_normal:
        return {}
    note(f"to keep the miss rate, answer {classes[normal]} only where its probability is above {least_normal:.6g}")
    return {"normal": classes[normal], "least_normal": least_normal}


def least_to_pass(chances: np.ndarray, miss_rate: float) -> float:
    """The probability of normal that a case must exceed, from those of held-out faults (a conformal quantile)."""
    allowed = int((len(chances) + 1) * miss_rate) - 1
    if allowed < 0:
        note(
            f"{len(chances):,} held-out faults are too few to promise a miss rate of {miss_rate:g}, which takes "
            f"{int(np.ceil(1 / miss_rate)) - 1:,}; the rule lets none of them pass"
        )
    return float(np.sort(chances)[::-1][max(allowed, 0)]) if len(chances) else 1 - miss_rate


def add_trade_off(result: Evaluation, is_fault: np.ndarray, passed: np.ndarray, chance_of_normal: np.ndarray) -> None:
    """Lead with the shares of missed faults and of false alarms, and the curve that other rules would give."""
    missed, false = pd.Series(passed[is_fault]).mean(), pd.Series(~passed[~is_fault]).mean()
    result.scores = {"missed_faults": float(missed), "false_alarms": float(false)} | result.scores

    def draw(figure: "Figure", details: pd.DataFrame) -> None:
        faults, axes = is_fault[np.argsort(-chance_of_normal, kind="stable")], figure.subplots()
        misses, alarms = np.cumsum([0, *faults]) / faults.sum(), 1 - np.cumsum([0, *~faults]) / (~faults).sum()
        axes.plot(100 * misses, 100 * alarms, label="a stricter or a looser rule")
        axes.plot(100 * missed, 100 * false, "o", color="C3", label=f"this model: {missed:.1%} and {false:.1%}")
        axes.set(xlabel="faults that pass as normal (%)", ylabel="normal cases called a fault (%)")
        axes.set_xscale("symlog", linthresh=1)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_xlim(-0.1, 100)
        axes.grid(alpha=0.3)
        axes.legend()

    if 0 < is_fault.sum() < len(is_fault):
        result.pictures.append(Picture("Missed faults against false alarms", draw))

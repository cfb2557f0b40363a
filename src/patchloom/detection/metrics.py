"""A detector's score against known faults."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from patchloom.data.lengths import SECONDS
from patchloom.detection.events import CALM_STEPS
from patchloom.detection.faults import truths
from patchloom.detection.predictor import DetectorPredictor
from patchloom.errors import InputError
from patchloom.reading.labelled.dataset import Dataset
from patchloom.scoring.evaluation import Evaluation, trained_on_note
from patchloom.scoring.plots import Picture, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def runs(flags: np.ndarray, bridge: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The starts and ends of the runs of True. Those less than `bridge` apart are one."""
    start, end = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).T
    joined = np.flatnonzero(start[1:] - end[:-1] < bridge)
    return np.delete(start, joined + 1), np.delete(end, joined)


def score_alarms(
    model: DetectorPredictor, data: Dataset, normal: Sequence[Any] | None = None, starts: Sequence[int] | None = None
) -> Evaluation:
    """Scores sample by sample, from the rows `starts` on. Only `events_caught` counts one hit for a whole fault."""
    layout, threshold = model.state.layout, model.state.threshold
    tallies, timelines, trained_on, unseen = [], [], 0, 0
    groups = data.segments.drop_duplicates("recording").set_index("recording")["group"]
    for index, (recording, truth) in enumerate(zip(data.recordings, truths(data, normal), strict=True)):
        scores, step, seen = model.sample_scores(recording)
        recording = recording.with_rate(layout.schema.rate)
        # A fault during which the logger gave nothing is missed.
        tested = np.arange(len(scores)) >= (starts[index] if starts else 0)
        rows = np.flatnonzero((~np.isnan(scores) | truth) & tested)
        unseen += np.isnan(scores[rows]).sum()
        seconds, rate = recording.main.seconds(rows), recording.rate or 1.0
        # An alarm is known once the last sample of its step is in.
        known = seconds[np.searchsorted(step[rows], step[rows], "right") - 1]
        bridge = CALM_STEPS * round(layout.architecture.stride * rate / (layout.schema.rate or rate))
        for name, alarm in (("model", scores[rows] > threshold), ("baseline", np.ones(len(rows), bool))):
            tally = _tally(truth[rows], alarm, seconds, known if name == "model" else seconds, bridge)
            tally |= {"who": name, "group": groups.get(index), "normal_time": (~truth[rows]).sum() / rate}
            tallies.append(tally)
        if len(rows):  # the highest of each stretch, so that no alarm is lost from the picture
            firsts = np.arange(0, len(rows), 1 + len(rows) // 2000)
            peaks = {"score": np.fmax.reduceat(scores[rows], firsts)}
            peaks["fault"] = np.maximum.reduceat(truth[rows], firsts)
            timelines.append(pd.DataFrame({"path": recording.source, "seconds": seconds[firsts], **peaks}))
        trained_on += seen and starts is None

    table = pd.DataFrame(tallies)
    ours, timed = table[table["who"] == "model"], layout.schema.rate is not None
    count = int(ours[["hit", "missed", "false", "calm"]].to_numpy().sum())
    if not count:
        raise InputError("the data holds no values to score")
    baseline = _scores(table[table["who"] == "baseline"], timed) | ({"false_alarms_a_day": np.nan} if timed else {})
    result = Evaluation(_scores(ours, timed), "always alarm", baseline, count, "samples")
    result.details = pd.concat(timelines, ignore_index=True).assign(threshold=threshold)
    result.pictures = [Picture("Alarm timeline", _timeline)]
    if ours["group"].notna().any():
        by_group = {group: _scores(rows, timed) for group, rows in ours.groupby("group")}
        result.per_group = pd.DataFrame.from_dict(by_group, orient="index").rename_axis("group")
    if faults := ours["events"].sum():
        unit = "seconds" if timed else "samples"
        caught = f"{sum(map(len, ours['delays'])):,} of {faults:,} faults caught"
        result.notes.append(f"delay is the median over the {caught}, in {unit}; below 0 it is lead time")
    else:
        result.notes.append("no fault is labelled in this data, so only false alarms are scored")
    if unseen:
        result.notes.append(f"{unseen:,} samples of labelled faults have no data, and count as missed")
    result.notes += trained_on_note(trained_on, len(data.recordings))
    return result


def _tally(truth: np.ndarray, alarm: np.ndarray, seconds: np.ndarray, known: np.ndarray, bridge: int) -> dict[str, Any]:
    (fault_start, fault_end), (start, end) = runs(truth), runs(alarm, bridge)
    alarmed, faulted = (np.concatenate([[0], flags.cumsum()]) for flags in (alarm, truth))
    caught = fault_start[alarmed[fault_end] > alarmed[fault_start]]
    # From the start of the alarm that caught each fault, but no earlier than the end of the fault before.
    before = np.concatenate([[0], fault_end])[np.searchsorted(fault_start, caught)]
    raised = np.maximum(start[np.searchsorted(end, caught, "right")], before)
    return {
        "hit": (truth & alarm).sum(),
        "missed": (truth & ~alarm).sum(),
        "false": (~truth & alarm).sum(),
        "calm": (~truth & ~alarm).sum(),
        "events": len(fault_start),
        "lengths": fault_end - fault_start,
        "false_events": (faulted[end] == faulted[start]).sum(),
        "delays": known[raised] - seconds[caught],
    }


def _scores(tallies: pd.DataFrame, timed: bool) -> dict[str, float]:
    def ratio(part: float, whole: float) -> float:
        return float(part / whole) if whole else np.nan

    total, delays = tallies.sum(numeric_only=True), np.concatenate(tallies["delays"].tolist())
    hit, missed, false = total["hit"], total["missed"], total["false"]
    scores = {
        "f1": ratio(2 * hit, 2 * hit + missed + false) if hit + missed else np.nan,
        "false_alarm_share": ratio(false, false + total["calm"]),
        "missed_alarm_share": ratio(missed, hit + missed),
        "events_caught": ratio(len(delays), total["events"]),
        "caught_by_chance": _caught_by_chance(np.concatenate(tallies["lengths"].tolist()), total),
        "delay": float(np.median(delays)) if len(delays) else np.nan,
    }
    per_day = ratio(total["false_events"] * SECONDS["day"], total["normal_time"])
    return scores | ({"false_alarms_a_day": per_day} if timed else {})


def _caught_by_chance(lengths: np.ndarray, total: pd.Series) -> float:
    """The share of faults of these lengths that would hold an alarm if alarms came as they do in normal running."""
    if not len(lengths) or not (normal := total["false"] + total["calm"]):
        return np.nan
    return float(np.mean(1 - total["calm"] / normal * np.exp(-total["false_events"] * lengths / normal)))


def _timeline(figure: "Figure", scores: pd.DataFrame) -> None:
    for axes, rows in panels(figure, scores, "path"):
        axes.plot(rows["seconds"], rows["score"], linewidth=0.8, label="score")
        axes.axhline(rows["threshold"].iloc[0], color="C3", linewidth=0.8, label="threshold")
        shading = {"color": "C1", "alpha": 0.25, "transform": axes.get_xaxis_transform()}
        axes.fill_between(rows["seconds"], 0, 1, rows["fault"], label="labelled fault", **shading)
        axes.set_yscale("symlog", linthresh=rows["threshold"].iloc[0])
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("seconds, or samples where there is no rate")

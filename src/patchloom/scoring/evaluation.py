"""An honest score: beside a baseline, by group and by class, with what weakens it said plainly."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.labels import label_key


@dataclass
class Evaluation:
    """Print it, index it (`result["accuracy"]`), or take `to_dict()`."""

    scores: dict[str, float]
    baseline_name: str
    baseline: dict[str, float]
    count: int
    unit: str  # what was counted: "windows", "cases", "images", "forecasts" or "samples"
    per_group: pd.DataFrame | None = None
    per_class: pd.DataFrame | None = None
    per_channel: pd.DataFrame | None = None
    split: str | None = None
    notes: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # why each input that was left out could not be read
    details: pd.DataFrame | None = None  # the answers, forecasts or scores that a report draws

    def __getitem__(self, name: str) -> float:
        return self.scores[name]

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {name: getattr(self, name) for name in ("per_class", "per_channel", "per_group")}
        return {name: table for name, table in tables.items() if table is not None}

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON: an undefined score is None."""

        def plain(scores: dict[str, float]) -> dict[str, float | None]:
            return {name: float(score) if np.isfinite(score) else None for name, score in scores.items()}

        tables = {
            name: table.reset_index().to_json(orient="records", double_precision=15)
            for name, table in self.tables().items()
        }
        return {
            "scores": plain(self.scores),
            "baseline": {"name": self.baseline_name, **plain(self.baseline)},
            "count": self.count,
            "unit": self.unit,
            "split": self.split,
            "notes": self.notes,
            "unread": self.unread,
        } | {name: json.loads(text) for name, text in tables.items()}

    def summary(self) -> pd.DataFrame:
        return pd.DataFrame([self.scores, self.baseline], ["model", self.baseline_name]).dropna(axis=1, how="all")

    def report(self, path: str | os.PathLike[str], title: str = "patchloom report") -> None:
        """Write the scores and a picture of the answers as one self-contained HTML file."""
        from patchloom.scoring.reports import write_report

        write_report(self, Path(path), title)

    def __str__(self) -> str:
        blocks = [
            (table.reset_index() if table.index.name else table).to_string(
                index=not table.index.name, float_format="{:.4g}".format, max_rows=40, na_rep="-"
            )
            for table in (*self.tables().values(), self.summary())
        ]
        blocks[-1] = (
            f"Scored on {self.count:,} {self.unit}" + (f": {self.split}" if self.split else "") + f"\n{blocks[-1]}"
        )
        return "\n\n".join(blocks) + "".join(f"\nNote: {note}" for note in self.notes)

    __repr__ = __str__


def _by_class(truth: pd.Series, predicted: pd.Series) -> pd.DataFrame:
    count = truth.value_counts().sort_index()
    right = (truth == predicted).groupby(truth).sum()
    claimed = predicted.value_counts().reindex(count.index, fill_value=0)
    table = {"count": count, "recall": right / count, "precision": right / claimed, "f1": 2 * right / (count + claimed)}
    return pd.DataFrame(table).rename_axis("class")


def _label_scores(truth: pd.Series, predicted: pd.Series) -> dict[str, float]:
    return {"accuracy": float((truth == predicted).mean()), "macro_f1": float(_by_class(truth, predicted)["f1"].mean())}


def _value_scores(truth: pd.Series, predicted: pd.Series) -> dict[str, float]:
    error, variance = predicted - truth, truth.var(ddof=0)
    squared = float((error**2).mean())
    return {
        "mae": float(error.abs().mean()),
        "rmse": squared**0.5,
        "r2": float(1 - squared / variance) if variance else np.nan,
    }


def score_answers(answers: pd.DataFrame, baseline_name: str, unit: str) -> Evaluation:
    """Score a table of `truth`, `baseline`, `group`, and a predicted `label` or `value`."""
    labels = "label" in answers
    if labels:
        answers = answers.assign(**{name: answers[name].map(label_key) for name in ("truth", "label", "baseline")})
    score, column = (_label_scores, "label") if labels else (_value_scores, "value")
    truth = answers["truth"]
    result = Evaluation(
        score(truth, answers[column]), baseline_name, score(truth, answers["baseline"]), len(answers), unit
    )
    result.details = answers[["truth", column, "group"]]
    if labels:
        result.per_class = _by_class(truth, answers["label"])
    if answers["group"].notna().any():
        groups = answers.groupby("group")
        rows = {group: {"count": len(own), **score(own["truth"], own[column])} for group, own in groups}
        result.per_group = pd.DataFrame.from_dict(rows, orient="index").rename_axis("group")
    return result


def score_forecasts(
    batches: Iterable[tuple[np.ndarray, ...]],
    channels: Sequence[str],
    scales: np.ndarray,
    baseline_name: str,
    series: pd.Index | None,
) -> Evaluation:
    """Score batches of truth, forecast, baseline and an 80% interval's ends, each (B, C, horizon), where known.

    A batch begins with the number of each forecast's signal, which is its row of `scales`, (signals, C).
    """
    sums, count = np.zeros((len(scales), 6, len(channels))), 0
    for signals, truth, *forecasts, low, high in batches:
        errors = np.stack(forecasts) - truth
        usable = ~np.isnan(errors).any(0)
        errors = np.where(usable, errors, 0)
        parts = *np.abs(errors), *np.square(errors), usable & (low <= truth) & (truth <= high), usable
        np.add.at(sums, signals, np.stack([part.sum(-1) for part in parts], 1))
        count += len(truth)

    def means(totals: np.ndarray) -> pd.DataFrame:
        table = pd.DataFrame(totals.T, columns=["mae", "baseline_mae", "mse", "baseline_mse", "coverage_80", "known"])
        return table.div(table.pop("known"), axis=0)

    scaled = sums / scales[:, None] ** np.c_[[1, 1, 2, 2, 0, 0]]
    overall, table = means(scaled.sum(0)).mean(), means(sums.sum(0)).set_axis(pd.Index(channels, name="channel"))
    model, baseline = ({name: float(overall[whose + name]) for name in ("mse", "mae")} for whose in ("", "baseline_"))
    model["coverage_80"] = float(sums[:, 4].sum() / sums[:, 5].sum())
    result = Evaluation(model, baseline_name, baseline, count, "forecasts")
    result.per_channel = table.assign(rmse=table["mse"] ** 0.5)[["mae", "rmse", "baseline_mae", "coverage_80"]]
    if series is not None:
        result.per_group = means(scaled.sum(2).T).set_axis(series)[["mse", "mae", "baseline_mae", "coverage_80"]]
    whose = "the training data" if series is None else "each series"
    result.notes.append(f"mse and mae are in standard deviations of {whose}; each channel's errors are in its own unit")
    return result

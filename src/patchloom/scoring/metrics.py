"""Scores and pictures of predicted labels and values, for recordings and for photos."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from patchloom.data.labels import label_key, spelling_key
from patchloom.scoring.evaluation import Evaluation
from patchloom.scoring.plots import Picture

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def score_labels(answers: pd.DataFrame, unit: str) -> Evaluation:
    """Score a table of `truth`, `label`, `baseline` and `group`."""
    answers = answers.assign(**{name: answers[name].map(label_key) for name in ("truth", "label", "baseline")})
    result = _scored(answers, "label", _label_scores, "commonest class", unit)
    result.per_class = _by_class(answers["truth"], answers["label"])
    result.pictures = [Picture("Confusion matrix", _confusion)]
    return result


def score_values(answers: pd.DataFrame, unit: str) -> Evaluation:
    """Score a table of `truth`, `value`, `baseline` and `group`."""
    result = _scored(answers, "value", _value_scores, "training mean", unit)
    result.pictures = [Picture("Predicted against true", _scatter)]
    return result


def auroc(is_second: np.ndarray, scores: np.ndarray) -> float:
    seconds, firsts = int(is_second.sum()), int((~is_second).sum())
    ranks = pd.Series(scores).rank().to_numpy()
    return (
        float((ranks[is_second].sum() - seconds * (seconds + 1) / 2) / (seconds * firsts))
        if seconds and firsts
        else np.nan
    )


def _scored(
    answers: pd.DataFrame, column: str, score: Callable[..., dict[str, float]], baseline: str, unit: str
) -> Evaluation:
    truth = answers["truth"]
    result = Evaluation(score(truth, answers[column]), baseline, score(truth, answers["baseline"]), len(answers), unit)
    result.details = answers[["truth", column, "group"]]
    if answers["group"].notna().any():
        groups = answers.groupby("group")
        table = {group: {"count": len(rows), **score(rows["truth"], rows[column])} for group, rows in groups}
        result.per_group = pd.DataFrame.from_dict(table, orient="index").rename_axis("group")
    return result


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
    r2 = float(1 - squared / variance) if variance else np.nan
    return {"mae": float(error.abs().mean()), "rmse": squared**0.5, "r2": r2}


def _confusion(figure: "Figure", answers: pd.DataFrame) -> None:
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


def _scatter(figure: "Figure", answers: pd.DataFrame) -> None:
    some, axes = answers[:: 1 + len(answers) // 5000], figure.subplots()
    axes.plot(some["truth"], some["value"], ".", alpha=0.5)
    axes.axline((some["truth"].mean(),) * 2, slope=1, color="grey", linewidth=0.8)
    axes.set(xlabel="true", ylabel="predicted")


def worst_first(answers: pd.DataFrame) -> pd.DataFrame:
    """From a scored table to an evaluation's `rows`, whose `label` is the truth. The surest wrong answers lead."""
    rows = answers.rename(columns={"truth": "label", "label": "answer", "value": "answer"}).dropna(axis=1, how="all")
    if "probability" in rows:
        right = rows["label"].map(spelling_key) == rows["answer"].map(spelling_key)
        rows, badness = rows.assign(right=right), np.where(right, -rows["probability"], rows["probability"])
    else:
        rows = rows.assign(error=rows["answer"] - rows["label"])
        badness = rows["error"].abs().to_numpy()
    return rows.drop(columns=["normal", "baseline", "digest"], errors="ignore").iloc[
        np.argsort(-badness, kind="stable")
    ]

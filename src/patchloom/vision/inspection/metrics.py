"""How well a detector tells defects from good photos, and how well its maps point at them."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from PIL import Image

from patchloom.errors import InputError
from patchloom.reading.formats.images import open_image
from patchloom.reading.labelled.photos import Photos
from patchloom.scoring.evaluation import Evaluation, trained_on_note
from patchloom.scoring.metrics import auroc
from patchloom.scoring.operating_point import add_trade_off
from patchloom.scoring.plots import Picture
from patchloom.store.paths import is_path
from patchloom.vision.inspection.inspector import Finding, ImageInspector
from patchloom.vision.patches.scores import enlarged, peak_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BASELINE = "difference from the mean photo"
_MAP_SIDE = 256  # pixel scores are counted at this size, so that every photo weighs the same
_EDGES = np.geomspace(1e-4, 2, 4096)
_SHOWN = 4


class _PixelScores:
    """Keeps histograms, so memory does not grow with the photos."""

    def __init__(self) -> None:
        self.counts, self.hits = np.zeros((2, len(_EDGES) + 1)), list[bool]()

    def add(self, found: Finding, mask: np.ndarray | None) -> None:
        inside = np.zeros((_MAP_SIDE, _MAP_SIDE), bool)
        if mask is not None:
            inside = np.asarray(Image.fromarray(np.float32(mask)).resize(inside.shape, Image.Resampling.BOX)) >= 0.5
            x, y = peak_of(found.grid, mask.shape[::-1])
            down, across = np.ceil(np.divide(mask.shape, found.grid.shape)).astype(int)
            self.hits.append(bool(mask[max(0, y - down) : y + down + 1, max(0, x - across) : x + across + 1].any()))
        logs = np.log(enlarged(found.grid, (_MAP_SIDE, _MAP_SIDE)).clip(_EDGES[0]) / _EDGES[0])
        bins = (logs / np.log(_EDGES[1] / _EDGES[0])).astype(int) + inside * self.counts.shape[1]
        self.counts += np.bincount(bins.ravel(), minlength=self.counts.size).reshape(2, -1)

    def scores(self) -> dict[str, float]:
        if not self.hits:
            return {}
        good, bad = self.counts / self.counts.sum(1, keepdims=True).clip(1)
        auroc = float(bad @ (good.cumsum() - good / 2)) if bad.any() else np.nan
        return {"pixel_auroc": auroc, "peak_on_defect": float(np.mean(self.hits))}


def score_inspection(model: ImageInspector, photos: Photos) -> Evaluation:
    pixels, unread, rows = _PixelScores(), [], []
    has_masks = photos.table["mask"][~photos.table["good"]].notna().any()
    pairs = zip(model.outcomes(photos.items), photos.table["good"], photos.table["mask"], strict=True)
    for row, (outcome, good, mask) in enumerate(pairs):
        try:
            found = model.finding(outcome)
            rows.append((row, found.score, found.baseline, *peak_of(found.grid, found.size)))
            if has_masks and good:
                pixels.add(found, None)
            elif has_masks and not pd.isna(mask) and (marked := _mask(mask, found.size)).any():
                pixels.add(found, marked)
        except InputError as error:
            unread.append(str(error))
    if not rows:
        raise InputError(f"no image could be read: {unread[0]}")
    table = pd.DataFrame(rows, columns=["item", "score", "baseline", "x", "y"])
    table = table.join(photos.table, on="item").assign(alarm=table["score"] > model.threshold_)
    defect, alarm, score = ~table["good"].to_numpy(bool), table["alarm"].to_numpy(), table["score"].to_numpy()
    flagged = table["baseline"] > model.heads["memory.template_threshold"][0]
    baseline = {"missed_faults": (~flagged[defect]).mean(), "false_alarms": flagged[~defect].mean()}
    baseline["auroc"] = auroc(defect, table["baseline"].to_numpy())
    result = Evaluation({"auroc": auroc(defect, score)} | pixels.scores(), BASELINE, baseline, len(table), "images")
    result.unread, result.details = unread, table[["label", "score", "alarm", "good"]]
    result.notes = trained_on_note(int(table["digest"].isin(model.checkpoint.seen).sum()), len(table), "photos")
    result.pictures = [Picture("Scores", partial(_draw_scores, model.threshold_))]
    add_trade_off(result, defect, ~alarm, -score)

    def summary(rows: pd.DataFrame) -> dict[str, float]:
        against_good = pd.concat([rows[~rows["good"]], table[table["good"]]])
        area = auroc(~against_good["good"].to_numpy(bool), against_good["score"].to_numpy())
        return {"count": len(rows), "alarms": rows["alarm"].mean(), "auroc": area}

    for column, name in ("label", "class"), ("group", "group"):
        if table[column].nunique() > 1:
            parts = {key: summary(rows) for key, rows in table.groupby(column)}
            setattr(result, f"per_{name}", pd.DataFrame.from_dict(parts, orient="index").rename_axis(name))
    wrong = np.where(defect, 1, -1) * np.log(model.threshold_ / (score + 1e-9))
    paths = [str(item) if is_path(item := photos.items[row]) else "an array" for row in table["item"]]
    worst = table.assign(path=paths, right=alarm == defect).iloc[np.argsort(-wrong, kind="stable")]
    result.rows = worst[["path", "label", "group", "alarm", "score", "x", "y", "right"]].dropna(axis=1, how="all")
    result.rows = result.rows.reset_index(drop=True)
    shown = {"clearest defects": worst[~worst["good"]][::-1], "faintest defects": worst[~worst["good"]]}
    shown["most unusual good photos"] = worst[worst["good"]]
    gallery = {
        title: [photos.items[row] for row in rows["item"][:_SHOWN]] for title, rows in shown.items() if len(rows)
    }
    result.pictures.append(Picture("Maps", partial(_draw_maps, model, gallery)))
    return result


def _mask(file: Path, size: tuple[int, int]) -> np.ndarray:
    """Masks mark defects with 1 or with 255, and may have soft edges."""
    shades = np.asarray(open_image(file)).max(-1)
    if abs(shades.shape[1] / shades.shape[0] * size[1] / size[0] - 1) > 0.05:
        raise InputError(f"the mask {file} is {shades.shape[1]}×{shades.shape[0]}, but its photo {size[0]}×{size[1]}")
    return shades > (shades.max() / 2 if shades.max() > 32 else 0)


def _draw_scores(threshold: float, figure: "Figure", details: pd.DataFrame) -> None:
    axes, edges = figure.subplots(), np.histogram_bin_edges([*details["score"], threshold], 50).tolist()
    figure.set_size_inches(9, 3.5)
    for good, rows in details.groupby("good"):
        axes.hist(rows["score"], edges, alpha=0.6, color="C0" if good else "C3", label="good" if good else "defect")
    axes.axvline(threshold, color="black", linestyle="--", label="threshold")
    axes.set(xlabel="anomaly score", ylabel="photos")
    axes.legend()


def _draw_maps(model: ImageInspector, gallery: dict[str, list[Any]], figure: "Figure", _: pd.DataFrame) -> None:
    figure.set_size_inches(9, 2.6 * len(gallery))
    for panel, (title, items) in zip(
        figure.subfigures(len(gallery), squeeze=False)[:, 0], gallery.items(), strict=True
    ):
        panel.suptitle(title)
        for axes, item in zip(panel.subplots(1, _SHOWN), [*items, *[None] * _SHOWN], strict=False):
            axes.set_axis_off()
            if item is not None:
                (why := model.explain(item)).overlay.thumbnail((400, 400))
                axes.imshow(why.overlay)
                name = "/".join(Path(item).parts[-2:])[-26:] if is_path(item) else ""
                axes.set_title(f"{name}\n{why.score:.3g}: {'alarm' if why.label else 'passes'}", fontsize=8)

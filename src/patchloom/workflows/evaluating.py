"""`evaluate`: a model's score on data with known answers."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from patchloom.data.labels import label_key, label_runs, one_per_case, spelled_as, spelling_key
from patchloom.data.paths import are_paths
from patchloom.detection.metrics import evaluate_detector
from patchloom.errors import InputError, listed
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.labelled.datasets import as_dataset, read_dataset, read_faults
from patchloom.reading.labelled.photos import Photos, as_photos
from patchloom.reading.options import ReadOptions, as_list
from patchloom.reading.recordings import as_recordings
from patchloom.scoring.evaluation import Evaluation, score_answers
from patchloom.workflows.loading import as_model

if TYPE_CHECKING:
    from patchloom.vision.model import ImageModel


def evaluate(model: Any, data: Any, y: Any = None, groups: Any = None, **options: Any) -> Evaluation:
    """Score a model beside a simple baseline.

    `data` is what `fit` takes. Files are read as the training files were, unless `options` say otherwise. For an
    image model it is a folder per class, a manifest, or images with `y`. For a detector, `y` or a label column marks
    the faults, and `normal` names the labels that are none.
    """
    model = as_model(model)
    if model.kind == "image":
        return _evaluate_images(model, as_photos(data, y, groups, options.get("label"), options.get("group")))
    options = model.reading() | options
    if model.kind == "forecaster":
        if named := {"label", "group"} & set(options):
            raise InputError(f"a forecaster is scored on the series alone, with no {listed(named)}")
        return model.evaluate_from(as_recordings(data, ReadOptions(**options)))
    if model.kind == "detector":
        from_files = y is None and are_paths(data)
        options = {key: value for key, value in model.label_options_.items() if from_files or key == "normal"} | options
        if y is None and isinstance(data, pd.DataFrame) and (label := model.label_options_.get("label")) in data:
            options = {"label": label} | options
        if from_files:  # files with no such column hold normal running, unless the caller named it
            options["labelled"] = options.get("label") != model.label_options_.get("label")
        normal = as_list(options.pop("normal", None)) or None
        return evaluate_detector(model, _with_faults(data, y, groups, options), normal)
    if "normal" in options:
        raise InputError(f"normal is for a detector, but this is a {model.kind}")
    if y is None and (are_paths(data) or isinstance(data, pd.DataFrame)):
        data = read_dataset(data, **model.label_options_ | options)
    reading = {key: value for key, value in options.items() if key not in ("label", "group", "classes", "background")}
    if model.kind == "pretrained":
        return model.reconstruction(as_dataset(data, y, groups, **reading))
    answers, notes = answers_and_notes(model, as_dataset(data, y, groups, **reading))
    return score_windows(model, answers, notes)


def _with_faults(data: Any, y: Any, groups: Any, options: dict[str, Any]) -> Dataset:
    """`y` has a label for each sample of one recording or of each of several, or one for each recording."""
    if isinstance(data, Dataset):
        return as_dataset(data, y, groups)
    if y is None and (are_paths(data) or isinstance(data, pd.DataFrame)):
        return read_faults(data, **options)
    if isinstance(data, pd.DataFrame):  # the labels must be sorted with the rows
        columns = {"label": one_per_case("y", y, len(data))}
        return read_dataset(data.assign(**columns), **options | {"label": "label"})
    recordings = as_recordings(data, ReadOptions(**options))
    if y is None or (len(y) == len(recordings) and np.ndim(next(iter(y))) == 0):
        return Dataset(recordings, y, groups)
    labels = [y] if np.ndim(next(iter(y), 0)) == 0 else list(y)
    if [len(own) for own in labels] != (lengths := [len(recording) for recording in recordings]):
        raise InputError(
            f"y needs a label for each of the {listed(lengths)} samples, but has {listed(map(len, labels))}"
        )
    return Dataset(recordings, [label_runs(pd.Series(own)) for own in labels], groups)


def answers_and_notes(model: Any, data: Dataset, own_split: bool = False) -> tuple[pd.DataFrame, list[str]]:
    """A classifier's or regressor's answers, and what a reader of their score must know.

    `own_split` says that shared recordings were cut apart here, with a gap.
    """
    data.check_labelled()
    answers, seen = model.window_answers(data)
    notes = []
    trained = set(map(spelling_key, model.groups_))
    groups = sorted(label_key(group) for group in answers["group"].dropna().unique() if spelling_key(group) in trained)
    numbered = "group" in model.label_options_ and all(map(str.isdecimal, groups))
    if groups and (seen or not numbered):
        notes.append(f"group {listed(groups)} was seen in training, so this score says little about new ones")
    elif groups:  # a file of other machines often numbers them from 1 again
        notes.append(
            f"the training data also has a group {listed(groups, 5)}; if those are the same machines or people, "
            "this score says little about new ones"
        )
    elif seen and not own_split:
        notes.append(f"{seen:,} of these {len(data.recordings):,} recordings were trained on, so this score flatters")
    if model.kind == "regressor":
        return answers.assign(baseline=model.target_mean_), notes
    answers["truth"] = spelled_as(answers["truth"], model.class_list_)
    if unknown := sorted(set(map(label_key, answers["truth"].unique())) - set(map(label_key, model.classes_))):
        notes.append(f"class {listed(unknown)} was not in the training data, and counts as wrong")
    return answers.assign(baseline=model.class_list_[np.argmax(model.class_counts_)]), notes


def score_windows(model: Any, answers: pd.DataFrame, notes: list[str]) -> Evaluation:
    baseline = "training mean" if model.kind == "regressor" else "commonest class"
    result = score_answers(answers, baseline, "cases" if model.whole_cases_ else "windows")
    if model.kind == "classifier" and len(model.classes_) == 2 and answers["truth"].nunique() == 2:
        second = label_key(model.classes_[1])
        chance = np.where(answers["label"].map(label_key) == second, answers["probability"], 1 - answers["probability"])
        result.scores["auroc"] = float(roc_auc_score(answers["truth"].map(label_key) == second, chance))
        result.baseline["auroc"] = 0.5
    result.notes = list(dict.fromkeys(notes))
    return result


def _evaluate_images(model: "ImageModel", photos: Photos) -> Evaluation:
    model.check_single_label("evaluate")
    indices = {label: model.class_index(label_key(label)) for label in photos.table["label"].unique()}
    truth = pd.Series(model.classes_[photos.table["label"].map(indices)])
    table = model.annotate(photos.items)
    readable = table["error"].isna()
    if not readable.any():
        raise InputError(f"no image could be read: {table['error'].iloc[0]}")
    answers = photos.table.assign(truth=truth, label=table["label"], baseline=truth.mode()[0])
    result = score_answers(answers[readable], "commonest class", "images")
    result.unread = table["error"].dropna().tolist()
    if seen := photos.table["digest"].isin(model.checkpoint.seen).sum():
        result.notes.append(f"{seen:,} of these {len(photos):,} photos were trained on, so this score flatters")
    return result

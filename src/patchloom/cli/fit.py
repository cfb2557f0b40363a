"""`patchloom fit`: from files to a saved model and an honest score."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import patchloom
from patchloom.cli.options import FIRST_READING, LABELLING, Data, ModelOut, pick, shared
from patchloom.cli.terminal import exit_if_unread, print_evaluation, tell
from patchloom.errors import InputError, listed
from patchloom.runtime.workers import is_follower

app = typer.Typer(help="Train a model, score it on data that it did not train on, and save it.", no_args_is_help=True)

_TRAINING = f"refit {FIRST_READING} rpm patch stride tokenizer mix_channels size steps init random_state time_limit"
_RUNNING = "device progress json"
_OF_WINDOWS = (
    "label group window hop classes background test test_groups members normal history align bpfo bpfi bsf ftf"
)
_HOLDOUT = "test test_groups folds refit"


@app.command("classify", help="Label photos, or windows of recordings.")
@app.command("regress", help="Give a number for windows of recordings.")
@shared(_OF_WINDOWS, "image_size", _TRAINING, "precision", _RUNNING, "report")
def fit_windows(
    command: typer.Context,
    data: Data,
    out: ModelOut,
    target: Annotated[
        str, Option(help="To regress a varying label: its value at a window's end, or its mean.")
    ] = "end",
    folds: Annotated[int | None, Option(help="Score by cross-validation.")] = None,
    miss_rate: Annotated[float | None, Option(help="With --normal: the most of the faults that may pass it.")] = None,
    max_tokens: Annotated[int, Option(help="With a token for each event: the most in one window.")] = 512,
    causal: Annotated[bool, Option(help="Answer at every stride of a stream, from cached attention.")] = False,
    backbone: Annotated[str, Option(help="For photos: a hub name, a folder, scratch, or auto (DINOv2).")] = "auto",
    finetune: Annotated[str, Option(help="For photos: head, all, a number of last blocks, or auto.")] = "auto",
    **options: Any,
) -> None:
    from patchloom.reading.labelled.photos import holds_photos

    options, classify = dict(command.params) | options, command.info_name == "classify"
    changed = _changed(command, options)
    if backbone != "auto" or holds_photos(data):
        if not classify:
            raise InputError("these are photos, which can be classified but not regressed")
        return _fit_photos(patchloom.ImageClassifier, data, out, options, changed)
    _refuse(changed & {"backbone", "finetune", "image_size", "precision"}, "photos, but these are recordings")
    _refuse(changed & {"target"} if classify else set(), "fit regress")
    _refuse(set() if classify else changed & {"normal", "miss_rate"}, "fit classify")
    return _fit(patchloom.Classifier if classify else patchloom.Regressor, data, out, options)


@app.command("pretrain", help="Learn from recordings with no labels, as a start for classify or regress --init.")
@shared("window hop group test_groups align", _TRAINING, _RUNNING)
def fit_pretrainer(data: Data, out: ModelOut, **options: Any) -> None:
    _fit(patchloom.Pretrainer, data, out, options)


@app.command("forecast", help="Forecast a series, or many.")
@shared("horizon targets known series context calendar members test", _TRAINING, "precision", _RUNNING, "report")
def fit_forecaster(
    data: Data,
    out: ModelOut,
    backbone: Annotated[str | None, Option(help="A pretrained model to blend in, such as amazon/chronos-2.")] = None,
    validation: Annotated[str, Option(help="The share or length at the end that chooses settings.")] = "auto",
    **options: Any,
) -> None:
    _fit(patchloom.Forecaster, data, out, options | {"backbone": backbone, "validation": validation})


@app.command("detect", help="Learn normal running or good photos, to raise alarms at anything else.")
@shared("normal group test members history align", "image_size", _TRAINING, "precision", _RUNNING, "report")
def fit_detector(
    command: typer.Context,
    data: Data,
    out: ModelOut,
    false_alarms: Annotated[
        str, Option(help="The tolerable rate ('1/day'), or share (0.01) of the time or of good photos.")
    ] = "auto",
    label: Annotated[str | None, Option(help="A column that marks faults. They are scored, never trained on.")] = None,
    backbone: Annotated[str, Option(help="For photos: a hub name, a folder, or auto (DINOv2).")] = "auto",
    bank_size: Annotated[str, Option(help="For photos: how many good patches to keep, or auto.")] = "auto",
    **options: Any,
) -> None:
    from patchloom.reading.labelled.photos import holds_photos

    changed = _changed(command, options := dict(command.params) | options)
    if backbone != "auto" or holds_photos(data):
        return _fit_photos(patchloom.ImageAnomalyDetector, data, out, options, changed)
    _refuse(changed & {"bank_size", "image_size", "precision"}, "photos, but these are recordings")
    return _fit(patchloom.AnomalyDetector, data, out, options)


def _changed(command: typer.Context, options: dict[str, Any]) -> set[str]:
    defaults = {parameter.name: parameter.default for parameter in command.command.params}
    return {name for name, value in options.items() if value != defaults[name]}


def _fit_photos(estimator: type[Any], data: list[str], out: Path, options: dict[str, Any], changed: set[str]) -> None:
    usable = {"data", "out", "label", "group", "normal", "json", "report", *_HOLDOUT.split(), *estimator().get_params()}
    _refuse(changed - usable, "recordings, but these are photos")
    _fit(estimator, data, out, options)


def _fit(estimator: type[Any], data: list[str], out: Path, options: dict[str, Any]) -> None:
    from patchloom.scoring.reports import check_report

    report = None if is_follower() else options.get("report")
    check_report(report)
    model = estimator(**pick(options, *estimator().get_params()))
    if hasattr(model, "normal"):  # a classifier's is one class, and not an option for reading
        model.normal = options.pop("normal")
    result = patchloom.fit_and_score(model, data, out=out, **pick(options, _HOLDOUT, LABELLING, FIRST_READING))
    if is_follower():
        return
    tell(about := result.model.describe())
    which = f"then refitted on {result.refitted_on}" if result.refitted_on else "the very model scored, not refitted"
    print_evaluation(result.evaluation, options["json"], f"Saved {out} ({which})")
    if report is not None:
        result.evaluation.report(report, f"{out.resolve().name}: {about}")
    exit_if_unread(result.evaluation.unread)


def _refuse(names: set[str], what: str) -> None:
    if names:
        raise InputError(f"{listed(sorted('--' + name.replace('_', '-') for name in names))} is for {what}")

"""`patchloom fit`: from files to a saved model and an honest score."""

from functools import partial
from typing import Annotated

import typer
from typer import Option

import patchloom
from patchloom.cli import options
from patchloom.cli.fitting import check_out, fitter_for, run
from patchloom.cli.terminal import tell
from patchloom.errors import InputError, listed

app = typer.Typer(help="Train a model, score it on data that it did not train on, and save it.", no_args_is_help=True)

_LENGTH = "Samples (256), a duration (2.56s), revolutions (0.25rev) or auto."
Test = Annotated[list[str] | None, Option(help="Score on this data instead of a held-out part.")]
Refit = Annotated[
    bool | None,
    Option(help="Train on all the data after scoring. Default: unless a test set is named.", show_default=False),
]
Patch = Annotated[str, Option(help=f"The length of a token. {_LENGTH}")]
Hop = Annotated[str, Option(help="From one window to the next; auto is half a window.")]
Stride = Annotated[str, Option(help="From one patch to the next.")]
Tokenizer = Annotated[
    str, Option(help="auto, linear, conv, values, adaptive or learned. For irregular data: bins or events.")
]
MixChannels = Annotated[bool, Option(help="Let channels meet inside the transformer.")]
History = Annotated[str, Option(help="How far back a token of a causal model attends.")]
Size = Annotated[str, Option(help="auto, tiny, small, medium or large.")]
Steps = Annotated[str, Option(help="Training steps, or auto.")]
Align = Annotated[str, Option(help="For several rates: native keeps each, and resample brings all to the fastest.")]
Init = Annotated[str | None, Option(help="A saved model to go on from.")]
RandomState = Annotated[int, Option(help="The seed.")]
TimeLimit = Annotated[float | None, Option(help="Seconds for all the training together.")]


@app.command("classify", help="Label photos, or windows of recordings.")
@app.command("regress", help="Give a number for windows of recordings.")
def fit_windows(
    command: typer.Context,
    data: options.Data,
    out: options.ModelOut,
    label: options.Label = None,
    group: options.Group = None,
    window: Annotated[str, Option(help=f"What one answer sees. {_LENGTH}")] = "auto",
    hop: Hop = "auto",
    target: Annotated[
        str, Option(help="To regress a label that varies: its value at a window's end, or its mean there.")
    ] = "end",
    classes: options.Classes = None,
    background: options.Background = None,
    test: Test = None,
    test_groups: options.TestGroups = None,
    folds: Annotated[int | None, Option(help="Score by cross-validation.")] = None,
    refit: Refit = None,
    channels: options.Channels = None,
    exclude: options.Exclude = None,
    missing: options.Missing = None,
    time: options.Time = None,
    rate: options.Rate = None,
    dayfirst: options.DayFirst = None,
    variable: options.Variable = None,
    value: options.Value = None,
    rpm: options.Rpm = None,
    patch: Patch = "auto",
    stride: Stride = "auto",
    tokenizer: Tokenizer = "auto",
    mix_channels: MixChannels = True,
    align: Align = "native",
    max_tokens: Annotated[int, Option(help="With a token for each event: the most in one window.")] = 512,
    causal: Annotated[bool, Option(help="Answer at every stride of a stream, from cached attention.")] = False,
    history: History = "auto",
    backbone: Annotated[
        str, Option(help="For photos: a hub name, a folder, scratch, or auto (DINOv2 small).")
    ] = "auto",
    finetune: Annotated[str, Option(help="For photos: head, all, a number of last blocks, or auto.")] = "auto",
    image_size: Annotated[str, Option(help="For photos: a side (224), height x width (224x336) or auto.")] = "auto",
    precision: options.Precision = "auto",
    size: Size = "auto",
    steps: Steps = "auto",
    init: Init = None,
    random_state: RandomState = 0,
    time_limit: TimeLimit = None,
    device: options.Device = "auto",
    progress: options.Progress = None,
    json: options.Json = False,
    report: options.Report = None,
) -> None:
    check_out(out, report)
    from patchloom.reading.labelled.photos import as_photos, holds_photos

    ways = {"test_groups": options.split_list(test_groups), "folds": folds}
    for_photos = {"backbone", "finetune", "image_size", "precision"}
    changed = {
        each.name or "" for each in command.command.params if command.params[each.name or ""] not in (each.default, ())
    }
    if backbone != "auto" or holds_photos(data):
        shared = {
            "data",
            "out",
            "label",
            "group",
            "test",
            "refit",
            "json",
            "report",
            *ways,
            *patchloom.ImageClassifier().get_params(),
        }
        _refuse(changed - shared, "recordings, but these are photos")
        if command.info_name != "classify":
            raise InputError("these are photos, which can be classified but not regressed")
        photos = as_photos(data, label=label, group=group)
        test_photos = as_photos(test, label=label, group=group) if test else None
        tell(f"{len(photos):,} photos in {photos.table['label'].nunique():,} classes")
        photo_fitter = fitter_for(patchloom.ImageClassifier, command.params, test=test_photos, **ways)
        run(photo_fitter, photo_fitter.photos, photos, command.params)
        return
    _refuse(changed & for_photos, "photos, but these are recordings")
    _refuse(changed & {"target"} if command.info_name == "classify" else set(), "fit regress")
    labelling = options.given(label=label, group=group, classes=options.list_or_mapping(classes), background=background)

    def read(paths: list[str]) -> "patchloom.Dataset":
        return patchloom.read_dataset(paths, **labelling, **options.reading(command.params))

    dataset, held_out = read(data), read(test) if test else None
    dataset.check_labelled()
    tell(f"{len(dataset):,} cases in {len(dataset.recordings):,} recordings")
    kind = patchloom.Classifier if command.info_name == "classify" else patchloom.Regressor
    fitter = fitter_for(kind, command.params, test=held_out, **ways)
    run(fitter, fitter.windows, fitter.template.training_data(dataset), command.params)


@app.command("pretrain", help="Learn from recordings with no labels, as a start for classify or regress --init.")
def fit_pretrainer(
    command: typer.Context,
    data: options.Data,
    out: options.ModelOut,
    window: Annotated[str, Option(help=f"What the later model's answers will see. {_LENGTH}")] = "auto",
    hop: Hop = "auto",
    group: options.Group = None,
    test_groups: options.TestGroups = None,
    refit: Refit = None,
    channels: options.Channels = None,
    exclude: options.Exclude = None,
    missing: options.Missing = None,
    time: options.Time = None,
    rate: options.Rate = None,
    dayfirst: options.DayFirst = None,
    variable: options.Variable = None,
    value: options.Value = None,
    rpm: options.Rpm = None,
    patch: Patch = "auto",
    stride: Stride = "auto",
    tokenizer: Tokenizer = "auto",
    mix_channels: MixChannels = True,
    align: Align = "native",
    size: Size = "auto",
    steps: Steps = "auto",
    init: Init = None,
    random_state: RandomState = 0,
    time_limit: TimeLimit = None,
    device: options.Device = "auto",
    progress: options.Progress = None,
    json: options.Json = False,
) -> None:
    check_out(out, None)
    from patchloom.reading.labelled.datasets import read_faults

    dataset = read_faults(data, None, group, **options.reading(command.params))
    fitter = fitter_for(patchloom.Pretrainer, command.params, test_groups=options.split_list(test_groups))
    run(fitter, fitter.pretraining, dataset, command.params)


@app.command("forecast", help="Forecast a series, or many.")
def fit_forecaster(
    command: typer.Context,
    data: options.Data,
    out: options.ModelOut,
    horizon: Annotated[str, Option(help=f"How far ahead. {_LENGTH}")] = "auto",
    targets: options.Targets = None,
    known: options.Known = None,
    calendar: options.Calendar = False,
    series: options.Series = None,
    context: Annotated[str, Option(help="How much of the past a forecast sees.")] = "auto",
    validation: Annotated[str, Option(help="The share or length at the end that chooses settings.")] = "0.15",
    test: Test = None,
    refit: Refit = None,
    channels: options.Channels = None,
    exclude: options.Exclude = None,
    missing: options.Missing = None,
    time: options.Time = None,
    rate: options.Rate = None,
    dayfirst: options.DayFirst = None,
    variable: options.Variable = None,
    value: options.Value = None,
    rpm: options.Rpm = None,
    patch: Patch = "auto",
    stride: Stride = "auto",
    tokenizer: Tokenizer = "auto",
    mix_channels: MixChannels = False,
    size: Size = "auto",
    steps: Steps = "auto",
    init: Init = None,
    random_state: RandomState = 0,
    time_limit: TimeLimit = None,
    device: options.Device = "auto",
    progress: options.Progress = None,
    json: options.Json = False,
    report: options.Report = None,
) -> None:
    check_out(out, report)
    arguments = command.params | {name: options.split_list(command.params[name]) for name in ("targets", "known")}
    model, reading = fitter_for(patchloom.Forecaster, arguments).template, options.reading(arguments)
    recordings, held_out = model.history_in(data, **reading), model.history_in(test, **reading) if test else None
    fitter = fitter_for(patchloom.Forecaster, arguments, test=held_out)
    run(fitter, fitter.forecasts, recordings, command.params)


@app.command("detect", help="Learn normal running, to raise alarms at anything else.")
def fit_detector(
    command: typer.Context,
    data: options.Data,
    out: options.ModelOut,
    false_alarms: Annotated[str, Option(help="The tolerable rate ('1/day') or share of the time (0.01).")] = "auto",
    label: Annotated[str | None, Option(help="A column that marks faults. They are scored, never trained on.")] = None,
    normal: options.Normal = None,
    group: options.Group = None,
    test: Test = None,
    refit: Refit = None,
    channels: options.Channels = None,
    exclude: options.Exclude = None,
    missing: options.Missing = None,
    time: options.Time = None,
    rate: options.Rate = None,
    dayfirst: options.DayFirst = None,
    variable: options.Variable = None,
    value: options.Value = None,
    rpm: options.Rpm = None,
    history: History = "auto",
    patch: Patch = "auto",
    stride: Stride = "auto",
    tokenizer: Tokenizer = "auto",
    mix_channels: MixChannels = False,
    align: Align = "native",
    size: Size = "auto",
    steps: Steps = "auto",
    init: Init = None,
    random_state: RandomState = 0,
    time_limit: TimeLimit = None,
    device: options.Device = "auto",
    progress: options.Progress = None,
    json: options.Json = False,
    report: options.Report = None,
) -> None:
    check_out(out, report)
    from patchloom.reading.labelled.datasets import read_faults

    reading = options.reading(command.params)
    dataset = read_faults(data, label, group, labelled=not test, **reading)
    held_out = read_faults(test, label, group, **reading) if test else None
    fitter = fitter_for(patchloom.AnomalyDetector, command.params, test=held_out)
    run(fitter, partial(fitter.detections, normal=options.split_list(normal)), dataset, command.params)


def _refuse(names: set[str], what: str) -> None:
    if names:
        raise InputError(f"{listed(sorted('--' + name.replace('_', '-') for name in names))} is for {what}")

"""Options that several commands share. They carry the Python names."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from patchloom.data.shaft import FAULTS

Model = Annotated[
    str, Argument(help="A model folder, an .onnx file, a checkpoint folder or a hub name.", show_default=False)
]
Data = Annotated[list[str], Argument(help="Files, folders or globs.", show_default=False)]
ModelOut = Annotated[Path, Option(help="The model folder to write.", show_default=False)]
LENGTH = "Samples (256), a duration (2.56s), revolutions (0.25rev) or auto."

# name: type, default, help, and any flags that are not the usual ones
_SHARED: dict[str, tuple[Any, ...]] = {
    "out": (Path, None, "A .csv, .parquet or .jsonl file. Default: CSV on standard output."),
    "json": (bool, False, "Print the score as JSON.", "--json"),
    "report": (Path, None, "Also write the score, with a picture, as this HTML file."),
    "device": (str, "auto", "auto (a GPU when there is one), cpu or cuda."),
    "precision": (str, "auto", "For pretrained networks: auto (16 or 8 bits where that is faster) or float32."),
    "progress": (bool, None, "Show progress bars. Default: on a terminal."),
    "dask": (str, None, "Share the work among the workers of the Dask scheduler at this address."),
    "mqtt": (str, None, "Listen to this URL: mqtt://[user[:pass]@]host[:port]/topic."),
    "publish": (str, None, "Also send each row to this topic of that broker."),
    "state": (Path, None, "Go on from this file, and keep it up to date."),
    "silence": (str, "auto", "Report a source that sends nothing usable for this long ('30s')."),
    "join": (bool, False, "The files are the sensors of one recording.", "--join"),
    "label": (str, None, "The column of labels."),
    "group": (str, None, "The column that names the machine or person. A group is never on both sides of a split."),
    "machine": (str, None, "For a fleet's detector: the machine that this data is of, if it does not say."),
    "classes": (str, None, "Labels to keep: 'walk,run'. 'walk=move,run=move' merges."),
    "background": (str, None, "A class for unlabelled time."),
    "normal": (str, None, "The labels that are not faults. A detector's default: 0, normal, ok, healthy."),
    "test": (list[str], None, "Score on this data instead of a held-out part."),
    "test_groups": (str, None, "Score on these groups: '2,4'."),
    "refit": (bool, None, "Train on all the data after scoring. Default: unless a test set is named."),
    "channels": (str, None, "Columns to use, by name or glob: 'acc*,rpm'. 'DE=*_DE_time' renames."),
    "exclude": (str, None, "Columns to leave out, by name or glob."),
    "missing": (str, None, "Values that mean no reading: '-1,ERR'. '' keeps -9999 and the like."),
    "time": (str, None, "The time column."),
    "rate": (float, None, "Samples a second, where the data does not say."),
    "dayfirst": (bool, None, "How to read 01/02/2024.", "--dayfirst/--monthfirst"),
    "variable": (str, None, "In a long table: the column that names each reading."),
    "value": (str, None, "In a long table: the column that holds each reading."),
    "rpm": (str, None, "Shaft speed. To inspect, classify or regress, it may be the name of a speed channel."),
    **{
        name: (float, None, f"The fault frequency of the {part}, over the shaft speed.")
        for name, part in FAULTS.items()
    },
    "window": (str, "auto", f"What one answer sees. {LENGTH}"),
    "hop": (str, "auto", "From one window to the next; auto is half a window."),
    "horizon": (str, "auto", "How far ahead to forecast: samples (24), a duration (2d, 6mo, 1y) or auto."),
    "context": (str, "auto", "How much of the past a forecast sees."),
    "targets": (str, None, "The channels to forecast; the others are then covariates. Default: all."),
    "known": (str, None, "Covariates whose coming values are known: 'price,holiday'."),
    "series": (str, None, "In a table of many series: the column that says which a row belongs to."),
    "calendar": (bool, None, "Also use the hour, weekday and season.", "--calendar"),
    "members": (str, "auto", "The methods to blend, such as 'transformer,ridge', or auto."),
    "history": (str, "auto", "How far back a token of a causal model attends."),
    "align": (str, "native", "For several rates: native keeps each, and resample brings all to the fastest."),
    "patch": (str, "auto", f"The length of a token. {LENGTH}"),
    "stride": (str, "auto", "From one patch to the next."),
    "tokenizer": (str, "auto", "auto, linear, conv, values, adaptive or learned. For irregular data: bins or events."),
    "mix_channels": (
        bool,
        None,
        "Let channels meet inside the transformer. Default: on, but off to forecast or detect.",
    ),
    "image_size": (str, "auto", "For photos: a side (224), height x width (224x336) or auto."),
    "size": (str, "auto", "auto, tiny, small, medium or large."),
    "steps": (str, "auto", "Training steps, or auto."),
    "init": (str, None, "A saved model to go on from."),
    "random_state": (int, 0, "The seed."),
    "time_limit": (float, None, "Seconds for all the training together."),
}
READING = "channels missing time rate dayfirst"  # a fitted model remembers the other ones
FIRST_READING = f"{READING} exclude variable value"
SHAFT = "rpm bpfo bpfi bsf ftf"
MACHINE = f"{SHAFT} machine"  # what a fitted model may be told about the machine at hand
PRETRAINED = "horizon context targets known series calendar"  # a fitted forecaster remembers them
LABELLING = "label group classes background normal"
_LISTS = ("exclude", "missing", "normal", "test_groups", "targets", "known", "members", "quantiles")


def shared(first: str, *last: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add options, named with spaces between, to a command that takes them as `**options`.

    In its help, those of `first` come before the command's own optional ones, and those of `last` after them.
    """

    def parameters(names: str) -> Iterator[Parameter]:
        for name in names.split():
            kind, default, text, *flags = _SHARED[name]
            annotation: Any = Annotated[kind | None, Option(*flags, help=text, show_default=default is not None)]
            yield Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=annotation)

    def add(command: Any) -> Callable[..., None]:
        *declared, _ = signature(command).parameters.values()
        merged = [*parameters(first), *declared, *parameters(" ".join(last))]
        command.__signature__ = Signature(sorted(merged, key=lambda each: each.default is not Parameter.empty))
        return command

    return add


def pick(options: dict[str, Any], *names: str) -> dict[str, Any]:
    """Those of the named options that were given, with lists and mappings in their Python form."""
    picked = {name: options[name] for name in " ".join(names).split() if options.get(name) is not None}
    picked |= {name: split_list(picked[name]) for name in _LISTS if name in picked}
    with suppress(KeyError, ValueError):
        picked["rpm"] = float(picked["rpm"])
    return picked | {name: _list_or_mapping(picked[name]) for name in ("channels", "classes") if name in picked}


def load_model(model: str, options: dict[str, Any], role: str = "fitted") -> Any:
    from patchloom.models.loading import open_as

    given = {name: value for name, value in pick(options, PRETRAINED).items() if value != "auto"}
    return open_as(role, model, **pick(options, "precision device"), **given)


def split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _list_or_mapping(text: str) -> list[str] | dict[str, str]:
    """The text "a,b" is a list, and "a=x,b" is {"a": "x", "b": "b"}."""
    if not any("=" in item for item in split_list(text)):
        return split_list(text)
    return {key.strip(): (value or key).strip() for key, _, value in (item.partition("=") for item in split_list(text))}

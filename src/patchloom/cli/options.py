"""Options that several commands share. They carry the Python names."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Model = Annotated[str, Argument(help="A model folder, a checkpoint folder or a hub name.", show_default=False)]
Data = Annotated[list[str], Argument(help="Files, folders or globs.", show_default=False)]
Out = Annotated[Path | None, Option(help="A .csv, .parquet or .jsonl file. Default: CSV on standard output.")]
ModelOut = Annotated[Path, Option(help="The model folder to write.", show_default=False)]
Json = Annotated[bool, Option("--json", help="Print the score as JSON.")]
Report = Annotated[Path | None, Option(help="Also write the score, with a picture, as this HTML file.")]
Device = Annotated[str, Option(help="auto (a GPU when there is one), cpu or cuda.")]
Precision = Annotated[str, Option(help="For images: auto (16-bit where the processor has it) or float32.")]
Progress = Annotated[bool | None, Option(help="Show progress bars. Default: on a terminal.", show_default=False)]

Label = Annotated[str | None, Option(help="The column of labels.")]
Group = Annotated[str | None, Option(help="The column that names the machine or person; never split across.")]
Classes = Annotated[str | None, Option(help="Labels to keep: 'walk,run'. 'walk=move,run=move' merges.")]
Background = Annotated[str | None, Option(help="A class for unlabelled time.")]
TestGroups = Annotated[str | None, Option(help="Score on these groups: '2,4'.")]
Normal = Annotated[
    str | None, Option(help="For a detector: the labels that are no fault. Default: 0, normal, ok, healthy.")
]
Channels = Annotated[str | None, Option(help="Columns to use, by name or glob: 'acc*,rpm'. 'DE=*_DE_time' renames.")]
Exclude = Annotated[str | None, Option(help="Columns to leave out, by name or glob.")]
Missing = Annotated[str | None, Option(help="Values that mean no reading: '-1,ERR'. '' keeps -9999 and the like.")]
Time = Annotated[str | None, Option(help="The time column.")]
Rate = Annotated[float | None, Option(help="Samples a second, where the data does not say.")]
DayFirst = Annotated[bool | None, Option("--dayfirst/--monthfirst", help="How to read 01/02/2024.", show_default=False)]
Variable = Annotated[str | None, Option(help="In a long table: the column that names each reading.")]
Value = Annotated[str | None, Option(help="In a long table: the column that holds each reading.")]
Rpm = Annotated[float | None, Option(help="Shaft speed, for lengths in revolutions.")]
Targets = Annotated[str | None, Option(help="The channels to forecast; the others are then covariates. Default: all.")]
Known = Annotated[str | None, Option(help="Covariates whose coming values are known: 'price,holiday'.")]
Calendar = Annotated[bool, Option("--calendar", help="Also learn from the hour, the weekday and the season.")]
Series = Annotated[str | None, Option(help="In a table of many series: the column that says which a row is of.")]
Dask = Annotated[str | None, Option(help="Share the work among the workers of the Dask scheduler at this address.")]
Join = Annotated[bool, Option("--join", help="The files are the sensors of one recording.")]
Per = Annotated[str, Option(help="A row per 'window' or 'case'; for a detector, per 'event' or 'step'.")]


def split_list(text: str | None) -> list[str] | None:
    return None if text is None else [item.strip() for item in text.split(",") if item.strip()]


def list_or_mapping(text: str | None) -> list[str] | dict[str, str] | None:
    """ "a,b" as a list; "a=x,b" as {"a": "x", "b": "b"}."""
    items = split_list(text)
    if items is None or not any("=" in item for item in items):
        return items
    return {key.strip(): (value or key).strip() for key, _, value in (item.partition("=") for item in items)}


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def reading(arguments: dict[str, Any]) -> dict[str, Any]:
    """The readers' options among a command's arguments."""
    return given(
        channels=list_or_mapping(arguments.get("channels")),
        exclude=split_list(arguments.get("exclude")),
        missing=split_list(arguments.get("missing")),
        **{name: arguments.get(name) for name in ("time", "rate", "dayfirst", "variable", "value")},
    )


def files_for(model: Any, paths: list[str]) -> list[Path]:
    """The photos or the recordings among files, folders and globs, as the model takes."""
    from patchloom.data.paths import IMAGE_SUFFIXES, find_files

    if model.kind == "image":
        return find_files(paths, IMAGE_SUFFIXES)
    from patchloom.reading.files import find_recordings  # with pandas, which photos do without

    return find_recordings(paths)

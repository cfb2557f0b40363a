"""`patchloom predict` and `patchloom embed`: run a model over files and write its rows."""

from pathlib import Path
from typing import Annotated, Any

import typer

import patchloom
from patchloom.cli import options, photos
from patchloom.cli.output import check_output, write_table
from patchloom.errors import InputError, check_choice, listed


def predict(
    command: typer.Context,
    model: options.Model,
    data: options.Data,
    out: options.Out = None,
    per: options.Per = "auto",
    top_k: Annotated[int, typer.Option(help="For photos: this many labels, in further columns.")] = 1,
    resume: Annotated[
        bool, typer.Option("--resume", help="For photos: go on where a run with this --out stopped.")
    ] = False,
    join: options.Join = False,
    channels: options.Channels = None,
    missing: options.Missing = None,
    time: options.Time = None,
    rate: options.Rate = None,
    dayfirst: options.DayFirst = None,
    precision: options.Precision = "auto",
    device: options.Device = "auto",
    progress: options.Progress = None,
) -> None:
    """Label photos, label, measure or watch recordings, or forecast past the end of a series."""
    _answer(command.params, embed=command.info_name == "embed")


def _answer(arguments: dict[str, Any], embed: bool) -> None:
    from patchloom.data.readers.paths import IMAGE_SUFFIXES, TABLE_SUFFIXES, find_files

    out = arguments["out"] and Path(arguments["out"])
    check_output(out, arguments["data"])
    model = patchloom.load(arguments["model"], precision=arguments["precision"], device=arguments["device"])
    units = ("step", "event") if model.kind == "detector" else ("window", "case")
    check_choice("--per", arguments["per"], ("auto", *units))
    files = find_files(arguments["data"], IMAGE_SUFFIXES if model.kind == "image" else TABLE_SUFFIXES)
    check_output(out, files)
    reading = options.reading(arguments)
    if model.kind == "image":
        if reading or arguments["join"]:
            raise InputError(f"--{listed(reading or ['join'])} is for recordings, but this is an image model")
        model.progress = arguments["progress"]
        photos.answer(model, sorted(files, key=str), out, embed, arguments["top_k"], arguments["resume"])
    elif arguments["resume"] or arguments["top_k"] != 1:
        raise InputError(f"--resume and --top-k are for image models, but this is a {model.kind}")
    else:
        write_table(_sensors(model, files, out, arguments, model.reading() | reading, embed), out, model.identity())


def _sensors(
    model: Any, files: list[Path], out: Path | None, arguments: dict[str, Any], reading: dict[str, Any], embed: bool
) -> Any:
    import pandas as pd

    from patchloom.data.readers.options import ReadOptions
    from patchloom.data.readers.recordings import as_recordings, read_joined

    joined = [read_joined(files, ReadOptions(**reading), arguments["data"][0])] if arguments["join"] else None
    if embed and model.kind in ("forecaster", "detector"):
        raise InputError(f"a {model.kind} has no embedding; embed with a classifier, a regressor or an image model")

    def with_paths(tables: list[Any], recordings: list[Any]) -> Any:
        sources = [recording.source for recording in recordings]
        return pd.concat(tables, keys=sources, names=["path", None]).reset_index("path")

    if model.kind == "forecaster":
        recordings = joined or as_recordings(files, ReadOptions(**reading))
        tables = [model.predict(recording) for recording in recordings]
        tables = [table.rename_axis(table.index.name or "time").reset_index(allow_duplicates=True) for table in tables]
        return tables[0] if len(tables) == 1 else with_paths(tables, recordings)

    data = patchloom.Dataset(joined) if joined else model.cases(files, **reading)
    check_output(out, [recording.source for recording in data.recordings])  # the files that a manifest names
    if model.kind == "detector":
        answer = model.annotate if arguments["per"] == "step" else model.alarms
        return with_paths([answer(recording) for recording in data.recordings], data.recordings)
    per_case = data.listed or (model.whole_cases_ and max(map(len, data.recordings)) <= 2 * model.window_)
    return model.table(data, arguments["per"] == "window" or (arguments["per"] == "auto" and not per_case), embed)

"""`patchloom predict` and `patchloom embed`: run a model over files and write its rows."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import typer

import patchloom
from patchloom.cli import options, photos
from patchloom.cli.output import check_output, write_tables
from patchloom.errors import InputError, check_choice, listed


def predict(
    command: typer.Context,
    model: options.Model,
    data: options.Data,
    out: options.Out = None,
    per: options.Per = "auto",
    top_k: Annotated[int, typer.Option(help="For photos: this many labels, in further columns.")] = 1,
    quantiles: Annotated[
        str | None, typer.Option(help="For a forecaster: these levels, such as '0.1,0.5,0.9'.")
    ] = None,
    future: Annotated[
        str | None, typer.Option(help="For a forecaster: a table with the coming values of its known covariates.")
    ] = None,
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
    from patchloom.data.readers.paths import IMAGE_SUFFIXES, find_files

    out = arguments["out"] and Path(arguments["out"])
    check_output(out, [*arguments["data"], *filter(None, [arguments["future"]])])
    model = patchloom.load(arguments["model"], precision=arguments["precision"], device=arguments["device"])
    if (asked := [name for name in ("quantiles", "future") if arguments[name]]) and model.kind != "forecaster":
        raise InputError(f"--{asked[0]} is for a forecaster")
    units = ("step", "event") if model.kind == "detector" else ("window", "case")
    check_choice("--per", arguments["per"], ("auto", *units))
    if model.kind == "image":
        files = find_files(arguments["data"], IMAGE_SUFFIXES)
    else:
        from patchloom.data.readers.files import find_recordings

        files = find_recordings(arguments["data"])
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
        write_tables(_sensors(model, files, out, arguments, model.reading() | reading, embed), out, model.identity())


def _sensors(
    model: Any, files: list[Path], out: Path | None, arguments: dict[str, Any], reading: dict[str, Any], embed: bool
) -> Iterator[Any]:
    """Tables of rows, in the order of the files."""
    from patchloom.data.readers.options import ReadOptions
    from patchloom.data.readers.pieces import is_large
    from patchloom.data.readers.recordings import as_recordings, last_piece, read_joined
    from patchloom.tasks.forecasts import as_levels, tabulate

    if embed and model.kind in ("forecaster", "detector"):
        raise InputError(f"a {model.kind} has no embedding; embed with a classifier, a regressor or an image model")
    per, settings = arguments["per"], ReadOptions(**reading)
    joined = [read_joined(files, settings, arguments["data"][0])] if arguments["join"] else None

    def named(table: Any, source: object) -> Any:
        table.insert(0, "path", str(source), allow_duplicates=True)
        return table

    if model.kind == "forecaster":
        levels = arguments["quantiles"] and as_levels(options.split_list(arguments["quantiles"]))
        for file in files[:1] if joined else files:
            if joined or model.series is not None:
                recordings, before = joined or as_recordings(file, settings), 0.0
            else:
                recording, before = last_piece(file, settings)
                recordings = [recording]
            table = tabulate(model, recordings, arguments["future"], levels)
            table = table.set_axis(table.index + before) if before else table
            table = table.rename_axis([name or "time" for name in table.index.names]).reset_index(allow_duplicates=True)
            yield table if joined or len(files) == 1 else named(table, file)
        return

    for large, run in groupby(files, lambda file: not joined and is_large(file) and not model.schema_.coding):
        some = list(run)
        if large and (embed or per == "case"):
            raise InputError(f"{some[0]} is too large to hold, so it is answered window by window, with no embedding")
        if large:
            for file in some:
                by_event = model.kind == "detector" and per != "step"
                tables = [model.alarms(file, **reading)] if by_event else model.rows_in_pieces(file, **reading)
                yield from (named(table, file) for table in tables)
            continue
        data = patchloom.Dataset(joined) if joined else model.cases(some, **reading)
        check_output(out, [recording.source for recording in data.recordings])  # the files that a manifest names
        if model.kind == "detector":
            answer = model.annotate if per == "step" else model.alarms
            yield from (named(answer(recording), recording.source) for recording in data.recordings)
        else:
            short = bool(model.schema_.coding) or max(map(len, data.recordings)) <= 2 * model.window_
            per_case = (data.listed or (model.whole_cases_ and short)) and not any(map(is_large, files))
            yield model.table(data, per == "window" or (per == "auto" and not per_case), embed)

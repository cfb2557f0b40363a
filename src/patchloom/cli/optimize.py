"""`patchloom optimize`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import patchloom
from patchloom.cli.options import Data, Model, ModelOut, shared
from patchloom.cli.terminal import exit_if_unread, tell
from patchloom.errors import InputError
from patchloom.scoring.tables import printable


@shared("", "progress json")
def optimize(
    model: Model,
    photos: Data,
    out: ModelOut,
    agreement: Annotated[float, Option(help="The share of labels to keep; with no head, the mean cosine.")] = 0.97,
    time_limit: Annotated[float, Option(help="Seconds.")] = 300,
    **options: Any,
) -> None:
    """Make the fastest image model that keeps its answers on photos like these."""
    from patchloom.store.folder import check_destination
    from patchloom.store.paths import IMAGE_SUFFIXES, find_files

    check_destination(out)
    if out.exists() and Path(model).exists() and out.samefile(model):
        raise InputError(f"--out {out} is the model itself, whose exact weights would be lost; choose another folder")
    files = find_files(photos, IMAGE_SUFFIXES)
    result = patchloom.optimize(model, files, agreement, time_limit=time_limit, progress=options["progress"])
    result.model.save(out)
    print(json.dumps(result.to_dict()) if options["json"] else printable(str(result)))
    tell(f"Saved {out}")
    exit_if_unread(result.unread)

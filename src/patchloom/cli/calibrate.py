"""`patchloom calibrate`."""

from typing import Annotated, Any

from typer import Option

import patchloom
from patchloom.cli.options import READING, Data, Model, ModelOut, pick, shared
from patchloom.cli.terminal import tell
from patchloom.errors import InputError


@shared("", READING, "device")
def calibrate(
    model: Model,
    data: Data,
    out: ModelOut,
    group: Annotated[str | None, Option(help="The column that names the machine. Each gets its own normal.")] = None,
    false_alarms: Annotated[str | None, Option(help="A new tolerable rate ('1/day') or share (0.01).")] = None,
    **options: Any,
) -> None:
    """Give a detector the normal running of other machines, without training."""
    from patchloom.store.folder import check_destination

    check_destination(out)
    detector = patchloom.load(model, device=options["device"])
    if not hasattr(detector, "calibrate"):
        raise InputError(f"{model} is a {detector.kind} model; only a detector is calibrated")
    detector.false_alarms = false_alarms or detector.false_alarms
    detector.calibrate(data, group, **pick(options, READING)).save(out)
    tell(f"{detector.describe()}\nSaved {out}")

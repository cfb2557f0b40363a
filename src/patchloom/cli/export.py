"""`patchloom export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import patchloom
from patchloom.cli.options import Model
from patchloom.cli.terminal import tell


def export(model: Model, out: Annotated[Path, Option(help="The .onnx file.", show_default=False)]) -> None:
    """Write a model as ONNX, for any batch size."""
    difference = patchloom.export(model, out)
    tell(f"Saved {out}. At batch sizes 1 and 3, ONNX Runtime differs by at most {difference:.1g} of an output's range")

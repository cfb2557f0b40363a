"""The `patchloom` command. Each module parses, calls the library and prints; heavy imports wait until then."""

import atexit
import gc
import io
import logging
import os
import signal
import sys

import typer

from patchloom import __version__
from patchloom.cli import (
    calibrate,
    demo,
    evaluate,
    explain,
    export,
    fit,
    inspect,
    optimize,
    predict,
    serve,
    similar,
    stream,
    sweep,
)
from patchloom.cli.terminal import NoteHandler, tell
from patchloom.errors import InputError
from patchloom.feedback import logger

app = typer.Typer(
    help="Patch transformers for sensor streams and images.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)
app.command()(inspect.inspect)
app.add_typer(fit.app, name="fit")
app.command()(predict.predict)
app.command()(evaluate.evaluate)
app.command()(calibrate.calibrate)
app.command("embed", help="Write a vector for each photo, case or window.")(predict.predict)
for command in similar.similar, explain.explain, stream.stream, serve.serve, sweep.sweep:
    app.command()(command)
for command in optimize.optimize, export.export:
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"patchloom {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_print_version, is_eager=True, help="Print the version."),
) -> None:
    pass


def main() -> None:
    """Exit status: 0 done, 1 done except for inputs that it names, 2 refused, 130 interrupted."""
    gc.set_threshold(100_000)  # the default would go through the libraries' many objects again and again
    atexit.register(gc.freeze)  # and once more on the way out
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label need not fit the terminal's encoding
    logger.addHandler(NoteHandler())
    logger.setLevel(logging.INFO)
    try:
        app(prog_name="patchloom")
    except (InputError, OSError, MemoryError) as error:
        tell(f"error: {error or 'out of memory'}")
        sys.exit(2)
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # torch's, which need not be imported to know it
            raise
        tell("error: the GPU is out of memory; free it, use a smaller --size or window, or give --device cpu")
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        try:
            sys.stdout.flush()
        except OSError:  # a closed pipe: Python must not try again as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

"""`patchloom stream`: a sensor model on standard input or on an MQTT topic."""

import signal
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from patchloom.cli.options import MACHINE, READING, Model, load_model, pick, shared
from patchloom.cli.terminal import tell
from patchloom.errors import InputError
from patchloom.scoring.tables import write_json_lines


@shared("", "horizon context targets", READING, MACHINE, "precision device")
def stream(
    model: Model,
    mqtt: Annotated[str | None, Option(help="Listen to mqtt://[user[:pass]@]host[:port]/topic.", metavar="URL")] = None,
    state: Annotated[Path | None, Option(help="Go on from this file, and keep it up to date.")] = None,
    silence: Annotated[str, Option(help="Report a source that sends nothing usable for this long ('30s').")] = "auto",
    hop: Annotated[str | None, Option(help="For a forecaster: from one forecast to the next. Default: 1.")] = None,
    **options: Any,
) -> None:
    """Run a sensor model live: CSV or JSON Lines in, JSON Lines out."""
    from patchloom.data.lengths import duration_seconds
    from patchloom.models.loading import job_of
    from patchloom.store.atomic import check_writable
    from patchloom.store.state import owning
    from patchloom.streaming.mqtt import Subscription
    from patchloom.streaming.pipe import Pipe
    from patchloom.streaming.service import Service

    patience = None if silence == "auto" else duration_seconds(silence) or duration_seconds(f"{silence}s")
    if silence != "auto" and not patience:
        raise InputError(f"--silence is {silence!r}; give a duration such as 30s")
    if state is not None:
        check_writable(state)
    job = job_of(load_model(model, options))
    opener = partial(job.configured(pick(options, MACHINE)).open_stream, hop, from_text=True, **pick(options, READING))
    period = 1 / (options["rate"] or getattr(job.model, "rate_", None) or 1)
    with nullcontext() if state is None else owning(state):
        service = Service(opener, state, patience or max(10, 5 * period))
        identity = service.identity if state else None
        source = Pipe(sys.stdin.fileno()) if mqtt is None else Subscription(mqtt, identity, service.session)
        with _deferred_signals() as stops:
            try:
                service.run(source, lambda rows: write_json_lines(rows, sys.stdout), stops)
            except BrokenPipeError:  # whoever was reading has seen enough
                return
    if trouble := service.counts + Counter(getattr(source, "tally", {})):
        tell("in all: " + ", ".join(f"{count:,} {kind}" for kind, count in trouble.items()))
    if stops:
        raise typer.Exit(130)


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM wait for the step under way, so the state matches the rows written. A second one does not."""
    stops: list[int] = []

    def on_signal(number: int, frame: Any) -> None:
        if stops:
            raise KeyboardInterrupt
        stops.append(number)

    before = {number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stops
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

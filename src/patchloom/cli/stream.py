"""`patchloom stream`: a sensor model on standard input or on an MQTT topic."""

import signal
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from patchloom.cli.options import MACHINE, READING, Model, load_model, pick, shared
from patchloom.cli.terminal import tell
from patchloom.errors import InputError
from patchloom.scoring.tables import json_lines, write_json_lines

if TYPE_CHECKING:
    import pandas as pd

    from patchloom.streaming.mqtt import Publisher

Group = Annotated[str | None, Option(help="The column that names the machine. Each one is a stream of its own.")]
Hop = Annotated[str | None, Option(help="For a forecaster: from one forecast to the next. Default: 1.")]


@shared("mqtt publish state silence", "horizon context targets", READING, MACHINE, "precision device")
def stream(model: Model, group: Group = None, hop: Hop = None, **options: Any) -> None:
    """Run a sensor model live: CSV or JSON Lines in, JSON Lines out."""
    from patchloom.models.loading import job_of
    from patchloom.streaming.mqtt import Subscription
    from patchloom.streaming.pipe import Pipe
    from patchloom.streaming.service import Service

    mqtt, state, job = options["mqtt"], options["state"], job_of(load_model(model, options))
    job = job.configured(pick(options, MACHINE))
    if getattr(job.model, "machines_", None):  # a fleet's rows name their machine as its training data did
        group = group or job.model.predictor_.state.labelling.get("group", "group")
    fleet = job.open_fleet(hop, group, **pick(options, READING))
    with running_live(options) as publisher:
        service = Service(fleet, state, silence_of(options, job.model))
        identity = service.state.identity if state else None
        source = Pipe(sys.stdin.fileno()) if mqtt is None else Subscription(mqtt, identity, service.state.session)

        def write(rows: "pd.DataFrame") -> None:
            if publisher is not None:
                publisher.send(json_lines(rows))
            write_json_lines(rows, sys.stdout)

        if publisher is not None:
            service.state.before_saving = publisher.wait
        with _deferred_signals() as stops:
            try:
                service.run(source, write, stops)
            except BrokenPipeError:  # whoever was reading has seen enough
                return
    if trouble := fleet.counts + Counter(getattr(source, "tally", {})):
        tell("in all: " + ", ".join(f"{count:,} {kind}" for kind, count in trouble.items()))
    if stops:
        raise typer.Exit(130)
    if fleet.tally["unusable"] and mqtt is None:  # done, except for some machines
        raise typer.Exit(1)


def silence_of(options: dict[str, Any], model: Any) -> float:
    """In seconds."""
    from patchloom.data.lengths import duration_seconds

    if (silence := options["silence"]) == "auto":
        return max(10, 5 / (options["rate"] or getattr(model, "rate_", None) or 1))
    if not (seconds := duration_seconds(silence) or duration_seconds(f"{silence}s")):
        raise InputError(f"--silence is {silence!r}; give a duration such as 30s")
    return seconds


@contextmanager
def running_live(options: dict[str, Any]) -> Iterator["Publisher | None"]:
    """Own the state file, and connect the publisher if one is asked for."""
    from patchloom.store.atomic import check_writable
    from patchloom.store.state import owning
    from patchloom.streaming.mqtt import Publisher

    if options["publish"] is not None and options["mqtt"] is None:
        raise InputError("--publish sends to the broker of --mqtt; give that too")
    with ExitStack() as stack:
        if options["state"] is not None:
            check_writable(options["state"])
            stack.enter_context(owning(options["state"]))
        if options["publish"] is None:
            yield None
        else:
            yield stack.enter_context(closing(Publisher(options["mqtt"], options["publish"])))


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

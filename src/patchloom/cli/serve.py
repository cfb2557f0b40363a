"""`patchloom serve`: a model behind HTTP, for files and for a fleet's streams."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from patchloom.cli.options import MACHINE, PRETRAINED, READING, Model, load_model, pick, shared
from patchloom.cli.stream import Group, Hop, running_live, silence_of
from patchloom.cli.terminal import tell
from patchloom.errors import InputError, import_extra


@shared("", "mqtt publish state silence", PRETRAINED, READING, MACHINE, "precision device")
def serve(
    model: Model,
    host: Annotated[str, Option(help="Any address but loopback needs a secret in PATCHLOOM_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes any that is free.")] = 8000,
    group: Group = None,
    hop: Hop = None,
    **options: Any,
) -> None:
    """Answer files and live streams over HTTP, with a page that shows each machine."""
    for library in "fastapi", "uvicorn", "prometheus_client", "python_multipart":
        import_extra(library, "serve", "patchloom serve")
    from patchloom.models.loading import job_of
    from patchloom.service.access import token_for
    from patchloom.service.app import create_app
    from patchloom.service.board import Board
    from patchloom.service.desk import Desk
    from patchloom.service.serving import address_of, listen, run

    token, reading = token_for(host), pick(options, READING)
    with listen(host, port) as listener, running_live(options) as publisher:
        job = job_of(load_model(model, options)).configured(pick(options, MACHINE))
        desk, no_streams = None, ""
        try:
            fleet = job.open_fleet(hop, group, **reading)
        except InputError as error:
            if group or hop or pick(options, "mqtt state"):
                raise
            no_streams = str(error)
            job.warm_up()
        else:
            board = Board(silence_of(options, job.model), getattr(job.model, "threshold_", None), job.normal_label)
            desk = Desk(fleet, board, options["state"], options["mqtt"], publisher)
        app = create_app(job, Path(model).name or model, reading, desk, no_streams, token)
        tell(f"serving {model} at {address_of(listener)}")
        run(app, listener, desk)

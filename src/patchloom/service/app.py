"""The HTTP routes."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from html import escape
from importlib.resources import files
from typing import Annotated, Any

from fastapi import FastAPI, Header, HTTPException, Path, Query, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect

from patchloom.errors import MAX_LINE_BYTES, InputError
from patchloom.models.job import Job
from patchloom.reading.options import as_list
from patchloom.service.access import refusal
from patchloom.service.desk import Busy, Desk
from patchloom.service.metrics import Metrics
from patchloom.service.uploads import predict_upload
from patchloom.streaming.fleet import TooMany
from patchloom.version import __version__

MOST_FILE_BYTES, MOST_FILES = 64 * 2**20, 8  # files that are being sent, are waiting or are being answered
MOST_PAYLOAD_BYTES, _MOST_ARRIVING = MAX_LINE_BYTES // 4, 256 * 2**20
_PATIENCE = 60  # seconds, for a request's body
_POLICY = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; frame-ancestors 'none'"
_HEADERS = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}
_ASSETS = {"page.js": "text/javascript", "page.css": "text/css"}


def _documented(*kinds: str) -> dict[str, Any]:
    """The routes read their bodies themselves, so as to stop at the limit."""
    text = {"schema": {"type": "string", "format": "binary"}}
    form = {"schema": {"type": "object", "properties": {"file": text["schema"]}}}
    content = {kind: form if kind.startswith("multipart") else text for kind in kinds}
    return {"requestBody": {"required": True, "content": content}}


def create_app(
    job: Job[Any], title: str, reading: dict[str, Any], desk: Desk | None, no_streams: str, token: str | None
) -> FastAPI:
    """`no_streams` says why there is no `desk`."""
    # FastAPI's own pages for the schema load scripts from other sites.
    app = FastAPI(
        title="patchloom", version=__version__, docs_url=None, redoc_url=None, telemetry={"auto_configure": False}
    )
    metrics, file_worker, held = Metrics(desk), ThreadPoolExecutor(1), {"files": 0, "bytes": 0}

    @app.middleware("http")
    async def guard(request: Request, go_on: Callable[[Request], Awaitable[Response]]) -> Response:
        started = time.perf_counter()
        if request.scope["path"] != "/health" and (refused := refusal(request.headers, token)):
            asking = {"WWW-Authenticate": 'Basic realm="patchloom"'} if refused[0] == 401 else None
            response: Response = JSONResponse({"detail": refused[1]}, refused[0], asking)
        else:
            response = await go_on(request)
        route = getattr(request.scope.get("route"), "path", "other")
        metrics.requests.labels(route, response.status_code).inc()
        metrics.seconds.labels(route).observe(time.perf_counter() - started)
        response.headers.update(_HEADERS)
        return response

    @app.exception_handler(InputError)
    async def bad_input(request: Request, error: InputError) -> Response:
        return Response(_cause(error), 429 if isinstance(error, TooMany) else 422, media_type="application/json")

    @app.exception_handler(Busy)
    async def busy(request: Request, error: Busy) -> Response:
        status = 503 if desk is not None and desk.failure is not None else 429
        return Response(_cause(error), status, {"Retry-After": "1"}, "application/json")

    async def body_of(request: Request, most: int) -> bytes:
        too_large = HTTPException(413, f"the request is over the limit of {most // 2**20} MiB")
        if int(request.headers.get("content-length") or 0) > most:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(_PATIENCE):
                async for part in request.stream():
                    body += part
                    held["bytes"] += len(part)
                    if len(body) > most:
                        raise too_large
                    if held["bytes"] > _MOST_ARRIVING:
                        raise Busy("too much data is arriving at once")
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(408, f"the request did not arrive whole within {_PATIENCE} s") from None
        finally:
            held["bytes"] -= len(body)
        return bytes(body)

    @app.post("/predict", openapi_extra=_documented("multipart/form-data", "application/octet-stream"))
    async def predict(
        request: Request,
        name: Annotated[str | None, Query(description="The file's name, whose suffix says its format.")] = None,
        per: Annotated[str, Query(description="A row per window or case; for a detector, per event or step.")] = "auto",
        top_k: Annotated[int, Query(description="For photos: this many labels.")] = 1,
        quantiles: Annotated[str | None, Query(description="For numbers or forecasts, such as 0.1,0.9.")] = None,
        machine: Annotated[str | None, Query(description="For a fleet's detector, if the file does not say.")] = None,
    ) -> Response:
        """Send one recording or photo, as the body or as a form's file. The answer is the rows of predict."""
        if held["files"] >= MOST_FILES:
            raise Busy(f"{MOST_FILES} files are waiting already")
        held["files"] += 1
        try:
            content = await body_of(request, MOST_FILE_BYTES)
            if request.headers.get("content-type", "").startswith("multipart/form-data"):
                content, name = await _form_file(request, content, name)
            own = job if machine is None else job.configured({"machine": machine})
            levels = None if quantiles is None else as_list(quantiles)
            work = partial(predict_upload, own, content, name, reading, per=per, top_k=top_k, quantiles=levels)
            rows = await asyncio.get_running_loop().run_in_executor(file_worker, work)
        finally:
            held["files"] -= 1
        return Response(rows, media_type="application/json")

    @app.post("/streams/{key:path}", openapi_extra=_documented("application/json", "application/x-ndjson", "text/csv"))
    async def push(
        request: Request,
        key: Annotated[str, Path(min_length=1, max_length=200, description="The machine's name.")],
        idempotency_key: Annotated[str | None, Header(description="Lets the last request be sent again.")] = None,
    ) -> Response:
        """Send the next rows of one stream, as JSON or CSV. The answer is a list of the rows that they complete."""
        if desk is None:
            raise InputError(no_streams)
        payload = await body_of(request, MOST_PAYLOAD_BYTES)
        rows = await asyncio.wrap_future(desk.submit(key, payload, idempotency_key))
        return Response(rows, media_type="application/json")

    @app.get("/streams")
    async def streams() -> Response:
        """Each stream's state, recent scores and alarms, as the page shows them."""
        board = {"threshold": desk.board.threshold, "streams": desk.board.streams()} if desk else {"note": no_streams}
        return JSONResponse({"model": title, "kind": job.model.kind, "streams": []} | board)

    @app.get("/health")
    async def health() -> Response:
        """200 when it is ready to answer. It needs no token."""
        failed = desk is not None and desk.failure is not None
        return JSONResponse({"status": "failed" if failed else "ready"}, 503 if failed else 200)

    @app.get("/metrics")
    async def figures() -> Response:
        """Requests, queues, and each stream's score and alarms, for Prometheus."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return HTMLResponse(_asset("page.html"))

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return HTMLResponse(_described(app.openapi()))

    for asset, kind in _ASSETS.items():
        app.add_route(f"/{asset}", Response(_asset(asset), media_type=kind), include_in_schema=False)  # type: ignore[arg-type]
    return app


def _cause(error: Exception) -> str:
    return json.dumps({"detail": str(error)})


def _asset(name: str) -> str:
    return (files("patchloom.service") / name).read_text("utf-8")


async def _form_file(request: Request, body: bytes, name: str | None) -> tuple[bytes, str | None]:
    async def again() -> dict[str, Any]:
        return {"type": "http.request", "body": body}

    async with Request(request.scope, again).form(max_files=1, max_fields=8) as form:
        for value in form.values():
            if isinstance(value, UploadFile):
                return await value.read(), name or value.filename
    raise InputError("the form holds no file")


def _described(schema: dict[str, Any]) -> str:
    parts = []
    for path, methods in schema["paths"].items():
        for method, about in methods.items():
            parts.append(f"<h2>{method.upper()} {escape(path)}</h2><p>{escape(about['description'])}</p>")
            for each in about.get("parameters", ()):
                parts.append(f"<p><code>{escape(each['name'])}</code> ({each['in']}) {escape(each['description'])}</p>")
    head = '<!doctype html><html lang="en"><meta charset="utf-8"><title>patchloom: requests</title>'
    opening = '<h1>Requests</h1><p>The whole OpenAPI schema is <a href="openapi.json">openapi.json</a>.</p>'
    return f'{head}<link rel="stylesheet" href="page.css">{opening}{"".join(parts)}'

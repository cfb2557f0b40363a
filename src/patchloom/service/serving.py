"""Running the service until it is told to stop."""

import socket
import threading
from contextlib import suppress

import uvicorn
from fastapi import FastAPI

from patchloom.errors import InputError
from patchloom.service.desk import Desk

_MOST_CONNECTIONS = 4096


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        listener = socket.create_server((host, port), family=family, backlog=_MOST_CONNECTIONS)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {getattr(error, 'strerror', None) or error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit that
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def run(app: FastAPI, listener: socket.socket, desk: Desk | None) -> None:
    """Ctrl-C and SIGTERM finish the requests under way and save. If the streams fail, it stops and raises why."""
    limits = {"limit_concurrency": _MOST_CONNECTIONS, "timeout_keep_alive": 75, "timeout_graceful_shutdown": 10}
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False, server_header=False, **limits))  # type: ignore[arg-type]

    def work(desk: Desk) -> None:
        desk.run()
        server.should_exit = True

    worker = desk and threading.Thread(target=work, args=[desk], daemon=True)
    if worker:
        worker.start()
    try:
        with suppress(KeyboardInterrupt):  # uvicorn raises the signal again once it has stopped
            server.run([listener])
    finally:
        if desk and worker:
            desk.stop()
            worker.join()
    if desk and desk.failure:
        raise desk.failure

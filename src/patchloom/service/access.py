"""Who may reach the service: anyone on this machine, or else only those with the token."""

import base64
import ipaddress
import os
import secrets
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from patchloom.errors import InputError

TOKEN = "PATCHLOOM_TOKEN"
_SHORTEST = 16


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"


def token_for(host: str) -> str | None:
    token = os.environ.get(TOKEN) or None
    if token is None and not is_loopback(host):
        raise InputError(f"other machines could reach {host}, so set {TOKEN} to a secret that they must send")
    if token is not None and len(token) < _SHORTEST:
        raise InputError(f"{TOKEN} is too easy to guess; use at least {_SHORTEST} random characters")
    return token


def refusal(headers: Headers, token: str | None) -> tuple[int, str] | None:
    """A status and a cause. A browser gives the token as a password, with any user name."""
    host, origin = headers.get("host", ""), headers.get("origin")
    try:
        # Otherwise any page in a browser on this machine could post here, or read through a name that it points here.
        if origin is not None and urlsplit(origin).netloc != host:
            return 403, "requests from the pages of other sites are refused"
        if token is None:
            return None if is_loopback(urlsplit(f"//{host}").hostname) else (403, f"for another host name, set {TOKEN}")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        secret = base64.b64decode(given).partition(b":")[2] if scheme.lower() == "basic" else given.encode("latin-1")
    except ValueError:
        return 400, "a header cannot be read"
    return None if secrets.compare_digest(secret, token.encode()) else (401, "send the token as Authorization: Bearer")

"""A subscription to an MQTT broker."""

import os
import secrets
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urlsplit

from patchloom.errors import MAX_LINE_BYTES, InputError
from patchloom.feedback import Tally, note

_FORM = "mqtt://[user[:password]@]host[:port]/topic, or mqtts:// for TLS"
_PATIENCE = 10  # seconds, for the broker's first answer
_SESSION = 3600  # seconds for which the broker keeps messages while the connection is down
_QUEUE_BYTES = 64 * 2**20
_TROUBLES = {
    "dropped": "messages were dropped, as they came faster than they could be handled",
    "large": "messages were over 16 MiB, and were skipped",
    "lost": "times the connection to the broker was lost; it is made again as soon as it can be",
}


class Subscription:
    """MQTT 5 at QoS 1. With a `client_id`, the broker keeps what is sent between two runs."""

    ended = False

    def __init__(self, url: str, client_id: str | None = None, queue_bytes: int = _QUEUE_BYTES) -> None:
        try:
            from paho.mqtt import client as mqtt
            from paho.mqtt.packettypes import PacketTypes
            from paho.mqtt.properties import Properties
        except ImportError as error:
            raise InputError("MQTT needs paho-mqtt: pip install 'patchloom[mqtt]'") from error

        try:  # no message quotes the URL: whatever is wrong with it, it may hold a password
            parts = urlsplit(url, allow_fragments=False)
            host, port = parts.hostname, parts.port or {"mqtt": 1883, "mqtts": 8883}[parts.scheme]
            if (
                parts.scheme not in ("mqtt", "mqtts")
                or not host
                or not parts.path[1:]
                or parts.query
                or "@" in parts.path
            ):
                raise ValueError
        except (ValueError, KeyError):
            raise InputError(
                f"the MQTT URL must be {_FORM}; write / ? @ in a password or topic as %2F %3F %40"
            ) from None
        self.topic, self.broker, self.tally = unquote(parts.path[1:]), f"{host}:{port}", Tally(_TROUBLES)
        self._messages, self._room = deque[tuple[str, bytes]](), queue_bytes
        self._changed, self._answered = threading.Condition(), threading.Event()
        self._refusal: str | None = None
        self._lasting, self._closing = client_id is not None, False

        self._client = client = mqtt.Client(
            mqtt.CallbackAPIVersion.VERSION2, client_id or f"patchloom-{secrets.token_hex(6)}", protocol=mqtt.MQTTv5
        )
        if parts.username:
            password = os.environ.get("PATCHLOOM_MQTT_PASSWORD") if parts.password is None else unquote(parts.password)
            client.username_pw_set(unquote(parts.username), password)
        if parts.scheme == "mqtts":
            client.tls_set()
        client.on_connect, client.on_subscribe = self._on_connect, self._on_subscribe
        client.on_message, client.on_disconnect = self._on_message, self._on_disconnect
        client.reconnect_delay_set(1, 8)
        self._session = Properties(PacketTypes.CONNECT)
        self._session.SessionExpiryInterval = _SESSION
        self._farewell = Properties(PacketTypes.DISCONNECT)
        self._farewell.SessionExpiryInterval = _SESSION if self._lasting else 0
        self._options = mqtt.SubscribeOptions(qos=1, retainHandling=mqtt.SubscribeOptions.RETAIN_DO_NOT_SEND)
        try:
            client.connect(host, port, keepalive=15, clean_start=False, properties=self._session)
        except (OSError, ValueError) as error:
            raise InputError(
                f"cannot reach the broker at {self.broker}: {getattr(error, 'strerror', None) or error}"
            ) from None
        client.loop_start()
        if not self._answered.wait(_PATIENCE) or self._refusal:
            list(self.close())
            raise InputError(f"the broker at {self.broker} {self._refusal or 'does not answer in MQTT 5'}")

    def _on_connect(self, client: Any, userdata: Any, flags: Any, reason: Any, properties: Any) -> None:
        try:
            if reason.is_failure:
                self._refuse(f"refused the connection: {reason}")
            else:
                client.subscribe(self.topic, options=self._options)
        except ValueError:
            self._refuse(f"cannot be asked for {self.topic!r}: + and # each stand for a whole level, and # comes last")

    def _on_subscribe(self, client: Any, userdata: Any, number: int, reasons: Any, properties: Any) -> None:
        if reasons[0].is_failure:
            self._refuse(f"refused the topic {self.topic}: {reasons[0]}")
        else:
            self._answered.set()
            note(
                f"listening to {self.topic} at {self.broker}"
                + (f" again ({lost})" if (lost := self.tally["lost"]) else "")
            )

    def _refuse(self, cause: str) -> None:
        if self._answered.is_set():
            note(f"the broker at {self.broker} {cause}")
        self._refusal = cause
        self._answered.set()

    def _on_disconnect(self, *details: Any) -> None:
        if self._answered.is_set() and not self._closing and not self._refusal:
            self.tally.add("lost")

    def _on_message(self, client: Any, userdata: Any, message: Any) -> None:
        if len(message.payload) > MAX_LINE_BYTES:
            self.tally.add("large")
            return
        with self._changed:
            self._messages.append((message.topic, message.payload))
            self._room -= _size(message.payload)
            while self._room < 0:  # the oldest go, since live answers are worth most when fresh
                self._room += _size(self._messages.popleft()[1])
                self.tally.add("dropped")
            self._changed.notify()

    def take(self, timeout: float) -> dict[str, bytes]:
        """For each topic, the messages that have come, as lines."""
        topics: dict[str, list[bytes]] = {}
        with self._changed:
            self._changed.wait_for(lambda: self._messages, timeout)
            taken = 0
            while self._messages and taken < 2**20:
                topic, payload = self._messages.popleft()
                self._room, taken = self._room + _size(payload), taken + _size(payload)
                topics.setdefault(topic, []).append(_as_lines(payload))
        return {topic: b"".join(lines) for topic, lines in topics.items()}

    def close(self) -> Iterator[dict[str, bytes]]:
        """What has been received but not yet taken."""
        self._closing = True
        self._client.disconnect(properties=self._farewell)
        self._client.loop_stop()
        while rest := self.take(0):
            yield rest


def _size(payload: bytes) -> int:
    return len(payload) + 200  # about what Python spends on holding one


def _as_lines(payload: bytes) -> bytes:
    """One JSON value spread over several lines becomes one line."""
    text = payload.strip()
    return (
        text.replace(b"\n", b" ").replace(b"\r", b" ") if text[1:2] in (b"\n", b"\r") and text[:1] in b"{[" else text
    ) + b"\n"

"""A subscription to an MQTT broker, and rows sent back to it."""

import os
import re
import secrets
import threading
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from patchloom.errors import MAX_LINE_BYTES, InputError, import_extra
from patchloom.feedback import Tally, note

_FORM = "mqtt://[user[:password]@]host[:port]/topic, or mqtts:// for TLS"
_ESCAPES = "write / ? @ in a password or topic as %2F %3F %40"
_PATIENCE = 10  # seconds, for the broker's first answer
_SESSION = 3600  # seconds for which the broker keeps messages while the connection is down
_QUEUE_BYTES = 64 * 2**20
_MOST_UNSAVED = 4096  # messages that the broker may send before it hears that any is saved
_TROUBLES = {
    "dropped": "messages were dropped, as they came faster than they could be handled",
    "large": "messages were over 16 MiB, and were skipped",
    "lost": "times the connection to the broker was lost; it is made again as soon as it can be",
}

Receipt = tuple[int, int]  # the broker's number for a message, and a checksum


class _Message(NamedTuple):
    topic: str
    payload: bytes | None  # None for one that is only to be acknowledged
    receipt: Receipt | None


class Subscription:
    """MQTT 5 at QoS 1. With a `client_id`, the broker keeps each message until it is in a saved state.

    `session` is that of the run before.
    """

    ended = False

    def __init__(
        self,
        url: str,
        client_id: str | None = None,
        session: Mapping[str, Any] | None = None,
        queue_bytes: int = _QUEUE_BYTES,
    ) -> None:
        mqtt, parts, host, port = _paho(), *_address(url)
        from paho.mqtt.packettypes import PacketTypes
        from paho.mqtt.properties import Properties

        self.topic, self.broker, self.tally = unquote(parts.path[1:]), f"{host}:{port}", Tally(_TROUBLES)
        self._messages, self._room = deque[_Message](), queue_bytes
        session = session or {}
        self._earlier = [topic for topic in session.get("topics", ()) if topic and topic != self.topic]
        self._taken: list[Receipt] = []  # since the last save
        # Receipts of messages that the broker may send again, although they were used or are in the queue.
        self._used = [(number, checksum) for number, checksum in session.get("receipts", ())]
        self._held, self._saving = set(self._used), list[Receipt]()
        self._matches = mqtt.topic_matches_sub
        self._changed, self._answered = threading.Condition(), threading.Event()
        self._refusal: str | None = None
        self._lasting, self._closing = client_id is not None, False

        self._client = client = _client_for(url, client_id, manual_ack=self._lasting)
        client.on_connect, client.on_subscribe = self._on_connect, self._on_subscribe
        client.on_message, client.on_disconnect = self._on_message, self._on_disconnect
        self._session = Properties(PacketTypes.CONNECT)
        self._session.SessionExpiryInterval, self._session.ReceiveMaximum = _SESSION, _MOST_UNSAVED
        self._farewell = Properties(PacketTypes.DISCONNECT)
        self._farewell.SessionExpiryInterval = _SESSION if self._lasting else 0
        self._options = mqtt.SubscribeOptions(qos=1, retainHandling=mqtt.SubscribeOptions.RETAIN_DO_NOT_SEND)
        _connect(client, url, clean_start=False, properties=self._session)
        if not self._answered.wait(_PATIENCE) or self._refusal:
            list(self.close())
            raise InputError(f"the broker at {self.broker} {self._refusal or 'does not answer in MQTT 5'}")

    def _on_connect(self, client: Any, userdata: Any, flags: Any, reason: Any, properties: Any) -> None:
        try:
            if reason.is_failure:
                self._refuse(f"refused the connection: {reason}")
                return
            if not flags.session_present:  # its numbers for messages start again
                with self._changed:
                    self._held, self._taken, self._used, self._saving = set(), [], [], []
                    self._messages = deque(message._replace(receipt=None) for message in self._messages)
            if self._earlier:  # or a message that fits both would come twice
                client.unsubscribe(self._earlier)
            client.subscribe(self.topic, options=self._options)
        except ValueError:
            self._refuse(f"cannot be asked for {self.topic!r}: + and # each stand for a whole level, and # comes last")

    def _on_subscribe(self, client: Any, userdata: Any, number: int, reasons: Any, properties: Any) -> None:
        if reasons[0].is_failure:
            self._refuse(f"refused the topic {self.topic}: {reasons[0]}")
        else:
            self._answered.set()
            lost = self.tally["lost"]
            note(f"listening to {self.topic} at {self.broker}" + (f" again ({lost})" if lost else ""))

    def _refuse(self, cause: str) -> None:
        if self._answered.is_set():
            note(f"the broker at {self.broker} {cause}")
        self._refusal = cause
        self._answered.set()

    def _on_disconnect(self, *details: Any) -> None:
        if self._answered.is_set() and not self._closing and not self._refusal:
            self.tally.add("lost")

    def _on_message(self, client: Any, userdata: Any, message: Any) -> None:
        payload, receipt = message.payload, None
        if self._lasting and message.qos:
            receipt = message.mid, zlib.crc32(payload, zlib.crc32(message.topic.encode()))
        with self._changed:
            if len(payload) > MAX_LINE_BYTES:
                self.tally.add("large")
            again = message.dup and receipt in self._held
            if again or len(payload) > MAX_LINE_BYTES or not self.carries(message.topic):
                payload = None
            self._held |= {receipt} if receipt else set()
            self._messages.append(_Message(message.topic, payload, receipt))
            self._room -= _size(payload)
            while self._room < 0:  # the oldest go, since live answers are worth most when fresh
                self._next()
                self.tally.add("dropped")
            self._changed.notify()

    def _next(self) -> _Message:
        message = self._messages.popleft()
        self._room += _size(message.payload)
        self._taken += [message.receipt] if message.receipt else []
        return message

    def carries(self, topic: str) -> bool:
        return self._matches(re.sub(r"^\$share/[^/]+/", "", self.topic), topic)

    def save_after(self) -> float:
        """Some brokers send only 10 or 20 messages before they hear back."""
        return 0.0 if len(self._taken) >= 10 and not self._messages else 1.0 if self._taken else 10.0

    def session(self) -> dict[str, Any]:
        with self._changed:
            self._saving, self._taken = self._taken, []
            self._used = [*self._used, *self._saving][-_MOST_UNSAVED:]
            return {"topics": [*self._earlier, self.topic], "receipts": self._used}

    def on_saved(self) -> None:
        for number, _ in dict.fromkeys(self._saving):
            self._client.ack(number, 1)
        with self._changed:
            self._held = {*self._used, *self._taken, *(queued.receipt for queued in self._messages if queued.receipt)}

    def take(self, timeout: float) -> dict[str, bytes]:
        """For each topic, the messages that have come, as lines."""
        topics: dict[str, list[bytes]] = {}
        with self._changed:
            self._changed.wait_for(lambda: self._messages, timeout)
            taken = 0
            while self._messages and taken < 2**20:
                topic, payload, _ = self._next()
                taken += _size(payload)
                if payload is not None:
                    topics.setdefault(topic, []).append(as_lines(payload))
        return {topic: b"".join(lines) for topic, lines in topics.items()}

    def close(self) -> Iterator[dict[str, bytes]]:
        """What has been received but not yet taken."""
        self._closing = True
        self._client.disconnect(properties=self._farewell)
        self._client.loop_stop()
        while rest := self.take(0):
            yield rest


def _paho() -> Any:
    return import_extra("paho.mqtt.client", "mqtt", "MQTT")


def _address(url: str) -> tuple[SplitResult, str, int]:
    try:  # no message quotes the URL: whatever is wrong with it, it may hold a password
        parts = urlsplit(url, allow_fragments=False)
        host, port = parts.hostname, parts.port or {"mqtt": 1883, "mqtts": 8883}[parts.scheme]
        has_topic = parts.path[1:] and not parts.query and "@" not in parts.path
        if parts.scheme not in ("mqtt", "mqtts") or not host or not has_topic:
            raise ValueError
    except (ValueError, KeyError):
        raise InputError(f"the MQTT URL must be {_FORM}; {_ESCAPES}") from None
    return parts, host, port


def _client_for(url: str, name: str | None, **options: Any) -> Any:
    mqtt, parts, name = _paho(), _address(url)[0], name or f"patchloom-{secrets.token_hex(6)}"
    client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, name, protocol=mqtt.MQTTv5, **options)
    if parts.username:
        password = os.environ.get("PATCHLOOM_MQTT_PASSWORD") if parts.password is None else unquote(parts.password)
        client.username_pw_set(unquote(parts.username), password)
    if parts.scheme == "mqtts":
        client.tls_set()
    client.reconnect_delay_set(1, 8)
    return client


def _connect(client: Any, url: str, **options: Any) -> None:
    _, host, port = _address(url)
    try:
        client.connect(host, port, keepalive=15, **options)
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot reach the broker at {host}:{port}: {getattr(error, 'strerror', None) or error}"
        ) from None
    client.loop_start()


class Publisher:
    """Sends each row as a JSON object to one topic of the broker that `url` listens to, at QoS 1."""

    def __init__(self, url: str, topic: str) -> None:
        listened = re.sub(r"^\$share/[^/]+/", "", unquote(_address(url)[0].path[1:]))
        if not topic or re.search("[+#\0]", topic) or topic.startswith("$"):
            raise InputError(f"--publish is {topic!r}; name one topic, with no + or #")
        if _paho().topic_matches_sub(listened, topic):
            raise InputError(f"--publish {topic} is among the topics listened to, so the rows would come back as input")
        self._topic, self._client, self._changed = topic, _client_for(url, None), threading.Condition()
        self._unconfirmed, self._refusal = 0, ""
        self._client.on_publish = self._on_publish
        _connect(self._client, url)

    def _on_publish(self, client: Any, userdata: Any, number: int, reason: Any, properties: Any) -> None:
        with self._changed:
            self._unconfirmed -= 1
            self._refusal = self._refusal or (str(reason) if reason.is_failure else "")
            self._changed.notify()

    def send(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.wait(_MOST_UNSAVED)
            with self._changed:
                self._unconfirmed += 1
            self._client.publish(self._topic, line, qos=1)

    def wait(self, most: int = 0) -> None:
        """Until the broker has all but `most` of the rows. It waits through a lost connection."""
        with self._changed:
            self._changed.wait_for(lambda: self._unconfirmed <= most or self._refusal)
        if self._refusal:
            raise ConnectionError(f"the broker refused the rows for {self._topic}: {self._refusal}")

    def close(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._unconfirmed, _PATIENCE)
        self._client.disconnect()
        self._client.loop_stop()


def _size(payload: bytes | None) -> int:
    return len(payload or b"") + 200  # about what Python spends on holding one


def as_lines(payload: bytes) -> bytes:
    """One JSON value spread over several lines becomes one line."""
    text = payload.strip()
    if text[1:2] in (b"\n", b"\r") and text[:1] in b"{[":
        text = text.replace(b"\n", b" ").replace(b"\r", b" ")
    return text + b"\n"

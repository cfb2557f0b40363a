"""What the page and the metrics say of each stream."""

import json
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from patchloom.detection.events import CALM_STEPS

_RECENT, _ALARMS = 120, 20  # points of the curve, and alarms, for each stream
_SHOWN = ("score", "value", "probability")  # the first of these that the rows have, or else a forecast


@dataclass
class _Status:
    heard: float = field(default_factory=time.time)
    rows: int = 0
    answer: str = "starting"
    alarming: bool = False
    calm: int = 0  # rows since the last that alarmed
    recent: list[float | None] = field(default_factory=list)
    alarms: list[dict[str, Any]] = field(default_factory=list)
    alarm_count: int = 0
    sensors: dict[str, str] = field(default_factory=dict)  # those that have stopped


class Board:
    """`threshold` is a detector's, and `normal` a classifier's class that is no fault."""

    def __init__(self, silence: float, threshold: float | None, normal: Any) -> None:
        self._silence, self.threshold, self._normal = silence, threshold, normal
        self._streams: dict[str, _Status] = {}
        self._lock = threading.Lock()

    def heard(self, name: str) -> None:
        with self._lock:
            self._streams.setdefault(name, _Status()).heard = time.time()

    def add(self, name: str, rows: list[dict[str, Any]]) -> None:
        """The rows of one chunk make one point of the curve: their highest score, or else their newest number."""
        with self._lock:
            status, numbers = self._streams.setdefault(name, _Status()), []
            for row in rows:
                if "event" not in row:
                    numbers.append(self._take(status, row))
                elif row["event"] in ("dead", "stuck"):
                    status.sensors[row["channel"]] = row["event"]
                elif row["event"] == "working":
                    status.sensors.pop(row["channel"], None)
            if numbers:
                highest = max((each for each in numbers if each is not None), default=None)
                status.recent = [*status.recent[1 - _RECENT :], numbers[-1] if self.threshold is None else highest]

    def _take(self, status: _Status, row: dict[str, Any]) -> float | None:
        is_fault = self._normal is not None and row.get("label") not in (None, self._normal)
        alarming, status.rows = bool(row.get("alarm")) or is_fault, status.rows + 1
        name = next((name for name in _SHOWN if name in row), list(row)[-2])
        number = row[name] if isinstance(row[name], int | float) else None
        cause = " is ".join(
            str(part) for part in (row.get("label", row.get("channel")), row.get("sensor")) if part is not None
        )
        status.calm = 0 if alarming else status.calm + 1
        if status.alarming and "alarm" in row and 0 < status.calm < CALM_STEPS:  # a score near the threshold flickers
            return number
        if alarming and not status.alarming:
            status.alarm_count += 1
            status.alarms = [*status.alarms[1 - _ALARMS :], {"time": row.get("end"), "cause": cause}]
        status.alarming = alarming
        status.answer = cause if alarming or "label" in row else "normal" if "alarm" in row else "running"
        if not alarming and (row.get("warming_up") or number is None):
            status.answer = "warming up" if number is not None else "no data"
        return number

    def streams(self) -> list[dict[str, Any]]:
        """Those that need a look come first."""
        now, rows = time.time(), []
        with self._lock:
            for name, status in self._streams.items():
                quiet = max(0.0, now - status.heard)
                trouble = ", ".join(f"{channel} is {state}" for channel, state in status.sensors.items())
                state = "alarm" if status.alarming else "sensor" if trouble else "ok"
                about = {"name": name, "state": "silent" if quiet >= self._silence else state, "silent_for": quiet}
                shown = {field: getattr(status, field) for field in ("rows", "recent", "alarms", "alarm_count")}
                rows.append(about | shown | {"answer": trouble or status.answer})
        return sorted(rows, key=lambda row: (["alarm", "sensor", "silent", "ok"].index(row["state"]), row["name"]))

    def dumps(self) -> bytes:
        with self._lock:
            return json.dumps({name: vars(status) for name, status in self._streams.items()}).encode()

    def loads(self, content: bytes) -> None:
        self._streams = {name: _Status(**fields) for name, fields in json.loads(content).items()}

"""The one way to turn a length (samples, a duration or revolutions) into samples."""

import re
from numbers import Real

from patchloom.errors import InputError, check_positive

Length = int | str

SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86_400.0, "w": 604_800.0}
_SYNONYMS = {"sec": "s", "second": "s", "minute": "min", "hr": "h", "hour": "h", "day": "d", "week": "w"}
SECONDS |= {name: SECONDS[unit] for name, unit in _SYNONYMS.items()}
SECONDS |= {"µs": 1e-6, "μs": 1e-6}  # the micro sign, and the Greek letter
_SPELLED = {"msec": "ms", "milli": "ms", "usec": "us", "µsec": "us", "micro": "us", "nsec": "ns", "nano": "ns"}
_QUANTITY = re.compile(r"\s*(\d+\.?\d*(?:e[-+]?\d+)?|\.\d+)\s*([^\W\d]*)\s*", re.IGNORECASE)


def unit_seconds(unit: str) -> float | None:
    unit = unit.lower()
    word = re.sub(r"(?<=milli|micro)sec(ond)?|(?<=nano)sec(ond)?", "", unit.removesuffix("s"))
    return SECONDS.get(unit) or (SECONDS.get(_SPELLED.get(word, word)) if len(unit) > 2 else None)


def duration_seconds(text: str) -> float | None:
    """The seconds in "10ms" or "4d"; None for any other text."""
    match = _QUANTITY.fullmatch(text)
    scale = unit_seconds(match[2]) if match else None
    return float(match[1]) * scale if match and scale else None


def to_samples(name: str, length: Length | float, rate: float | None, rpm: float | None = None) -> int:
    """Resolve a length at `rate` Hz, to the nearest sample.

    >>> to_samples("patch", "0.25rev", rate=25_600, rpm=1_500)
    256
    """
    match = _QUANTITY.fullmatch(length) if isinstance(length, str) else None
    if (match and not match[2]) or (isinstance(length, Real) and not isinstance(length, bool)):
        count = float(match[1] if match else length)
        if count < 1 or not count.is_integer():
            rule = "samples are counted from 1 in whole numbers; a duration is '2.5s'"
            raise InputError(f"{name} is {length}, but {rule}")
        return int(count)

    if match and match[2].lower() in ("rev", "revs"):
        if rpm is None:
            raise InputError(f"{name} is {length!r}, which needs the shaft speed: give rpm")
        seconds: float | None = float(match[1]) * 60 / check_positive("rpm", rpm)
    else:
        seconds = duration_seconds(length) if isinstance(length, str) else None
    if seconds is None:
        forms = "samples (256), a duration in us, ms, s, min, h, d or w ('2.56s'), or revolutions ('0.25rev')"
        raise InputError(f"{name} is {length!r}; give {forms}")
    if rate is None:
        raise InputError(f"{name} is {length!r}, but the data has no sampling rate: give rate in Hz")
    if not 0.5 < seconds * rate < 2**62:
        raise InputError(f"{name} is {length!r}, which is {seconds * rate:.3g} samples at {describe_rate(rate)}")
    return round(seconds * rate)


def describe_duration(seconds: float) -> str:
    unit = next((unit for unit in ("d", "h", "min", "s", "ms") if seconds >= SECONDS[unit] * 0.9999), "us")
    return f"{seconds / SECONDS[unit]:.4g} {unit}"


def describe_rate(rate: float) -> str:
    return f"{rate:,.6g} Hz" if rate >= 1 else f"one sample every {describe_duration(1 / rate)}"


def describe_length(samples: int, rate: float | None) -> str:
    return f"{samples:,} samples" + (f" ({describe_duration(samples / rate)})" if rate else "")

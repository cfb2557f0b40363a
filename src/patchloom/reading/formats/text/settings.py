"""What the lines above a table say of its rate, its start and its columns."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pandas as pd

from patchloom.data.lengths import unit_seconds
from patchloom.errors import InputError
from patchloom.reading.formats.text.cells import Rows
from patchloom.reading.timing.dates import elapsed_seconds, parse_dates, text_format

_RATE = (
    r"(?:sampl\w*|data|scan|acq\w*|output data|frame)[ _-]?(?:rate|freq\w*)"
    r"|samples? ?(?:per |/) ?s\w*|rate|frequency|fs|odr|abtastrate"
)
_STEP = (
    r"(?:sampl\w*|time|log\w*|scan|x|h|epoch)[ _-]?(?:interval|period|step|incr\w*|resolution|length)"
    r"|sampl\w* time|interval|increment|delta[ _]?[xt]|dt"
)
# "Sample rate (kHz): 25.6", "Sample Interval,2e-6", "ActiGraph GT3X at 30 Hz", "Epoch Period (hh:mm:ss) 00:00:15"
_SETTING = re.compile(
    rf"(?:(?:^|[\t|,;{{])[#%/* \"]*(?:(?P<rate>{_RATE})|{_STEP})"
    r"|(?P<worded>\bsampl\w* (?:rate|freq\w*)(?: of| is)?|\bat(?= [\d.]+ ?k?Hz)))"
    r"[ _]*(?:[(\[](?P<before>[^)\]]*)[)\]]|(?:in |(?<=_))(?P<spelled>[^\W\d]+))?[\t :=\"]*"
    r"(?:(?P<duration>\d+:\d\d:\d\d)|(?P<number>\d*[.,]?\d+(?:e[-+]?\d+)?)(?![\d:])[\t ]?(?P<after>[^\W\d]*))",
    re.IGNORECASE,
)
_PREFIXES = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9}
_START = re.compile(r"^[#% ]*start[ _]?(date|time)?(?: ?time)?[\t :=]+(\d[^\t\n]*)", re.IGNORECASE | re.MULTILINE)


def declared_rate(settings: Rows) -> float | None:
    for match in filter(None, (_SETTING.search("\t".join(row)[:4000]) for row in settings)):
        if match["duration"]:
            number, unit = float(elapsed_seconds(pd.Series([match["duration"]]))[0]), "s"
        else:
            number = float(match["number"].replace(",", "."))
            unit = match["before"] or match["spelled"] or match["after"]
        if number > 0 and (match["rate"] or match["worded"]) and not unit_seconds(unit):
            return number * _PREFIXES.get(unit[:1] if re.match(r".(Hz|Sa|S/|sps|S$)", unit, re.I) else "", 1)
        if number > 0 and (seconds := unit_seconds(unit or "s")):
            return float(f"{1 / (number * seconds):.12g}")
    return None


def declared_start(settings: Rows) -> pd.Timestamp | None:
    """The start that the settings give as a date and a time; None if it is missing or ambiguous."""
    text = "\n".join("\t".join(row)[:400] for row in settings)
    found = {(kind or "time").lower(): value.strip() for kind, value in _START.findall(text)}
    written = " ".join(found[kind] for kind in ("date", "time") if kind in found)
    if ":" not in written:
        return None
    order = re.search(r"date format ([Md])", text)
    with suppress(InputError, ValueError):
        cells = pd.Series([written], dtype="str")
        start = parse_dates(cells, text_format(cells, order and order[1] == "d", "", live=False))[0]
        return None if pd.isna(start) else start
    return None


def listed_columns(lines: list[str], width: int) -> tuple[list[str] | None, list[str] | None]:
    """The names and the units of `width` columns, if a comment gives them as JSON."""
    lists: dict[str, list[str]] = {}
    for line in (line for line in lines if "{" in line):
        with suppress(ValueError, RecursionError):
            lists |= dict(_lists_of_text(json.loads(line[line.index("{") : line.rindex("}") + 1]), width))
    names = next((texts for key, texts in lists.items() if re.search("col|chan|name|field|label", key)), None)
    return names, next((texts for key, texts in lists.items() if "unit" in key), None)


def _lists_of_text(value: Any, length: int) -> Iterator[tuple[str, list[str]]]:
    for key, inner in value.items() if isinstance(value, dict) else ():
        if isinstance(inner, list) and len(inner) == length and all(isinstance(item, str) for item in inner):
            yield key.casefold(), inner
        yield from _lists_of_text(inner, length)

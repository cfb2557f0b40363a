"""What the first rows of a text table say: where the data starts, its names and units, and the settings above it."""

import re
from collections import Counter
from dataclasses import dataclass, replace

from patchloom.data.lengths import unit_seconds
from patchloom.data.units import is_known, split_unit

NOT_AVAILABLE = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "-nan", "NULL", "null", "None", "<NA>"]

Rows = list[list[str]]
_NUMBER = re.compile(r"[-+−]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf|infinity)", re.IGNORECASE)
_DATE = re.compile(
    r"\d{1,4}([-/.]\d{1,2}[-/.]\d{1,4}|:\d\d|-\d\d$|[- ][a-z]{3,9}[- ]\d)|[a-z]{3,9} \d\d?,? \d{4}", re.I
)
_RATE = (
    r"(?:sampl\w*|data|scan|acq\w*|output data|frame)[ _-]?(?:rate|freq\w*)"
    r"|samples? ?(?:per |/) ?s\w*|rate|frequency|fs|odr|abtastrate"
)
_STEP = (
    r"(?:sampl\w*|time|log\w*|scan|x|h)[ _-]?(?:interval|period|step|incr\w*|resolution)"
    r"|sampl\w* time|interval|increment|delta[ _]?[xt]|dt"
)
# "Sample rate (kHz): 25.6", "Sample Interval,2e-6", "ActiGraph GT3X at 30 Hz"
_SETTING = re.compile(
    rf"(?:(?:^|[\t|,;])[#%/* ]*(?:(?P<rate>{_RATE})|{_STEP})"
    r"|(?P<worded>\bsampl\w* (?:rate|freq\w*)(?: of| is)?|\bat(?= [\d.]+ ?k?Hz)))"
    r" *(?:[(\[](?P<before>[^)\]]*)[)\]]|in (?P<spelled>\w+))?[\t :=]*"
    r"(?P<number>\d*[.,]?\d+(?:e[-+]?\d+)?)(?![\d:])[\t ]?(?P<after>[^\W\d]*)",
    re.IGNORECASE,
)
_PREFIXES = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9}


@dataclass(frozen=True)
class Layout:
    first_row: int  # of data
    kinds: list[str]  # of each column: "number", "date", "text", or "" for one that is empty
    names: list[str] | None = None  # None with no header
    units: list[str] | None = None
    unused: tuple[int, ...] = ()  # columns that hold settings beside the data
    rate: float | None = None  # where a setting gives it
    start: float | None = None  # Unix time, likewise
    only_name: str | None = None  # a setting's name for the one channel of a file with no header


def kind_of(cell: str) -> str:
    if cell in NOT_AVAILABLE:
        return ""
    return "date" if _DATE.match(cell) else "number" if _NUMBER.fullmatch(cell) else "text"


def layout_of(rows: Rows) -> Layout:
    """Learn what data looks like from the end of the head, then find where it starts and what stands above it."""
    filled = [index for index, row in enumerate(rows) if any(row) and not (row[0].startswith("#") and not any(row[1:]))]
    if not filled:
        return Layout(len(rows), [])
    tail = [rows[index] for index in filled[max(len(filled) // 2, len(filled) - 20) :]]
    width = Counter(map(len, tail)).most_common(1)[0][0]
    kinds = []
    for column in zip(*(row for row in tail if len(row) == width), strict=True):
        seen = Counter(filter(None, map(kind_of, column)))
        kinds.append(seen.most_common(1)[0][0] if seen else "")
    if kinds[0] and 2 * sum(not row[0] for row in tail) > len(tail) and kinds[0] == "text":
        kinds[0] = ""  # in a short file, the tail reaches into the settings
    wide = [index for index in filled if len(rows[index]) >= width or (len(rows[index]) == width - 1 and not kinds[-1])]
    if beside := _beside(rows, wide, kinds):
        return beside

    typed = [column for column, kind in enumerate(kinds) if kind in ("number", "date")]
    found = {index: [kind_of(rows[index][column]) for column in typed] for index in wide}
    keyed = {index for index in wide if not kinds[0] and kind_of(rows[index][0]) == "text"}
    data = [index for index in wide if any(found[index]) and "text" not in found[index] and index not in keyed]
    if not data:  # all text: the header is the first of the fullest rows
        header = max(wide, key=lambda index: sum(map(bool, rows[index])))
        return Layout(header + 1, kinds, _padded(rows[header], width))
    # Numbers among the settings are not data if a header comes after them.
    titles = [index for index in wide if len(typed) > 1 and set(found[index]) == {"text"}]
    if titles and data[0] < titles[0] < data[-1] and len({*map(rows[titles[0]].__getitem__, typed)}) == len(typed):
        data = [index for index in data if index > titles[0]]

    first = data[0]
    above = [index for index in wide if index < first and 2 * sum(map(bool, rows[index])) > len(typed)]
    wordy = [index for index in above if set(found[index]) <= {"text", ""}]
    layout = (
        _with_header(rows, [index for index in wide if index < first], wordy or above[-1:], kinds)
        if above
        else _bare(rows, first, kinds)
    )
    return replace(layout, rate=layout.rate or _declared_rate(rows[: layout.first_row]))


def _beside(rows: Rows, wide: list[int], kinds: list[str]) -> Layout | None:
    """Some oscilloscopes write pairs of a setting and its value to the left of the first samples."""
    left = next((column for column, kind in enumerate(kinds) if kind), 0)
    if left < 2 or not wide or kind_of(rows[wide[0]][0]) != "text" or kind_of(rows[wide[0]][left]) != "number":
        return None
    settings = [rows[index][:left] for index in wide if rows[index][0]]
    name = next((row[1] for row in settings if re.fullmatch(r"source|channel", row[0], re.I)), None)
    unit = next((row[1] for row in settings if _gives_units(row[0])), "")
    units = [unit if column > left else "" for column in range(len(kinds))]
    return Layout(wide[0], kinds, None, units, tuple(range(left)), _declared_rate(settings), only_name=name)


def _with_header(rows: Rows, before: list[int], wordy: list[int], kinds: list[str]) -> Layout:
    """Of the rows of words just above the data, the header has the most different ones."""
    width, block = len(kinds), wordy[-1:]
    while block[0] - 1 in wordy:
        block.insert(0, block[0] - 1)
    header = max(
        block,
        key=lambda index: (
            index == block[0] or not _are_units(rows[index]),
            len(set(rows[index][:width]) - {""}),
            index,
        ),
    )
    below = [index for index in before if index > header]
    stated = next((rows[index] for index in below if _are_units(rows[index][:width])), None)
    last = max([header, *(index for index in below if index in block or rows[index] is stated)])
    listed = next((["", *row[1:]] for row in rows[:header] if row and _gives_units(row[0])), [])
    names, units = _padded(rows[header], width), [unit.strip("-()[]") for unit in _padded(stated or listed, width)]
    names[0] = names[0].removeprefix("# ")

    if twins := [column for column, name in enumerate(names) if name and names.count(name) > 1]:
        labels = (_padded(rows[index], width) for index in reversed(before) if index < header)
        other = next(
            (row for row in labels if len({row[at] for at in twins if kind_of(row[at]) == "text"}) == len(twins)), None
        )
        for column in twins if other else ():
            units[column], names[column] = units[column] or split_unit(names[column])[1] or "", (other or names)[column]
    for column, unit in enumerate(units):
        if unit_seconds(unit) and not split_unit(names[column])[1] and not column:  # times are read by their name
            names[column] += f" ({unit})"
    # A setting may also stand in a column of its own, with its value in the row of units.
    upright = [list(pair) for pair in zip(rows[header], stated or [], strict=False)]
    return Layout(last + 1, kinds, names, units, rate=_declared_rate(upright))


def _bare(rows: Rows, first: int, kinds: list[str]) -> Layout:
    """Of a file with no header."""
    cells = [cell for cell in rows[first] if cell]
    if len(cells) > 1 and cells == list(map(str, range(len(cells)))):  # pandas numbers the columns of an unnamed table
        return Layout(first + 1, kinds, rows[first] if not rows[first][0] else None)
    # Wristbands write a row of the start, in Unix time, and a row of the rate.
    top = [{float(cell) for cell in row if re.fullmatch(r"\d+\.?\d*", cell)} for row in rows[first : first + 2]]
    if list(map(len, top)) == [1, 1] and len(set(cells)) == 1 and 8e8 < min(top[0]) < 3e9 and 0 < min(top[1]) < 1e5:
        return Layout(first + 2, kinds, rate=min(top[1]), start=min(top[0]))
    return Layout(first, kinds)


def _padded(row: list[str], width: int) -> list[str]:
    return [*row, *[""] * width][:width]


def _gives_units(key: str) -> bool:
    return bool(re.fullmatch(r"((vertical|y|engineering)[ _]?)?units?([ _]label)? *[:=]?", key, re.I))


def _are_units(row: list[str]) -> bool:
    cells = [cell for cell in row if cell.strip("-") and kind_of(cell) != "number"]
    units = [cell[0] in "([" or is_known(cell) or bool(unit_seconds(cell)) for cell in cells]
    return 2 * sum(units) >= len(cells) and (
        bool(cells) or not any(map(kind_of, filter(lambda cell: cell.strip("-"), row)))
    )


def _declared_rate(settings: Rows) -> float | None:
    for match in filter(None, (_SETTING.search("\t".join(row)[:2000]) for row in settings)):
        number, unit = float(match["number"].replace(",", ".")), match["before"] or match["spelled"] or match["after"]
        if number > 0 and (match["rate"] or match["worded"]) and not unit_seconds(unit):
            return number * _PREFIXES.get(unit[:1] if re.match(r".(Hz|Sa|S/|sps|S$)", unit, re.I) else "", 1)
        if number > 0 and (seconds := unit_seconds(unit or "s")):
            return float(f"{1 / (number * seconds):.12g}")
    return None

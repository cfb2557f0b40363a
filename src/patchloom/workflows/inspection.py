"""`inspect`: what a recording holds, and a patch that would suit it."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from patchloom.data.account import Account
from patchloom.data.grid import GAP_STEPS
from patchloom.data.lengths import describe_duration, describe_length, describe_rate
from patchloom.data.recording import Recording, Track
from patchloom.data.shaft import FAULTS, Shaft
from patchloom.errors import InputError, check_positive, listed
from patchloom.features.periods import dominant_periods
from patchloom.feedback import few_notes
from patchloom.reading.files import find_recordings, holds_traces, read_table
from patchloom.reading.options import ReadOptions, require_column
from patchloom.reading.pieces import is_large, read_pieces
from patchloom.reading.recordings import as_recording, unless_manifest
from patchloom.reading.speed import speed_in_rpm
from patchloom.reading.table import Table, as_table, is_table
from patchloom.reading.tables import table_parts
from patchloom.store.paths import is_path
from patchloom.windows.layouts.encoding import are_sparse
from patchloom.workflows.recording_plot import plot_recording

if TYPE_CHECKING:
    from patchloom.windows.diagnosis import Diagnosis

_TOKEN_BUDGET = 512  # in one window


@dataclass
class Channel:
    name: str
    unit: str | None
    rate_hz: float | None  # None where the clock is irregular or unknown
    typical_step_s: float | None
    periods: list[float]  # the strongest first: seconds, or samples where there is no rate
    samples: int = 0  # that hold a value
    missing: int = 0
    first: float | None = None
    mean: float | None = None
    min: float | None = None
    max: float | None = None
    gaps: int = 0
    longest_gap_s: float = 0.0

    def add(self, values: np.ndarray, gaps: np.ndarray) -> None:
        present = values[~np.isnan(values)] if np.isnan(values.sum()) else values
        self.missing, self.gaps = self.missing + len(values) - len(present), self.gaps + len(gaps)
        self.longest_gap_s = float(gaps.max(initial=self.longest_gap_s))
        if len(present):
            self.first = float(present[0]) if self.first is None else self.first
            self.samples += len(present)
            before = self.mean or 0.0
            self.mean = before + (float(present.mean(dtype=np.float64)) - before) * len(present) / self.samples
            self.min = min(float(present.min()), np.inf if self.min is None else self.min)
            self.max = max(float(present.max()), -np.inf if self.max is None else self.max)


@dataclass
class Suggestion:
    patch: int | None  # samples of the fastest channel; None for irregular data, which goes in bins
    reason: str
    window: int | None = None
    tokens: int | None = None  # in a window, for each channel
    attention: int | None = None  # pairs of tokens


@dataclass
class Inspection:
    """Print it, take `to_dict()`, or `plot` it."""

    path: str
    channels: list[Channel]
    start: str | None
    seconds: float | None
    annotations: dict[str, int]
    suggestion: Suggestion
    account: Account  # what became of every column, and of the rows that were skipped
    head: Recording = field(repr=False)  # all of it, or the first piece of a large file
    shaft: Shaft = Shaft()  # noqa: RUF009
    diagnoses: "dict[str, Diagnosis]" = field(default_factory=dict, repr=False)  # by channel, if the speed is given

    def to_dict(self) -> dict[str, Any]:
        channels = list(map(asdict, self.channels))
        for channel in channels:
            if (found := self.diagnoses.get(channel["name"])) and found.strengths:
                channel |= {"fault_frequencies": found.strengths, "likely_fault": found.likely}
        result: dict[str, Any] = {"path": self.path, "channels": channels}
        result |= {name: getattr(self, name) for name in ("start", "seconds", "annotations")}
        return result | {"suggestion": asdict(self.suggestion)} | self.account.to_dict()

    def __str__(self) -> str:
        def row(channel: Channel) -> dict[str, Any]:
            step, clock = channel.typical_step_s, describe_rate(channel.rate_hz) if channel.rate_hz else None
            return {
                "channel": channel.name,
                "unit": channel.unit,
                "rate": clock or (step and f"irregular, about {describe_duration(step)}"),
                **{name: f"{getattr(channel, name):,}" for name in ("samples", "missing")},
                "gaps": f"{channel.gaps:,} (up to {describe_duration(channel.longest_gap_s)})" if channel.gaps else "0",
                **{name: getattr(channel, name) for name in ("min", "mean", "max")},
                "periods": ", ".join(describe_duration(each) if step else f"{each:.4g}" for each in channel.periods)
                or None,
            }

        table = pd.DataFrame(map(row, self.channels)).astype(object)
        table = table.map(lambda cell: "-" if pd.isna(cell) else f"{cell:.5g}" if isinstance(cell, float) else cell)
        lasting = "no sampling rate; give rate" if self.seconds is None else describe_duration(self.seconds)
        title = f"{self.path}: {lasting}" + (f" from {self.start}" if self.start else "")
        lines = [title, table.to_string(index=False, max_rows=80), *_account_lines(self.account)]
        if self.annotations:
            counts = [f"{label} ({count:,})" for label, count in list(self.annotations.items())[:20]]
            lines.append(f"Annotations: {', '.join(counts)}")
        lines += [f"{name}: {found}" for name, found in self.diagnoses.items() if found.strengths]
        advice, rate = self.suggestion, self.head.rate
        if advice.patch is None or advice.window is None:
            return "\n".join([*lines, f"Suggested tokenizer: bins or events, since {advice.reason}"])
        lines.append(f"Suggested patch: {describe_length(advice.patch, rate)}, {advice.reason}")
        cost = f"attention compares {advice.attention:,} pairs instead of {advice.window**2:,}"
        lines.append(f"A window of {describe_length(advice.window, rate)} is then {advice.tokens:,} tokens, and {cost}")
        return "\n".join(lines)

    __repr__ = __str__

    def plot(self, path: str | Path) -> None:
        """Draw the signal with the suggested patches, its spectrum and its envelope spectrum, as PNG, SVG or PDF."""
        plot_recording(self.head, self.suggestion.patch, self.shaft, self.diagnoses, Path(path))


def _account_lines(account: Account) -> list[str]:
    columns: dict[tuple[str, str], list[str]] = {}
    for name, role, reason, _ in account.columns:
        columns.setdefault((role, reason), []).append(name or "(no name)")
    lines = [f"  {role}: {listed(names, 40)}; {reason}" for (role, reason), names in columns.items()]
    skipped = [f"  {rows:,}: {reason} ({first})" for rows, reason, first, _ in account.skipped]
    return [*["Columns:"] * bool(lines), *lines, *["Rows left out:"] * bool(skipped), *skipped]


def inspect(
    source: Any, *, rpm: float | str | None = None, label: str | None = None, group: str | None = None, **options: Any
) -> Inspection:
    """Describe a recording, in bounded memory however large its file. Options are those of `read_dataset`.

    Of a table with several devices or groups, it is the first. With `rpm` and any of a bearing's fault frequencies
    `bpfo`, `bpfi`, `bsf` and `ftf`, as multiples of the shaft's speed, it also names the likely fault.
    """
    speed_channel = rpm if isinstance(rpm, str) else None
    shaft = Shaft.of({"rpm": None if speed_channel else rpm} | {name: options.pop(name, None) for name in FAULTS})
    if rpm is None and any(shaft):
        raise InputError("fault frequencies are multiples of the shaft's speed, so they need rpm")
    reading, channels = ReadOptions(**options), dict[str, Channel]()
    head, ends, rows, begin, account = None, dict[str, float](), 0, np.inf, Account()
    with few_notes():
        for piece, of_piece in _first_device(source, reading, label, group):
            head, units, rows, account = head or piece, piece.units, rows + len(piece), (account + of_piece).summed()
            delay = 0.0 if piece.clock.origin is None or piece is head else head.clock.seconds(piece.clock.origin)
            for track in piece.tracks:
                if new := [name for name in track.names if name not in channels]:
                    rate, step = None if track.irregular else track.rate, track.rate and 1 / track.rate
                    for name in new:
                        periods = [] if track.irregular else dominant_periods(track.values[track.names.index(name)])
                        periods = [period * (step or 1) for period in periods]
                        channels[name] = Channel(name, units[name], rate, step, periods)
                gaps, end = _gaps(track, delay, ends.get(track.names[0]))
                begin = min(begin, delay + float(track.seconds(np.array(0))))
                for name, values in zip(track.names, track.values, strict=True):
                    channels[name].add(values, gaps)
                    ends[name] = end
    assert head is not None
    seconds = head.rate and max(ends.values()) - begin + 1 / head.rate
    start = None if head.clock.origin is None else str(head.clock.stamps(np.array([begin]))[0])
    marks = {} if head.annotations is None else head.annotations["label"].value_counts().to_dict()
    diagnoses = {}
    if speed_channel is not None:
        shaft = shaft._replace(rpm=float(speed_in_rpm(head, speed_channel).mean()))
    if any(shaft[1:]):
        from patchloom.windows.diagnosis import diagnose  # with torch, which the rest does without

        diagnoses = diagnose(head, shaft, speed_channel)
    advice = _suggestion(head, [channels[name] for name in head.main.names], rows, shaft.rpm or None)
    return Inspection(
        head.source, list(channels.values()), start, seconds, marks, advice, account, head, shaft, diagnoses
    )


def _first_device(
    source: Any, options: ReadOptions, label: str | None, group: str | None
) -> Iterator[tuple[Recording, Account]]:
    """Its pieces, each with the account of all the rows that were read for it."""
    files = find_recordings(source) if is_path(source) else []
    text = [name.casefold() for name in (label, group) if name]
    if is_large(source):
        pieces: Iterable[Recording | Table] = read_pieces(Path(source), options, text)
    elif len(files) == 1 and not holds_traces(files[0]):
        pieces = [unless_manifest(read_table(files[0], text), files[0])]
    else:
        pieces = [as_table(source, "the data") if is_table(source) else as_recording(source, options)]
    first, others = None, Account()
    for piece in pieces:
        if isinstance(piece, Recording):
            yield piece, piece.account
            continue
        labels = label and require_column("label", label, piece.names, piece.source)
        groups = group and require_column("group", group, piece.names, piece.source)
        parts = [part.recording for part in table_parts(piece, options, labels, groups)]
        first = first or parts[0].source
        for other in (part for part in parts if part.source != first):
            which = other.source.removeprefix(piece.source).strip(" ()")
            rows = max(map(len, other.tracks))
            others = others.skipping(rows, "they are of other devices, which are read apart", which).summed()
        for recording in (part for part in parts if part.source == first):
            yield recording, recording.account + others
            others = Account()


def _gaps(track: Track, delay: float, before: float | None) -> tuple[np.ndarray, float]:
    """The seconds of each gap since the sample at `before`, and the time of the last sample."""
    step = 1 / (track.rate or 1)
    if track.times is None:
        return np.empty(0), (-step if before is None else before) + len(track) * step
    steps = np.diff(track.times, prepend=track.times[0] if before is None else before - delay)
    return steps[steps > (10 if track.irregular else GAP_STEPS) * step], float(track.times[-1] + delay)


def _suggestion(head: Recording, fastest: list[Channel], length: int, rpm: float | None) -> Suggestion:
    if are_sparse([head]):
        return Suggestion(None, "the clock is too irregular for patches")
    rate = head.rate or 1
    strongest = [channel.periods[0] * rate for channel in fastest if channel.periods]
    slowest = max((period * rate for channel in fastest for period in channel.periods), default=0)
    if rpm is not None and head.rate:
        turn = 60 * rate / check_positive("rpm", rpm)
        patch, slowest, reason = turn / 4, turn, f"a quarter of a revolution at {rpm:,g} rpm"
    elif strongest:
        patch = float(np.quantile(strongest, 0.5, method="lower"))
        cycles = int(np.ceil(8 / patch))  # a handful of samples has no shape to tell
        reason = f"{'one period' if cycles == 1 else f'{cycles} periods'} of the strongest rhythm"
        patch *= cycles
    else:
        patch = 2 ** round(np.log2(np.clip(length**0.5 / 8, 8, 256)))
        reason = "by the length alone, as no rhythm stands out"
    window = min(length, round(max(16 * patch, 4 * slowest)))
    if window / patch > _TOKEN_BUDGET:
        patch, reason = window / _TOKEN_BUDGET, f"grown from {reason} to keep a window within {_TOKEN_BUDGET} tokens"
    elif patch > window / 4:
        patch, reason = window / 4, "a quarter of this short recording"
    size = max(1, int(np.ceil(patch - 0.5)))
    tokens = -(-window // size)
    return Suggestion(size, reason, window, tokens, tokens**2)

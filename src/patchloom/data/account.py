"""What became of every column and row of a file."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from patchloom.errors import listed
from patchloom.feedback import note


class Fate(NamedTuple):
    name: str
    role: str  # "time", "channel", "label", "key", "unit", "quality" or "ignored"
    reason: str
    expected: bool = True  # if not, the user gets a note


class Skipped(NamedTuple):
    rows: int
    reason: str
    first: str  # the first of them, or its place
    expected: bool = False


@dataclass(frozen=True)
class Account:
    columns: tuple[Fate, ...] = ()
    skipped: tuple[Skipped, ...] = ()

    def __add__(self, other: "Account") -> "Account":
        return Account(self.columns + other.columns, self.skipped + other.skipped)

    def with_fates(self, fates: Iterable[Fate]) -> "Account":
        """These replace the fates of the same name."""
        return Account(tuple({fate.name: fate for fate in (*self.columns, *fates)}.values()), self.skipped)

    def skipping(self, rows: int, reason: str, first: str, expected: bool = False) -> "Account":
        return self + Account(skipped=(Skipped(int(rows), reason, first[:60], expected),)) if rows else self

    def summed(self) -> "Account":
        """With one entry for each column and for each reason, as when a file was read in pieces."""
        totals: dict[str, Skipped] = {}
        for skip in self.skipped:
            earlier = totals.get(skip.reason)
            totals[skip.reason] = skip if earlier is None else earlier._replace(rows=earlier.rows + skip.rows)
        return Account(self.with_fates(()).columns, tuple(totals.values()))

    def announce(self, source: str) -> None:
        """Give a note for each column and row that was left out unexpectedly."""
        reasons: dict[str, list[str]] = {}
        for fate in self.columns:
            if not fate.expected:
                reasons.setdefault(fate.reason, []).append(fate.name or "a column with no name")
        for reason, names in reasons.items():
            note(f"{source}: {listed(names, 6)} is not taken as a channel: {reason}", kind=reason[:24])
        for rows, reason, first, expected in self.summed().skipped if self.skipped else ():
            if not expected:
                note(f"{source}: {rows:,} {'row is' if rows == 1 else 'rows are'} left out: {reason} ({first})", reason)

    def to_dict(self) -> dict[str, list[dict[str, Any]]]:
        return {
            "columns": [{"name": name, "role": role, "reason": reason} for name, role, reason, _ in self.columns],
            "skipped": [{"rows": rows, "reason": reason, "first": first} for rows, reason, first, _ in self.skipped],
        }

"""A score beside a baseline, by group and by class, with notes on what weakens it."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from patchloom.errors import InputError
from patchloom.scoring.plots import Picture
from patchloom.scoring.reports import write_report
from patchloom.scoring.tables import check_output, write_tables

_MEMBERS = "Members, scored on the validation data that chose their weights"


@dataclass
class Evaluation:
    """Print it, index it (`result["accuracy"]`), or take `to_dict()`."""

    scores: dict[str, float]
    baseline_name: str
    baseline: dict[str, float]
    count: int
    unit: str  # what was counted: "windows", "cases", "images", "forecasts" or "samples"
    per_group: pd.DataFrame | None = None
    per_class: pd.DataFrame | None = None
    per_channel: pd.DataFrame | None = None
    split: str | None = None
    notes: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # why each input that was left out could not be read
    details: pd.DataFrame | None = None  # the answers, forecasts or scores that a report draws
    pictures: list[Picture] = field(default_factory=list)
    others: dict[str, dict[str, float]] = field(default_factory=dict)  # more scores to compare with, by name
    rows: pd.DataFrame | None = None  # each scored case or window with its label and answer, the worst first
    members: pd.DataFrame | None = None  # the model's `members_`
    per_file: pd.DataFrame | None = None

    def __getitem__(self, name: str) -> float:
        return self.scores[name]

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {
            name: getattr(self, name) for name in ("members", "per_class", "per_channel", "per_group", "per_file")
        }
        return {name: table for name, table in tables.items() if table is not None}

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON: an undefined score is None."""

        def plain(scores: dict[str, float]) -> dict[str, float | None]:
            return {name: float(score) if np.isfinite(score) else None for name, score in scores.items()}

        result: dict[str, Any] = {"scores": plain(self.scores)}
        result["baseline"] = {"name": self.baseline_name, **plain(self.baseline)}
        result["others"] = {name: plain(scores) for name, scores in self.others.items()}
        result |= {name: getattr(self, name) for name in ("count", "unit", "split", "notes", "unread")}
        for name, table in self.tables().items():
            result[name] = json.loads(table.reset_index().to_json(orient="records", double_precision=15))
        return result

    def summary(self) -> pd.DataFrame:
        rows = {"model": self.scores, self.baseline_name: self.baseline} | self.others
        return pd.DataFrame(rows.values(), list(rows)).dropna(axis=1, how="all")

    def write_rows(self, path: str | os.PathLike[str]) -> None:
        """Write `rows` as CSV, Parquet or JSON Lines. Paths are relative to that file, so it is a manifest too."""
        if self.rows is None:
            raise InputError("only a classifier, a regressor or an image model has scored rows to write")
        check_output(out := Path(path), sources := self.rows["path"].unique())
        moved = {source: os.path.relpath(source, out.parent) for source in sources}
        write_tables([self.rows.assign(path=self.rows["path"].map(moved))], out)

    def report(self, path: str | os.PathLike[str], title: str = "patchloom report") -> None:
        """Write the scores and a picture of the answers as one self-contained HTML file."""
        scored = f"Scored on {self.count:,} {self.unit}: {self.split or 'the data given'}."
        tables = {"Beside the baseline": self.summary().T.rename_axis("score")}
        for name, table in self.tables().items():
            tables[_MEMBERS if name == "members" else name.replace("_", " ").capitalize()] = table
        write_report(Path(path), title, scored, self.notes + self.unread[:20], tables, self.pictures, self.details)

    def __str__(self) -> str:
        style = {"float_format": "{:.4g}".format, "max_rows": 40, "na_rep": "-"}
        blocks = [table.reset_index().to_string(index=False, **style) for table in self.tables().values()]
        split = f": {self.split}" if self.split else ""
        blocks.append(f"Scored on {self.count:,} {self.unit}{split}\n{self.summary().to_string(**style)}")
        if self.members is not None:
            blocks[0] = f"{_MEMBERS}\n{blocks[0]}"
        return "\n\n".join(blocks) + "".join(f"\nNote: {note}" for note in self.notes)

    __repr__ = __str__


def trained_on_note(seen: int, count: int, unit: str = "recordings") -> list[str]:
    return [f"{seen:,} of these {count:,} {unit} were trained on, so this score flatters"] if seen else []

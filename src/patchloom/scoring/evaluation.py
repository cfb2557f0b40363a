"""A score beside a baseline, by group and by class, with notes on what weakens it."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from patchloom.scoring.plots import Picture
from patchloom.scoring.reports import write_report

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
    picture: Picture | None = None
    members: pd.DataFrame | None = None  # the model's `members_`

    def __getitem__(self, name: str) -> float:
        return self.scores[name]

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {name: getattr(self, name) for name in ("members", "per_class", "per_channel", "per_group")}
        return {name: table for name, table in tables.items() if table is not None}

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON: an undefined score is None."""

        def plain(scores: dict[str, float]) -> dict[str, float | None]:
            return {name: float(score) if np.isfinite(score) else None for name, score in scores.items()}

        result: dict[str, Any] = {"scores": plain(self.scores)}
        result["baseline"] = {"name": self.baseline_name, **plain(self.baseline)}
        result |= {name: getattr(self, name) for name in ("count", "unit", "split", "notes", "unread")}
        for name, table in self.tables().items():
            result[name] = json.loads(table.reset_index().to_json(orient="records", double_precision=15))
        return result

    def summary(self) -> pd.DataFrame:
        return pd.DataFrame([self.scores, self.baseline], ["model", self.baseline_name]).dropna(axis=1, how="all")

    def report(self, path: str | os.PathLike[str], title: str = "patchloom report") -> None:
        """Write the scores and a picture of the answers as one self-contained HTML file."""
        scored = f"Scored on {self.count:,} {self.unit}: {self.split or 'the data given'}."
        tables = {"Beside the baseline": self.summary().T.rename_axis("score")}
        for name, table in self.tables().items():
            tables[_MEMBERS if name == "members" else name.replace("_", " ").capitalize()] = table
        write_report(Path(path), title, scored, self.notes + self.unread[:20], tables, self.picture, self.details)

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

"""What the workflows ask of a classifier, a regressor or a pretrained model: its rows and its score."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import replace
from functools import cache
from itertools import chain, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import pandas as pd

from patchloom.data.labels import label_key, spelling_key
from patchloom.data.shaft import Shaft
from patchloom.data.windows import Windows
from patchloom.errors import InputError, listed
from patchloom.members.names import TRANSFORMER
from patchloom.models.job import Request
from patchloom.models.sensor_job import SensorJob, with_path
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.labelled.datasets import as_dataset, read_dataset
from patchloom.reading.pieces import is_large
from patchloom.scoring.evaluation import Evaluation, trained_on_note
from patchloom.scoring.levels import as_levels
from patchloom.scoring.metrics import worst_first
from patchloom.store.paths import are_paths
from patchloom.store.resume import ResumeStore
from patchloom.windows.classes import Classes
from patchloom.windows.mistakes import SHOWN, gallery, places

if TYPE_CHECKING:
    from torch import Tensor

    from patchloom.runtime.tracing import Trace
    from patchloom.windows.estimator import WindowModel  # noqa: F401
    from patchloom.windows.pretrainer import Pretrainer

LABELLING = ("label", "group", "classes", "background")


class Answered(NamedTuple):
    """One part of the test data."""

    known: pd.DataFrame  # for each window or whole case: where it is, its `truth` and its `group`
    answers: dict[str, pd.DataFrame]  # of the "model", and of members alone by name
    windows: Windows  # the first of each row
    notes: list[str]


class WindowJob(SensorJob["WindowModel"]):
    takes = ("embed", "quantiles")

    def check(self, request: Request) -> None:
        super().check(request)
        if request.quantiles is not None:
            if request.embed:
                raise InputError("quantiles are of a prediction, not of an embedding")
            self.model.predictor_.state.target.quantiles(np.zeros(1), as_levels(request.quantiles))

    def configured(self, options: dict[str, Any]) -> WindowJob:
        shaft = {name: options.pop(name) for name in Shaft._fields if name in options}
        super().configured(options)
        return type(self)(self.model.with_shaft(**shaft)) if shaft else self

    @property
    def normal_label(self) -> Any:
        target = self.model.predictor_.state.target
        return target.labels[target.normal] if isinstance(target, Classes) and target.normal is not None else None

    def _at_quantiles(self, table: pd.DataFrame, quantiles: Any) -> pd.DataFrame:
        """A row for each level, as a forecaster gives."""
        if quantiles is None:
            return table
        levels, target = as_levels(quantiles), self.model.predictor_.state.target
        long = table.loc[table.index.repeat(len(levels))].reset_index(drop=True)
        long.insert(long.columns.get_loc("value"), "quantile", np.resize(levels, len(long)))
        return long.assign(value=target.quantiles(table["value"].to_numpy(np.float64), levels).ravel())

    def rows(self, files: list[Path], request: Request) -> Iterator[pd.DataFrame]:
        predictor, layout = self.model.predictor_, self.model.predictor_.state.layout
        if not request.joined and layout.regular and is_large(file := files[0]):
            if request.embed or request.per == "case":
                raise InputError(f"{file} is too large to hold, so it is answered window by window, with no embedding")
            for table in predictor.rows_in_pieces(file, **request.reading):
                yield with_path(self._at_quantiles(table, request.quantiles), file)
            return
        data = self.read(files, request)
        short = not layout.regular or max(map(len, data.recordings)) <= 2 * layout.window
        per_case = request.per == "case" or (request.per == "auto" and (data.listed or (layout.whole_cases and short)))
        table = self._at_quantiles(predictor.table(data, not per_case, request.embed), request.quantiles)
        table.attrs = {"per_case": per_case}
        yield table

    def tables_of_parts(
        self, parts: list[list[Path]], request: Request, store: ResumeStore | None, executor: Executor | None
    ) -> Iterator[pd.DataFrame]:
        """By default each case gets a row only if that suits every part. Otherwise all get a row for each window."""
        compute = super().tables_of_parts
        if request.per == "auto" and len(parts) > 1:
            # The first part goes alone, since it usually settles the matter. A large file is always alone in its part.
            tables = chain.from_iterable(compute(some, request, store, executor) for some in (parts[:1], parts[1:]))
            small = not any(len(part) == 1 and is_large(part[0]) for part in parts)
            cases = list(takewhile(lambda table: table.attrs.get("per_case"), tables)) if small else []
            if len(cases) == len(parts):
                return iter(cases)
            request = replace(request, per="window")
        return compute(parts, request, store, executor)

    def embeddings(self, query: Any) -> pd.DataFrame:
        predictor = self.model.predictor_
        return predictor.table(predictor.cases(query), per_window=False, embed=True).assign(error=None)

    def labelled(self, data: Any, y: Any, groups: Any, options: dict[str, Any]) -> Dataset:
        predictor = self.model.predictor_
        return read_labelled(data, y, groups, predictor.state.labelling | predictor.reading() | options)

    def evaluate(self, data: Any, y: Any, groups: Any, options: dict[str, Any]) -> Evaluation:
        self.model = self.in_torch()
        return self.score([self.answers(self.labelled(data, y, groups, options))])

    def answers(self, data: Dataset, own_split: bool = False) -> Answered:
        """`own_split` says that recordings shared with the training data were cut apart from it, with a gap."""
        data.check_labelled()
        predictor, state = self.model.predictor_, self.model.predictor_.state
        corpus = state.layout.corpus(data.recordings)
        windows, truth = self.model.labelled_windows(state.layout, corpus, data.segments)
        if not len(windows):
            raise InputError("the labelled parts of the data hold no values")
        case, first = (
            np.unique(windows.case, return_index=True) if state.layout.whole_cases else (windows.case, slice(None))
        )
        predictor.note_assumed_speed(data.recordings)
        alone = [name for name in (state.standard, TRANSFORMER) if name in state.members and len(state.members) > 1]
        answers = {}
        for name, found in zip(["model", *alone], predictor.compared(windows, alone).swapaxes(0, 1), strict=True):
            found = state.target.per_case(found, windows) if state.layout.whole_cases else found
            answers[name] = pd.DataFrame(state.target.scored_columns(found))
        known = {"truth": truth[first], "group": data.segments["group"].to_numpy()[case]}
        table = places(data, corpus, windows, state.layout.whole_cases).assign(**known)
        return Answered(
            table, answers, windows[first], self._caveats(table, data, predictor.count_seen(corpus.signals), own_split)
        )

    def _caveats(self, table: pd.DataFrame, data: Dataset, seen: int, own_split: bool) -> list[str]:
        state = self.model.predictor_.state
        trained = set(map(spelling_key, state.groups))
        tested = table["group"].dropna().unique()
        groups = sorted(label_key(group) for group in tested if spelling_key(group) in trained)
        numbered = "group" in state.labelling and all(map(str.isdecimal, groups))
        if groups and (seen or not numbered):
            return [f"group {listed(groups)} was seen in training, so this score says little about new ones"]
        if groups:  # a file of other machines often numbers them from 1 again
            doubt = "if those are the same machines or people, this score says little about new ones"
            return [f"the training data also has a group {listed(groups, 5)}; {doubt}"]
        return [] if own_split else trained_on_note(seen, len(data.recordings))

    def score(self, parts: list[Answered], notes: list[str] | None = None) -> Evaluation:
        """The baseline is the standard method alone, where the model has one."""
        state, members = self.model.predictor_.state, self.model.predictor_.network.members
        known = pd.concat([part.known for part in parts], ignore_index=True)
        unit = "cases" if state.layout.whole_cases else "windows"
        tables = {
            name: known.join(pd.concat([part.answers[name] for part in parts], ignore_index=True))
            for name in parts[0].answers
        }
        result = state.target.score(answers := tables.pop("model"), unit)
        others = {
            members[name].title or f"{name} alone": state.target.score(table, unit).scores
            for name, table in tables.items()
        }
        result.others = others | {result.baseline_name: result.baseline}
        result.baseline_name = members[state.standard].title if state.standard in tables else result.baseline_name
        result.baseline = result.others.pop(result.baseline_name)
        result.notes = list(
            dict.fromkeys([*(note for part in parts for note in part.notes), *(notes or ()), *result.notes])
        )

        rows = worst_first(answers)
        if len(worst := (rows[~rows["right"]] if "right" in rows else rows).head(SHOWN)):
            windows = [(part.windows, row) for part in parts for row in range(len(part.known))]
            samples = [windows[row][0].take(np.array([windows[row][1]]))[0] for row in worst.index]
            result.pictures.append(gallery(worst, samples, self.model.channels_, self.model.rate_))
        result.rows = rows.reset_index(drop=True)
        return result

    def export_trace(self) -> Trace:
        predictor, target = self.model.predictor_, self.model.predictor_.state.target
        exported = predictor.on_cpu()
        layout, blend = predictor.regular_layout("be exported"), exported.network
        blend.require("exports")
        import torch

        scaled, finish = layout.scaling("cpu"), target.finishing("cpu")
        predictor.note_assumed_speed([])

        def function(x: Tensor) -> tuple[Tensor, ...]:
            x = scaled(torch.nn.functional.pad(x, (layout.lead, 0), value=torch.nan))
            shaft = torch.tensor([layout.shaft], dtype=torch.float64).expand(x.shape[0], -1)
            embed = cache(lambda member: member.embed(x, shaft))
            answers = finish(exported.blended(lambda member: member.from_embedding(embed(member)), shaft))
            return answers if target.outputs > 1 else answers[:, 0], torch.cat(list(map(embed, exported.embedded)), 1)

        return self.exported(blend, function, [target.output_name, "embeddings"], **target.about_export())


class PretrainedJob(WindowJob):
    def evaluate(self, data: Any, y: Any, groups: Any, options: dict[str, Any]) -> Evaluation:
        return cast("Pretrainer", self.model).reconstruction(self.labelled(data, y, groups, options))


def has_label_columns(data: Any, y: Any) -> bool:
    return y is None and (are_paths(data) or isinstance(data, pd.DataFrame))


def read_labelled(data: Any, y: Any, groups: Any, options: dict[str, Any]) -> Dataset:
    """The options are those of `read_dataset`."""
    if "normal" in options:
        raise InputError("normal is for a detector")
    if has_label_columns(data, y):
        data = read_dataset(data, **options)
    return as_dataset(data, y, groups, **{name: value for name, value in options.items() if name not in LABELLING})

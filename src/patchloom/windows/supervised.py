"""What the classifier and the regressor share: fitting members on labelled windows, and answering for cases."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from patchloom.data.labels import label_key
from patchloom.data.lengths import Length
from patchloom.devices import resolve_device
from patchloom.members.blend import fit_blend, refit_blend
from patchloom.members.member import choose_members
from patchloom.models.options import SensorOptions
from patchloom.models.predictor import remember
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.labelled.datasets import as_dataset, has_a_case_per_row
from patchloom.reading.labelled.screening import screened
from patchloom.reading.table import is_table
from patchloom.scoring.splits import hold_out
from patchloom.windows.encoding import are_sparse
from patchloom.windows.estimator import TrainingWindows, WindowModel
from patchloom.windows.event_layouts import BinLayout, EventLayout
from patchloom.windows.layout import WindowLayout
from patchloom.windows.member import WindowTask
from patchloom.windows.patch_layout import PatchLayout
from patchloom.windows.predictor import MEMBERS
from patchloom.windows.targets import Examples, Target

_EVENT_LAYOUTS: dict[Any, type[WindowLayout]] = {"bins": BinLayout, "events": EventLayout}
_VALIDATION_PARTS, _MOST_VALIDATED = 5, 2000  # windows


@dataclass(eq=False, repr=False, kw_only=True)
class SupervisedModel(WindowModel):
    tokenizers = (*SensorOptions.tokenizers, *_EVENT_LAYOUTS)

    members: str | Sequence[str] = "auto"
    max_tokens: int = 512
    causal: bool = False
    history: Length = "auto"

    def _target(self, data: Dataset, cut: TrainingWindows) -> Target:
        raise NotImplementedError

    def training_data(self, X: Any, y: Any = None, groups: Any = None, **options: Any) -> Dataset:
        data = as_dataset(X, y, groups, **options).with_rate(self.rate)
        data.check_labelled()
        return data if data.whole else screened(data, self.has_classes)  # a part was screened with its whole

    def layout_type(self, data: Dataset) -> type[WindowLayout]:
        if (source := self.source()) is not None:
            return type(source.predictor_.state.layout)
        if self.tokenizer == "auto" and are_sparse(data.recordings):
            return BinLayout
        return _EVENT_LAYOUTS.get(str(self.tokenizer), PatchLayout)

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """Train on a `Dataset`, on labelled files, or on cases with a label `y` (and a group) each.

        Cases are a (cases, channels, time) array, or a list of recordings, tables or (channels, time) arrays.
        """
        with self._fitting() as run:
            data, earlier = self.training_data(X, y, groups), self.earlier()
            cut = self._training_windows(data, earlier)
            layout, target, device = cut.layout, self._target(data, cut), resolve_device(self.device)
            start = (earlier.transformer, earlier.state.target) if earlier else None
            parts, total = self._examples(data, cut, target), layout.count_windows(data.whole or data)
            task = WindowTask(self, layout, target, *parts, total, start, run, device)
            members = [kind(layout, target.outputs).to(device) for kind in choose_members(self.members, MEMBERS, task)]
            blend, outputs = fit_blend(members, task)
            refit_blend(blend, task)

            trained = set(earlier.state.groups if earlier else ())
            trained |= set(map(label_key, data.segments["group"].dropna().unique()))
            seen = remember(layout, cut.corpus.signals, earlier)
            fields: dict[str, Any] = {"target": target.calibrated(outputs, task.validation), "groups": sorted(trained)}
            if y is not None and len(getattr(X, "shape", ())) > 1:
                fields |= {"features": X.shape[1], "per_instant": is_table(X) and not has_a_case_per_row(X, y)}
            state = self._state_type(blend.contributions, seen, data.read_options, layout=layout, **fields)
            self.predictor_ = self._predictor_type(state, blend)
        return self

    def _examples(self, data: Dataset, cut: TrainingWindows, target: Target) -> tuple[Examples, Examples, Examples]:
        """All of them, the training part and the validation part, which is held out as the final score's data is."""
        layout, everything = cut.layout, target.examples(cut.windows, cut.labels)
        if split := hold_out(data, _VALIDATION_PARTS, layout.window, layout.schema.rate, self.has_classes):
            parts = (self.labelled_windows(layout, cut.corpus, part) for part in (split.train, split.test))
            training, validation = (target.examples(*part) for part in parts)
            if target.can_learn_from(training) and (count := len(validation.targets)):
                return everything, training, validation.take(slice(None, None, 1 + count // _MOST_VALIDATED))
        return everything, everything, everything.take(slice(0))

    def _answers(self, X: Any, y: Any = None) -> np.ndarray:
        """For each case; or for each row of a table, if that is what the labels `y` were or are given for."""
        predictor = self._fitted
        per_row = is_table(X) and not self._has_a_case_per_row(X)
        if per_row and (predictor.state.per_instant if y is None else len(y) == len(X) > 1):
            return self._per_instant(X)
        return predictor.per_case(self._case_windows(X))

    def _per_instant(self, table: Any) -> np.ndarray:
        """Each row takes the answer of the window that is nearest to it."""
        predictor, layout = self.predictor_, self.predictor_.state.layout
        data = as_dataset(table, np.arange(len(table)), **predictor.reading())  # each row is a case with its number
        corpus, source = layout.corpus(data.recordings), data.segments["recording"].to_numpy()
        windows = layout.windows(corpus, Dataset(data.recordings).segments)
        marks = windows.start + predictor.state.target.place(layout.window)
        nearest = np.searchsorted((marks[1:] + marks[:-1]) / 2, corpus.spans(data.segments)[0])
        first, after = (np.searchsorted(windows.case, source, side) for side in ("left", "right"))
        rows = pd.Series(nearest.clip(first, after - 1), data.labels)
        rows = rows.reindex(range(len(table))).ffill().bfill()  # rows that reading left out take a neighbour's answer
        return predictor.answers(windows)[rows.to_numpy(np.int64)]

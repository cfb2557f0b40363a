"""What the classifier and the regressor share: fitting members on labelled windows, and answering for cases."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from msgspec import structs

from patchloom.data.labels import label_key
from patchloom.data.lengths import Length
from patchloom.models.options import SensorOptions
from patchloom.models.predictor import remember
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.labelled.datasets import as_dataset, has_a_case_per_row
from patchloom.reading.labelled.screening import screened
from patchloom.reading.speed import speed_in_rpm
from patchloom.reading.table import is_table
from patchloom.runtime.weights import Weights
from patchloom.scoring.splits import Split, hold_out
from patchloom.windows.estimator import TrainingWindows, WindowModel
from patchloom.windows.layouts.base import WindowLayout
from patchloom.windows.layouts.encoding import are_sparse
from patchloom.windows.layouts.events import BinLayout, EventLayout
from patchloom.windows.layouts.patches import PatchLayout
from patchloom.windows.predictor import FAMILIARITY, WindowPredictor
from patchloom.windows.targets import Examples, Target

if TYPE_CHECKING:
    from patchloom.training.loop import Run
    from patchloom.windows.members.base import WindowMember, WindowTask

_EVENT_LAYOUTS: dict[Any, type[WindowLayout]] = {"bins": BinLayout, "events": EventLayout}
_VALIDATION_PARTS, _MOST_VALIDATED = 5, 2000  # windows
_WINDOWS_A_MACHINE, _WINDOWS_A_BEARING = 30, 2  # the evidence that one gives, however long it ran


@dataclass(eq=False, repr=False, kw_only=True)
class SupervisedModel(WindowModel):
    tokenizers = (*SensorOptions.tokenizers, *_EVENT_LAYOUTS)
    takes_speed_channel = True

    members: str | Sequence[str] = "auto"
    max_tokens: int = 512
    causal: bool = False
    history: Length = "auto"
    bpfo: float | None = None
    bpfi: float | None = None
    bsf: float | None = None
    ftf: float | None = None

    def _target(self, data: Dataset, cut: TrainingWindows) -> Target:
        raise NotImplementedError

    def training_data(self, X: Any, y: Any = None, groups: Any = None, **options: Any) -> Dataset:
        data = as_dataset(X, y, groups, **options).with_rate(self.rate)
        data.check_labelled()
        if data.whole:  # a part was screened with its whole
            return data
        data = screened(data, self.has_classes)
        if isinstance(self.rpm, str):
            some = data.recordings[:: 1 + len(data.recordings) // 64]
            data.rpm = float(np.median([speed_in_rpm(recording, self.rpm).mean() for recording in some]))
        return data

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
        # Imported here, since a model that is only loaded runs without torch.
        from patchloom.members.blend import fit_blend, refit_blend
        from patchloom.members.member import choose_members
        from patchloom.windows.familiarity import Familiarity
        from patchloom.windows.members.catalogue import MEMBERS

        with self._fitting() as run:
            data, earlier = self.training_data(X, y, groups), self.earlier()
            cut = self._training_windows(data, earlier)
            task = self._task(data, cut, earlier, run)
            layout, target, kinds = cut.layout, task.target, choose_members(self.members, MEMBERS, task)
            task.standard.extend(_standard_method(task, kinds))
            blend, outputs = fit_blend([kind(layout, target.outputs).to(task.device) for kind in kinds], task)
            refit_blend(blend, task)
            if judged := (layout.regular and not self.causal) or layout.has_bins:
                (familiarity := Familiarity(layout).to(task.device)).fit(task)
                blend[FAMILIARITY] = familiarity

            trained = set(earlier.state.groups if earlier else ())
            trained |= set(map(label_key, data.segments["group"].dropna().unique()))
            seen = remember(layout, cut.corpus.signals, earlier)
            fields: dict[str, Any] = {"target": target.calibrated(outputs, task.validation), "groups": sorted(trained)}
            speeds = (shafts := layout.shafts(cut.windows))[:, 0]
            fields |= {"standard": next(iter(task.standard), None), "judges_familiarity": judged}
            fields["bearings"] = tuple(np.unique(shafts[:, 1:], axis=0).tolist())
            fields["speeds_varied"] = layout.speed_channel is None and bool(np.ptp(speeds) > 0.02 * speeds.min())
            if y is not None and len(getattr(X, "shape", ())) > 1:
                fields |= {"features": X.shape[1], "per_instant": is_table(X) and not has_a_case_per_row(X, y)}
            state = self._state_type(blend.contributions, seen, data.read_options, layout=layout, **fields)
            self.predictor_ = self._predictor_type(state, Weights(blend))
        return self

    def _task(self, data: Dataset, cut: TrainingWindows, earlier: WindowPredictor | None, run: Run) -> WindowTask:
        """The validation part is held out as the final score's data is."""
        from patchloom.devices import resolve_device
        from patchloom.windows.members.base import WindowTask

        layout, target = cut.layout, self._target(data, cut)

        def examples(segments: pd.DataFrame, hop: int = layout.hop) -> Examples:
            return target.examples(*self.labelled_windows(structs.replace(layout, hop=hop), cut.corpus, segments))

        everything = target.examples(cut.windows, cut.labels)
        training, validation, trained_on, most = everything, everything.take(slice(0)), data.segments, 0.0
        if split := hold_out(data, _VALIDATION_PARTS, layout.window, layout.schema.rate, self.has_classes):
            first, rest = examples(split.train), examples(split.test)
            if target.can_learn_from(first) and len(rest.targets):
                training, validation = first, rest.take(slice(None, None, 1 + len(rest.targets) // _MOST_VALIDATED))
                trained_on, most = split.train, _most_evidence(split, layout.sees_turns and self.has_classes)

        @cache
        def denser(count: int) -> tuple[Examples, Examples]:
            hop = max(1, layout.window // 10, -(-layout.hop * len(everything.targets) // count))
            if hop >= layout.hop or layout.whole_cases:
                return everything, training
            return examples(data.segments, hop), examples(trained_on, hop)

        independent = min(len(validation.targets), most)
        start = (earlier.transformer, earlier.state.target) if earlier else None
        sizes = independent, denser, layout.count_windows(data.whole or data)
        device = resolve_device(self.device)
        return WindowTask(self, layout, target, everything, training, validation, *sizes, start, run, device)


def _most_evidence(split: Split, of_bearings: bool) -> float:
    """How many independent windows the held-out side is worth at most. Those of one bearing are nearly all alike."""
    if of_bearings:
        return _WINDOWS_A_MACHINE if split.by == "time" else _WINDOWS_A_BEARING * len(split.test)
    return _WINDOWS_A_MACHINE * split.test["group"].nunique() if split.by == "group" else np.inf


def _standard_method(task: WindowTask, kinds: list[type[WindowMember]]) -> list[str]:
    """The name of the member that a user would try first, if any is being fitted."""
    usual = ["ridge", "trees"] if task.options.has_classes and not task.layout.schema.slow else ["trees", "ridge"]
    return [name for name in ["envelope", *usual] if name in (kind.name for kind in kinds)][:1]

"""A fitted model of windows: from recordings to windows, and from their answers back to cases and rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from patchloom.data.labels import label_key
from patchloom.data.recording import Recording
from patchloom.data.shaft import Shaft
from patchloom.data.windows import Windows
from patchloom.devices import few_threads
from patchloom.feedback import note
from patchloom.members.blend import Blend
from patchloom.members.member import TRANSFORMER
from patchloom.models.predictor import FittedState, Predictor
from patchloom.reading.labelled.dataset import Dataset
from patchloom.runtime.scanning import Columns, Memory, Scanner, ScanPlan, moving_count
from patchloom.scoring.occlusion import SensorExplanation, Spectrum, occlude, windows_to_explain
from patchloom.windows.event_layouts import BinLayout, EventLayout
from patchloom.windows.familiarity import Familiarity
from patchloom.windows.layout import WindowNetwork
from patchloom.windows.members.base import WindowMember
from patchloom.windows.members.envelope import ORDERS, BearingPeaks, Envelope
from patchloom.windows.members.ridge import KernelRidge
from patchloom.windows.members.transformer import Transformer
from patchloom.windows.members.trees import SummaryTrees
from patchloom.windows.patch_layout import PatchLayout
from patchloom.windows.targets import Target, mean_per_case

# The transformer comes first.
MEMBERS: list[type[WindowMember]] = [Transformer, KernelRidge, SummaryTrees, Envelope, BearingPeaks]
FAMILIARITY = "familiarity"  # the name under which that module is saved beside the members


class WindowState(FittedState, frozen=True, kw_only=True):
    layout: PatchLayout | BinLayout | EventLayout
    target: Target
    groups: list[str]  # whose labels were trained on
    standard: str | None = None  # the member that is a score's baseline
    judges_familiarity: bool = False
    bearings: tuple[list[float], ...] = ()  # the fault frequencies of each type of bearing in training
    speeds_varied: bool = False  # between the training recordings
    # Set after `fit(X, y)` on an array or a table, for scikit-learn:
    features: int | None = None
    per_instant: bool = False  # y had a label for each row of a table


class WindowPredictor(Predictor[WindowState, Blend[WindowMember]]):
    @classmethod
    def build(cls, state: WindowState) -> Blend[WindowMember]:
        blend = Blend.empty(MEMBERS, state.members, state.layout, state.target.outputs)
        if state.judges_familiarity:
            blend[FAMILIARITY] = Familiarity(state.layout)
        return blend

    @property
    def transformer(self) -> WindowNetwork | None:
        member = self.network.members.get(TRANSFORMER)
        return None if member is None else cast(Transformer, member).network

    def blended(self, output_of: Callable[[WindowMember], Tensor], shaft: Tensor) -> Tensor:
        """The blend's outputs. A type of bearing that was not in training is left to the member for geometry."""
        outputs = self.network.combine(output_of)
        if (carrier := self.network.members.get(BearingPeaks.name)) is None:
            return outputs
        trained = torch.tensor(self.state.bearings, dtype=shaft.dtype, device=shaft.device)
        is_known = ((shaft[:, None, 1:] - trained).abs() <= 0.01 * trained).all(-1).any(-1, keepdim=True)
        return torch.where(is_known, outputs, output_of(carrier))

    def answers(self, windows: Windows) -> np.ndarray:
        """For each window, its probabilities or its value: (windows, outputs)."""
        return self.compared(windows, ())[:, 0]

    def compared(self, windows: Windows, names: Sequence[str]) -> np.ndarray:
        """The answers of the blend, and then of each of these members alone: (windows, 1 + members, outputs)."""
        layout, device, members = self.state.layout, self.device, self.network.members
        finish = self.state.target.finishing(device)

        def answer(x: Tensor, shaft: Tensor) -> Tensor:
            output_of = cache(lambda member: member.output(x, shaft))
            outputs = self.blended(output_of, shaft), *(output_of(members[name]) for name in names)
            return torch.stack(list(map(finish, outputs)), 1)

        return layout.run(answer, windows, device, layout.shafts(windows))

    def note_assumed_speed(self, recordings: Sequence[Recording]) -> None:
        stated = bool(recordings) and all(recording.shaft.rpm for recording in recordings)
        if self.state.speeds_varied and not stated and self.state.layout.sees_turns:
            note(
                f"the speed is taken as {self.state.layout.shaft.rpm:,.0f} rpm, though it varied in training; give rpm"
            )

    def unfamiliar(self, windows: Windows) -> Columns:
        """The column of that name, if the model can tell. A window with no data is unfamiliar too."""
        if not self.state.judges_familiarity:
            return {}
        far = self.state.layout.run(self.network[FAMILIARITY], windows, self.device)
        return {"unfamiliar": far | (windows.share_present() == 0)}

    @property
    def embedded(self) -> list[WindowMember]:
        """The members that make up the embedding."""
        members = self.network.members.items()
        return [member for name, member in members if self.state.members[name].weight or name == TRANSFORMER]

    def embeddings(self, windows: Windows) -> np.ndarray:
        def embed(x: Tensor, shaft: Tensor) -> Tensor:
            return torch.cat([member.embed(x, shaft) for member in self.embedded], 1)

        return self.state.layout.run(embed, windows, self.device, self.state.layout.shafts(windows))

    def per_case(self, windows: Windows, embed: bool = False) -> np.ndarray:
        if embed:
            return mean_per_case(self.embeddings(windows), windows).astype(np.float32)
        return self.state.target.per_case(self.answers(windows), windows)

    def table(self, data: Dataset, per_window: bool, embed: bool = False) -> pd.DataFrame:
        """`path`, `start`, `end` and the answer or the embedding, for each case or for each of its windows."""
        layout = self.state.layout
        if layout.history and per_window and not embed and not data.listed:
            plan = self.scan_plan()
            signals = layout.corpus(data.recordings, plan.longest_gap).signals
            tables = [Scanner(plan).whole(signal) for signal in signals]
            paths = [signal.recording.source for signal in signals]
            table = pd.concat(tables, keys=paths, names=["path", None]).reset_index("path").reset_index(drop=True)
            return self._with_groups(table, data, np.arange(len(tables)).repeat(list(map(len, tables))))
        corpus = layout.corpus(data.recordings)
        windows = layout.windows(corpus, data.segments)
        self.note_assumed_speed(data.recordings)
        source, present = data.segments["recording"].to_numpy(), windows.share_present() > 0
        if per_window:
            results, source = self.embeddings(windows) if embed else self.answers(windows), source[windows.case]
            start, end = np.maximum(windows.start, windows.low), np.minimum(windows.start + layout.window, windows.high)
        else:
            results, present = self.per_case(windows, embed), np.bincount(windows.case, present) > 0
            start, end = corpus.spans(data.segments)
        columns = _where({"embedding": list(results)} if embed else self.state.target.columns(results), present)
        flags: Columns = {"warming_up": windows.warming_up()} if per_window and not embed else {}
        for name, flag in ({} if embed else self.unfamiliar(windows)).items():
            flags[name] = flag if per_window else mean_per_case(flag[:, None], windows)[:, 0] > 0.5
        table = pd.concat([corpus.locate(source, start, end), pd.DataFrame(columns | flags)], axis=1)
        return self._with_groups(table, data, windows.case if per_window else np.arange(len(table)))

    def _with_groups(self, table: pd.DataFrame, data: Dataset, cases: np.ndarray) -> pd.DataFrame:
        """With the machine or person of each row, as text, if the data names them."""
        if (name := self.state.labelling.get("group", "group")) and data.groups is None:
            return table
        groups = data.segments["group"].map(label_key, na_action="ignore").astype("str").array[cases]
        return table.assign(**{"group" if name in table else name: groups})

    def regular_layout(self, doing: str) -> PatchLayout:
        self.state.layout.check_regular(doing)
        return cast(PatchLayout, self.state.layout)

    def scan_plan(self) -> ScanPlan:
        layout, device = self.regular_layout("run on a stream, or on a file in pieces"), self.device
        self.network.require("streams")
        self.note_assumed_speed([])
        window, hop, patch, stride = layout.window, layout.hop, layout.architecture.patch, layout.architecture.stride
        scaled, finish = layout.scaling(device), self.state.target.finishing(device)
        transformer: Any = self.transformer

        def columns(answers: np.ndarray, present: np.ndarray, warming_up: np.ndarray) -> Columns:
            return _where(self.state.target.columns(answers), present.ravel()) | {"warming_up": warming_up.ravel()}

        def by_window(samples: np.ndarray, count: int, memory: Memory) -> Columns:
            windows = Windows.along(samples, window + layout.lead, count).with_lead(-layout.lead)
            answered = columns(self.answers(windows), windows.share_present() > 0, windows.warming_up())
            return answered | self.unfamiliar(windows)

        def by_token(samples: np.ndarray, count: int, memory: Memory) -> Columns:
            ends, tokens = slice(hop // stride - 1, None, hop // stride), transformer.count
            with torch.inference_mode(), few_threads():
                x = scaled(torch.from_numpy(np.array(samples, np.float64, order="C")).to(device))
                answers = finish(transformer.head(transformer.embed_steps(x, memory.cache)[:, ends].flatten(0, 1)))
            filled = ~np.isnan(samples).all(1).reshape(len(samples), -1, stride).all(-1)
            recent = memory.with_past("filled", filled, tokens - 1)
            older = moving_count(recent, -(-tokens // 2))[:, : filled.shape[1]]
            return columns(answers.cpu().numpy(), moving_count(recent, tokens)[:, ends] > 0, older[:, ends] == 0)

        batch = max(1, 2**18 // (max(hop, patch * hop // stride) * len(layout.schema.channels)))
        shared: dict[str, Any] = {"watch": layout.watch(), "whole_window": (by_window, window + layout.lead)}
        if not layout.history:
            return ScanPlan(by_window, window, hop, window, window, batch, device, **shared)
        longest_gap = max(window, layout.history) + patch + hop
        return ScanPlan(by_token, hop, hop, window, longest_gap, batch, device, causal=True, **shared)

    def explain(self, data: Dataset, label: Any) -> SensorExplanation:
        layout = self.regular_layout("be explained")
        signal = layout.conform(data.recordings[0])
        windows = windows_to_explain(signal, data.segments, layout.window, layout.hop)
        focus = self.state.target.focus(self.answers(windows), label)

        def change(cases: np.ndarray) -> np.ndarray:
            return focus.change(self.answers(Windows.of_cases(cases)))

        chosen = windows[focus.window : focus.window + 1]
        why = occlude(layout.schema, layout.architecture.patch, signal, chosen, change, focus.answer)
        return replace(why, probability=focus.probability, spectrum=self._spectrum(chosen, focus.output))

    def _spectrum(self, window: Windows, output: int) -> Spectrum | None:
        """The envelope spectrum of the channel whose orders spoke most for the answer."""
        layout, member = self.state.layout, self.network.members.get(Envelope.name)
        if not isinstance(member, Envelope):
            return None

        def measure(x: Tensor, shaft: Tensor) -> Tensor:
            heights, evidence = member.order_spectra(x, shaft)[:, :, 1:].amax(2), member.evidence(x, shaft, output)
            return torch.stack([heights, evidence, member.speed(x, shaft).mean().float().expand_as(heights)], -1)

        found = layout.run(measure, window, self.device, shafts := layout.shafts(window))[0]
        best = int(found[..., 1].clip(min=0).sum(1).argmax())
        table = pd.DataFrame({"hz": ORDERS * found[best, 0, 2] * (layout.schema.rate or 1)})
        table = table.assign(order=ORDERS.round(2)) if layout.sees_turns else table
        table = table.assign(height=found[best, :, 0], evidence=found[best, :, 1])
        return Spectrum(layout.schema.channels[member.channels[best]], table, Shaft(*shafts[0].tolist()))


def _where(columns: dict[str, Any], present: np.ndarray) -> Columns:
    """A window with no data gets no answer."""
    result = {}
    for name, values in columns.items():
        column = pd.Series(values)
        if not present.all():  # in a type that can be empty, or a label 3 would become 3.0
            column = column.astype({"i": "Int64", "b": "boolean"}.get(column.dtype.kind, column.dtype)).where(present)
        result[name] = column.values
    return result

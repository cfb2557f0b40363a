"""A fitted model of windows: from recordings to windows, and from their answers back to cases and rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

from patchloom.data.labels import label_key
from patchloom.data.recording import Recording
from patchloom.data.shaft import Shaft
from patchloom.data.windows import Windows
from patchloom.feedback import note
from patchloom.members.names import TRANSFORMER
from patchloom.models.predictor import FittedState, Predictor
from patchloom.reading.labelled.dataset import Dataset
from patchloom.runtime.memory import Memory
from patchloom.runtime.scanning import Columns, Scanner, ScanPlan, moving_count
from patchloom.runtime.steps import StepFunction, graph_step, step_trace, torch_step
from patchloom.scoring.occlusion import SensorExplanation, Spectrum, occlude, windows_to_explain
from patchloom.windows.layouts.events import BinLayout, EventLayout
from patchloom.windows.layouts.patches import PatchLayout
from patchloom.windows.targets import Target, mean_per_case

if TYPE_CHECKING:
    from torch import Tensor

    from patchloom.members.blend import Blend
    from patchloom.nn.cache import Cache
    from patchloom.runtime.tracing import Trace
    from patchloom.windows.members.base import WindowMember, WindowNetwork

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


class WindowPredictor(Predictor[WindowState, "Blend[WindowMember]"]):
    @classmethod
    def build(cls, state: WindowState) -> Blend[WindowMember]:
        from patchloom.members.blend import Blend
        from patchloom.windows.familiarity import Familiarity
        from patchloom.windows.members.catalogue import MEMBERS

        blend = Blend.empty(MEMBERS, state.members, state.layout, state.target.outputs)
        if state.judges_familiarity:
            blend[FAMILIARITY] = Familiarity(state.layout)
        return blend

    @property
    def transformer(self) -> WindowNetwork | None:
        member = self.network.members.get(TRANSFORMER)
        return None if member is None else cast("WindowNetwork", member.network)

    def blended(self, output_of: Callable[[WindowMember], Tensor], shaft: Tensor) -> Tensor:
        """The blend's outputs. A type of bearing that was not in training is left to the member for geometry."""
        import torch

        from patchloom.windows.members.envelope import BearingPeaks

        outputs = self.network.combine(output_of)
        if (carrier := self.network.members.get(BearingPeaks.name)) is None:
            return outputs
        trained = torch.tensor(self.state.bearings, dtype=shaft.dtype, device=shaft.device)
        is_known = ((shaft[:, None, 1:] - trained).abs() <= 0.01 * trained).all(-1).any(-1, keepdim=True)
        return torch.where(is_known, outputs, output_of(carrier))

    def answers(self, windows: Windows) -> np.ndarray:
        """For each window, its probabilities or its value: (windows, outputs)."""
        return self.judged(windows, judge=False)[0]

    def judged(self, windows: Windows, judge: bool = True) -> tuple[np.ndarray, Columns]:
        """The `answers`, and the column `unfamiliar` if the model can tell. A window with no data is unfamiliar too."""
        layout, judge = self.state.layout, judge and self.state.judges_familiarity
        if isinstance(layout, PatchLayout) and (graph := self.graph("windows")) is not None:
            answers, *far = layout.apply_graph(graph, windows.with_lead(layout.lead), layout.shafts(windows))
        else:
            answers = self.compared(windows, ())[:, 0]
            far = [layout.run(self.network[FAMILIARITY], windows, self.device)] if judge else []
        return answers, {"unfamiliar": far[0] | (windows.share_present() == 0)} if judge else {}

    def traces(self) -> dict[str, Callable[[], Trace]]:
        return {"windows": self._windows_trace} | ({"step": self._step_trace} if self.state.layout.history else {})

    def _windows_trace(self) -> Trace:
        from patchloom.runtime.tracing import Trace, batches

        layout, network = self.regular_layout("be compiled"), self.network
        network.require("streams"), network.require("exports")  # type: ignore[func-returns-value]
        scaled, finish = layout.scaling("cpu"), self.state.target.finishing("cpu")

        def answer(samples: Tensor, shaft: Tensor) -> tuple[Tensor, ...]:
            x = scaled(samples)
            answers = finish(self.blended(cache(lambda member: member.output(x, shaft)), shaft))
            return (answers, network[FAMILIARITY](x)) if self.state.judges_familiarity else (answers,)

        examples = batches(
            samples=layout.examples(layout.window + layout.lead), shaft=np.tile(layout.shaft, (3, 1)) * 1.0
        )
        return Trace(network, answer, examples, ["answers", "unfamiliar"][: 1 + self.state.judges_familiarity])

    def _step_function(self) -> StepFunction:
        """For a causal model, the answer at each token."""
        transformer: Any = self.transformer
        scaled, finish = self.state.layout.scaling(self.device), self.state.target.finishing(self.device)

        def answer(samples: Tensor, remembered: Cache) -> Tensor:
            outputs = transformer.head(transformer.embed_steps(scaled(samples), remembered))
            return finish(outputs.flatten(0, 1)).unflatten(0, outputs.shape[:2])

        return answer

    def _step_trace(self) -> Trace:
        schema, sizes = self.state.layout.schema, self.state.layout.architecture
        usual = np.array([schema.mean, schema.scale])
        return step_trace(self.network, self._step_function(), usual, sizes.stride, sizes.band or 1)

    def compared(self, windows: Windows, names: Sequence[str]) -> np.ndarray:
        """The answers of the blend, and then of each of these members alone: (windows, 1 + members, outputs)."""
        import torch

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

    @property
    def embedded(self) -> list[WindowMember]:
        """The members that make up the embedding."""
        members = self.network.members.items()
        return [member for name, member in members if self.state.members[name].weight or name == TRANSFORMER]

    def embeddings(self, windows: Windows) -> np.ndarray:
        _ = self.network  # an exported file is refused before torch is asked for
        import torch

        def embed(x: Tensor, shaft: Tensor) -> Tensor:
            return torch.cat([member.embed(x, shaft) for member in self.embedded], 1)

        return self.state.layout.run(embed, windows, self.device, self.state.layout.shafts(windows))

    def per_case(self, windows: Windows, embed: bool = False) -> np.ndarray:
        return self._per_case(self.embeddings(windows) if embed else self.answers(windows), windows, embed)

    def _per_case(self, results: np.ndarray, windows: Windows, embed: bool) -> np.ndarray:
        return (
            mean_per_case(results, windows).astype(np.float32)
            if embed
            else self.state.target.per_case(results, windows)
        )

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
        results, judged = (self.embeddings(windows), {}) if embed else self.judged(windows)
        if per_window:
            source = source[windows.case]
            start, end = np.maximum(windows.start, windows.low), np.minimum(windows.start + layout.window, windows.high)
        else:
            results, present = self._per_case(results, windows, embed), np.bincount(windows.case, present) > 0
            start, end = corpus.spans(data.segments)
        columns = _where({"embedding": list(results)} if embed else self.state.target.columns(results), present)
        flags: Columns = {"warming_up": windows.warming_up()} if per_window and not embed else {}
        for name, flag in judged.items():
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
        layout = self.regular_layout("run on a stream, or on a file in pieces")
        if self.graph("windows") is None:
            self.network.require("streams")
        self.note_assumed_speed([])
        window, hop, patch, stride = layout.window, layout.hop, layout.architecture.patch, layout.architecture.stride

        def columns(answers: np.ndarray, present: np.ndarray, warming_up: np.ndarray) -> Columns:
            return _where(self.state.target.columns(answers), present.ravel()) | {"warming_up": warming_up.ravel()}

        def by_window(samples: np.ndarray, count: int, memory: Memory) -> Columns:
            windows = Windows.along(samples, window + layout.lead, count).with_lead(-layout.lead)
            answers, judged = self.judged(windows)
            return columns(answers, windows.share_present() > 0, windows.warming_up()) | judged

        def by_token(samples: np.ndarray, count: int, memory: Memory) -> Columns:
            ends, tokens = slice(hop // stride - 1, None, hop // stride), layout.tokens
            answers = np.concatenate(step(samples, memory)[:, ends])
            filled = ~np.isnan(samples).all(1).reshape(len(samples), -1, stride).all(-1)
            recent = memory.with_past("filled", filled, tokens - 1)
            older = moving_count(recent, -(-tokens // 2))[:, : filled.shape[1]]
            return columns(answers, moving_count(recent, tokens)[:, ends] > 0, older[:, ends] == 0)

        batch = max(1, 2**18 // (max(hop, patch * hop // stride) * len(layout.schema.channels)))
        shared: dict[str, Any] = {"watch": layout.watch(), "whole_window": (by_window, window + layout.lead)}
        if not layout.history:
            return ScanPlan(by_window, window, hop, window, window, batch, **shared)
        longest_gap = max(window, layout.history) + patch + hop
        graph = self.graph("step")
        step = graph_step(graph, None) if graph else torch_step(self._step_function(), self.device, None)
        return ScanPlan(by_token, hop, hop, window, longest_gap, batch, causal=True, joins=bool(graph), **shared)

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
        if self.weights.is_exported:
            return None
        import torch

        from patchloom.windows.members.envelope import ORDERS, Envelope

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

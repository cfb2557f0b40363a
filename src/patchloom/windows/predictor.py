"""A fitted model of windows: from recordings to windows, and from their answers back to cases and rows."""

from typing import Any, cast

import numpy as np
import pandas as pd
import torch

from patchloom.data.windows import Windows
from patchloom.devices import few_threads
from patchloom.members.blend import Blend
from patchloom.members.member import TRANSFORMER
from patchloom.models.predictor import FittedState, Predictor
from patchloom.reading.labelled.dataset import Dataset
from patchloom.runtime.scanning import Columns, Memory, Scanner, ScanPlan, moving_count
from patchloom.scoring.occlusion import SensorExplanation, occlude, windows_to_explain
from patchloom.windows.event_layouts import BinLayout, EventLayout
from patchloom.windows.layout import WindowNetwork
from patchloom.windows.member import WindowMember
from patchloom.windows.patch_layout import PatchLayout
from patchloom.windows.ridge import KernelRidge
from patchloom.windows.targets import Target, mean_per_case
from patchloom.windows.transformer import Transformer

MEMBERS: list[type[WindowMember]] = [Transformer, KernelRidge]  # the transformer stays first


class WindowState(FittedState, frozen=True, kw_only=True):
    layout: PatchLayout | BinLayout | EventLayout
    target: Target
    groups: list[str]  # whose labels were trained on
    # Set after `fit(X, y)` on an array or a table, for scikit-learn:
    features: int | None = None
    per_instant: bool = False  # y had a label for each row of a table


class WindowPredictor(Predictor[WindowState, Blend[WindowMember]]):
    @classmethod
    def build(cls, state: WindowState) -> Blend[WindowMember]:
        return Blend.empty(MEMBERS, state.members, state.layout, state.target.outputs)

    @property
    def transformer(self) -> WindowNetwork | None:
        member = self.network.members.get(TRANSFORMER)
        return None if member is None else cast(Transformer, member).network

    def answers(self, windows: Windows) -> np.ndarray:
        """For each window, its probabilities or its value: (windows, outputs)."""
        finish = self.state.target.finishing(device := self.device)
        return self.state.layout.run(lambda x: finish(self.network(x)), windows, device)

    def embeddings(self, windows: Windows) -> np.ndarray:
        members = self.network.members.values()
        return self.state.layout.run(lambda x: torch.cat([each.embed(x) for each in members], 1), windows, self.device)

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
            return pd.concat(tables, keys=paths, names=["path", None]).reset_index("path").reset_index(drop=True)
        corpus = layout.corpus(data.recordings)
        windows = layout.windows(corpus, data.segments)
        source, present = data.segments["recording"].to_numpy(), windows.share_present() > 0
        if per_window:
            results, source = self.embeddings(windows) if embed else self.answers(windows), source[windows.case]
            start, end = np.maximum(windows.start, windows.low), np.minimum(windows.start + layout.window, windows.high)
        else:
            results, present = self.per_case(windows, embed), np.bincount(windows.case, present) > 0
            start, end = corpus.spans(data.segments)
        columns = _where({"embedding": list(results)} if embed else self.state.target.columns(results), present)
        flags = {"warming_up": windows.warming_up()} if per_window and not embed else {}
        return pd.concat([corpus.locate(source, start, end), pd.DataFrame(columns | flags)], axis=1)

    def regular_layout(self, doing: str) -> PatchLayout:
        self.state.layout.check_regular(doing)
        return cast(PatchLayout, self.state.layout)

    def scan_plan(self) -> ScanPlan:
        layout, device = self.regular_layout("run on a stream, or on a file in pieces"), self.device
        self.network.require("streams")
        window, hop, patch, stride = layout.window, layout.hop, layout.architecture.patch, layout.architecture.stride
        scaled, finish = layout.scaling(device), self.state.target.finishing(device)
        transformer: Any = self.transformer

        def columns(answers: np.ndarray, present: np.ndarray, warming_up: np.ndarray) -> Columns:
            return _where(self.state.target.columns(answers), present.ravel()) | {"warming_up": warming_up.ravel()}

        def by_window(samples: np.ndarray, count: int, memory: Memory) -> Columns:
            windows = Windows.along(samples, window + layout.lead, count).with_lead(-layout.lead)
            return columns(self.answers(windows), windows.share_present() > 0, windows.warming_up())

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
        return occlude(layout.schema, layout.architecture.patch, signal, chosen, change, focus.answer)


def _where(columns: dict[str, Any], present: np.ndarray) -> Columns:
    """A window with no data gets no answer."""
    result = {}
    for name, values in columns.items():
        column = pd.Series(values)
        if not present.all():  # in a type that can be empty, or a label 3 would become 3.0
            column = column.astype({"i": "Int64", "b": "boolean"}.get(column.dtype.kind, column.dtype)).where(present)
        result[name] = column.values
    return result

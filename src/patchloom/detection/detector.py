"""Alarms for whatever is unlike normal running."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from msgspec import structs

from patchloom.data.labels import label_key
from patchloom.data.lengths import Length
from patchloom.data.recording import Recording
from patchloom.data.schema import Schema
from patchloom.data.windows import Corpus
from patchloom.detection.faults import machines_in, normal_starts
from patchloom.detection.fitted import FittedDetector
from patchloom.detection.layout import HELD_OUT, DetectorLayout
from patchloom.detection.members.snapshots import find_bursts
from patchloom.detection.members.watchers import CYCLE, RELATION, SNAPSHOT, Watchers
from patchloom.detection.predictor import DetectorPredictor, DetectorState, MachineState, new_network
from patchloom.detection.thresholds import Tolerance
from patchloom.detection.traits import MEMBERS
from patchloom.errors import InputError
from patchloom.feedback import few_notes
from patchloom.members.names import TRANSFORMER, member_names
from patchloom.models.predictor import remember
from patchloom.models.sensor import SensorModel
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.labelled.datasets import read_faults
from patchloom.reading.options import ReadOptions
from patchloom.reading.recordings import as_recordings
from patchloom.reading.table import is_table
from patchloom.runtime.weights import Weights
from patchloom.store.paths import are_paths

if TYPE_CHECKING:
    from patchloom.detection.calibration import Normal
    from patchloom.nn.networks.next_patch import NextPatchTransformer

_STEP_MEMBERS = [*MEMBERS, RELATION, CYCLE]
_MEMBERS = [*_STEP_MEMBERS, SNAPSHOT]


@dataclass(eq=False, repr=False)
class AnomalyDetector(SensorModel[DetectorPredictor], FittedDetector):
    """Learns normal running without labels, and scores each step's level, shape, relations and cycle against it.

    Shape is the error of a causal transformer that predicts the next patch. `false_alarms` is a rate ("1/day") or a
    share of the time (0.01), and `history` is how far back a token attends. `group` is the column that names the
    machine, and gives each its own normal.

    >>> signal = np.sin(np.arange(4000) / 5) + np.random.default_rng(0).normal(0, 0.1, 4000)
    >>> model = AnomalyDetector(rate=100, steps=30).fit(signal[:3000])
    >>> model.alarms(np.append(signal[3000:3800], 3 * signal[3800:]))["start"].tolist()
    [8.0]
    """

    _starts_from = ("detector",)

    false_alarms: str | float = "auto"
    _: KW_ONLY
    group: str | None = None
    history: Length = "auto"
    members: str | Sequence[str] = "auto"
    align: str = "native"

    def fit(self, X: Any, y: None = None) -> Self:
        """Train on normal running: a table, a file, a recording or a (channels, time) array, or a list of them.

        Each counts up to its first labelled fault. The threshold comes from stretches that each member did not
        learn from.
        """
        if y is not None:
            raise InputError("an AnomalyDetector learns from normal running alone; pass no y")
        # Imported here, since a model that is only loaded runs without torch.
        from patchloom.detection.calibration import measure_normal
        from patchloom.detection.training import automatic_steps, train_next_patch
        from patchloom.devices import resolve_device

        with self._fitting() as run:
            named, device = member_names(self.members, _MEMBERS), resolve_device(self.device)
            recordings, labelling = _normal_recordings(X, {"rate": self.rate}, {"group": self.group})
            if (earlier := self.earlier()) is None:
                layout = self._layout(recordings, self.fixed_rpm or getattr(X, "rpm", None))
            else:
                layout = self.inherit(earlier.state.layout, recordings)
            members = _members_for(layout, named)
            tolerance, machines = self._tolerance(layout), _measured(layout, recordings)
            network = new_network(layout).to(device)
            if earlier is not None:
                network.load_state_dict(earlier.network.state_dict())
            cuts = {
                name: (np.diff(corpus.offsets) * (1 - HELD_OUT)).astype(np.int64)
                for name, (_, corpus) in machines.items()
            }
            signals = [signal for _, corpus in machines.values() for signal in corpus.signals]
            if TRANSFORMER in members:  # each machine is scaled by its own normal, so that all look alike
                together, ends = Corpus(signals), np.concatenate(list(cuts.values()))
                together.samples = np.concatenate([own.scaling()(each.samples.T).T for own, each in machines.values()])
                steps = automatic_steps(ends.sum() * together.samples.shape[1] // network.shape.stride)
                network = train_next_patch(network, together, ends, self.training_steps(steps), run)
            normals = {
                name: measure_normal(network.eval(), *pair, cuts[name], tolerance, members, named is not None)
                for name, pair in machines.items()
            }
            self.predictor_ = _predictor(network, normals, tolerance, remember(layout, signals, earlier), labelling)
        return self

    def _layout(self, recordings: list[Recording], rpm: float | None) -> DetectorLayout:
        schema = replace(Schema.of(recordings, self.align == "native"), causal=True)
        schema.name_odd_ones(recordings)
        if bursts := self.bursts_in(recordings):
            length = round(bursts[0] * (schema.rate or 1) / (recordings[0].rate or schema.rate or 1))
            return DetectorLayout.of_snapshots(replace(schema, slow=[]), length, bursts[1])
        return DetectorLayout.choose(self, schema, recordings, rpm)

    def bursts_in(self, recordings: list[Recording]) -> tuple[int, float | None] | None:
        """If these are to be scored as snapshots: the samples in one, and the seconds between two if known."""
        named = member_names(self.members, _MEMBERS)
        if named and SNAPSHOT in named and len(named) > 1:
            raise InputError("the member snapshot scores whole bursts, so it goes with no other member")
        may_be = named == [SNAPSHOT] or (named is None and self.patch == self.stride == self.history == "auto")
        return find_bursts(recordings, always=named is not None) if may_be else None

    def calibrate(self, normal: Any, group: str | None = None, **options: Any) -> Self:
        """Adopt the normal running of another machine or operating point, in place of the old. Nothing is trained.

        With `group`, the column that names the machine, each machine gets a normal of its own, and a fleet keeps its
        other machines. Options are those of `read`.
        """
        from patchloom.detection.calibration import measure_normal

        old, network = self._fitted.state, self._fitted.network
        labelling = old.labelling | ({"group": group} if group else {})
        if not old.machines and not group:
            labelling.pop("group", None)
        recordings = _normal_recordings(normal, self.predictor_.reading() | options, labelling)[0]
        if old.machines and recordings[0].series is None:
            raise InputError("the model has a normal for each machine; give the column that names this one as group")
        tolerance, machines = (
            self._tolerance(old.layout),
            _measured(old.layout, recordings, bool(group or old.machines)),
        )
        named = member_names(self.members, _MEMBERS)
        members = _members_for(old.layout, named)
        normals = {
            name: measure_normal(
                network, own, corpus, np.zeros(len(corpus.signals), np.int64), tolerance, members, bool(named)
            )
            for name, (own, corpus) in machines.items()
        }
        signals = [signal for _, corpus in machines.values() for signal in corpus.signals]
        state = _predictor(network, normals, tolerance, remember(old.layout, signals, self.predictor_), labelling).state
        if kept := {name: each for name, each in old.machines.items() if name not in state.machines}:
            # Their scores are on the same scale, and the threshold must stay right for them too.
            moved = np.log(tolerance.per_step / (old.per_step or tolerance.per_step))
            fleet = {"machines": kept | state.machines, "members": old.members | state.members}
            state = structs.replace(state, threshold=float(max(state.threshold, old.threshold - moved)), **fleet)
        self.predictor_ = DetectorPredictor(state, self.predictor_.weights)
        return self

    def _tolerance(self, layout: DetectorLayout) -> Tolerance:
        return Tolerance.parse(self.false_alarms, layout.step_seconds)


def _members_for(layout: DetectorLayout, named: Sequence[str] | None) -> Sequence[str]:
    return [SNAPSHOT] if layout.snapshots else named or _STEP_MEMBERS


def _normal_recordings(
    data: Any, options: dict[str, Any], labelling: dict[str, Any]
) -> tuple[list[Recording], dict[str, Any]]:
    """Files and tables are read as `fit detect` reads them, so that what they label as a fault is not learned.

    Also returns how their labels and groups were found.
    """
    if isinstance(data, list | tuple) and not are_paths(data) and any(map(is_table, data)):
        with few_notes():
            parts = [_normal_recordings(item, options, labelling) for item in data]
        return [recording for recordings, _ in parts for recording in recordings], parts[0][1]
    if are_paths(data) or is_table(data):
        data = read_faults(data, labelling.get("label"), labelling.get("group"), labelled=False, **options)
    if not isinstance(data, Dataset):
        return as_recordings(data, ReadOptions(**options)), {}
    found = data.read_options | ({"group": labelling["group"]} if labelling.get("group") else {})
    recordings, lengths = (
        machines_in(data) if "group" in found else data.recordings,
        normal_starts(data, labelling.get("normal")),
    )
    heads = [recording.head(length) for recording, length in zip(recordings, lengths, strict=True) if length]
    return as_recordings(heads, ReadOptions(**options)), found


def _measured(
    layout: DetectorLayout, recordings: list[Recording], named: bool = False
) -> dict[str | None, tuple[DetectorLayout, Corpus]]:
    """Each machine's layout and normal samples, under None if there is no fleet. One machine makes one if `named`."""
    machines: dict[str | None, list[Recording]] = {}
    for recording in recordings:
        machines.setdefault(None if recording.series is None else label_key(recording.series), []).append(recording)
    if None in machines or (len(machines) == 1 and not named):
        return {None: layout.measured(recordings)}
    measured = {}
    with few_notes():
        for name, own in machines.items():
            try:
                measured[name] = layout.measured(own)
            except InputError as error:
                raise InputError(f"for machine {name}, {error}") from error
    return measured


def _predictor(
    network: NextPatchTransformer,
    normals: dict[str | None, Normal],
    tolerance: Tolerance,
    seen: dict[str, int],
    labelling: dict[str, Any],
) -> DetectorPredictor:
    from patchloom.detection.calibration import shared_threshold

    threshold, supported, members = shared_threshold(list(normals.values()), tolerance)
    machines = {name: MachineState(*normal[:4]) for name, normal in normals.items() if name is not None}
    first = MachineState(*next(iter(normals.values()))[:4])
    own = first._replace(profile=None, watchers=Watchers(), baseline=None) if machines else first
    settings: dict[str, Any] = {"threshold": threshold, "supported": supported, "per_step": tolerance.per_step}
    return DetectorPredictor(
        DetectorState(members, seen, labelling, machines=machines, **own._asdict(), **settings), Weights(network)
    )

"""Measuring normal running: each member's normal, and its scores on stretches that it did not learn from."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from patchloom.data.windows import Corpus
from patchloom.detection.baseline import Hotelling
from patchloom.detection.layout import DetectorLayout
from patchloom.detection.members.base import FOLDS, Steps
from patchloom.detection.members.watchers import Watchers
from patchloom.detection.profile import Profile, Scorer, std_of_steps
from patchloom.detection.thresholds import Tolerance
from patchloom.detection.traits import AMPLITUDE, MEMBERS, SHAPE, WARM_UP, in_torch, traits_of
from patchloom.errors import InputError, listed
from patchloom.feedback import collected_notes, note
from patchloom.members.names import TRANSFORMER, Contribution
from patchloom.nn.networks.next_patch import NextPatchTransformer
from patchloom.runtime.memory import Memory

_MOST_VALIDATED = 2**22  # traits: with more, leaving a fifth out changes nothing


class Normal(NamedTuple):
    layout: DetectorLayout
    profile: Profile | None
    watchers: Watchers
    baseline: Hotelling | None
    scores: dict[str, np.ndarray]  # of each member, for each step; NaN for a shape that the network was trained on
    chances: float  # how many independent values a step's score is the largest of


def measure_normal(
    network: NextPatchTransformer,
    layout: DetectorLayout,
    corpus: Corpus,
    cuts: np.ndarray,
    tolerance: Tolerance,
    members: Collection[str],
    named: bool,
) -> Normal:
    """The network was trained on each signal up to its cut, so its errors count only from there."""
    parts, stride = layout.steps_in(corpus), layout.architecture.stride
    filled = np.concatenate([~np.isnan(part.features[0]).all(0) for part in parts])
    profile, scores, chances, drifts = None, dict[str, np.ndarray](), 0.0, np.zeros(corpus.samples.shape[1], bool)
    if not layout.snapshots:
        cuts = -(-cuts[np.diff(corpus.offsets) >= stride] // stride)
        profile, scores, filled = _level_and_shape(network, layout, parts, cuts, members)
        chances, drifts = (1 / profile.span).sum(), profile.drifts
    watchers, others = Watchers.fit(parts, members, named, drifts, layout.step_seconds)
    scores |= {name: each.max(0)[filled] for name, each in others.items()}
    chances += sum(len(each) for each in others.values()) / (1 if layout.snapshots else 4)
    samples = np.concatenate([part.samples[0].T for part in parts])
    baseline = Hotelling.fit(samples, tolerance.share or min(0.5, tolerance.per_step / stride))
    return Normal(layout, profile, watchers, baseline, scores, chances)


def shared_threshold(normals: Sequence[Normal], tolerance: Tolerance) -> tuple[float, bool, dict[str, Contribution]]:
    """One threshold for all members and machines; whether the data could count it; and the rows of `members_`."""
    tables = [np.array(list(normal.scores.values())) for normal in normals]
    whole, chances = np.concatenate([table.max(0) for table in tables]), max(normal.chances for normal in normals)
    threshold, supported = tolerance.threshold(whole[~np.isnan(whole)], chances)
    if np.isnan(whole).any() and len(tables[0]) > 1:  # the other members have every step to go by
        with collected_notes():
            others = np.concatenate([np.fmax.reduce(table) for table in tables])
            threshold = max(threshold, tolerance.threshold(others, chances)[0])
    # The scores are on one scale and the highest counts, so every member has the full weight.
    names = dict.fromkeys(name for normal in normals for name in normal.scores)
    peaks = {name: max(np.nanmax(normal.scores[name]) for normal in normals if name in normal.scores) for name in names}
    rows = {name: Contribution(1.0, "peak / threshold", float(peak / threshold)) for name, peak in peaks.items()}
    return threshold, supported, rows


def _level_and_shape(
    network: NextPatchTransformer,
    layout: DetectorLayout,
    parts: list[Steps],
    cuts: np.ndarray,
    members: Collection[str],
) -> tuple[Profile, dict[str, np.ndarray], np.ndarray]:
    """The profile, both members' scores on the steps that count, and which those are."""
    schema, recordings, usable = layout.schema, [], []
    for part in parts:
        memory, batch = Memory(), layout.batch * part.stride
        pieces = np.split(part.samples, range(batch, part.samples.shape[-1], batch), -1)
        traits = [traits_of(in_torch(network), piece, memory) for piece in pieces]
        recordings.append(np.concatenate([each.weighted for each in traits], 3))
        usable.append(np.concatenate([each.share[0].any(0) & ~each.warming_up[0] for each in traits]))
    counted = np.concatenate(usable)
    held_out = np.concatenate([np.arange(len(rows)) >= cut for rows, cut in zip(usable, cuts, strict=True)])
    if (counted & held_out).sum() < WARM_UP:
        raise InputError("the end of the normal data, which sets the threshold, is nearly empty; cut that part off")
    coarse = [row for row, period, _ in schema.slow if period * (schema.rate or 1) > layout.architecture.patch / 2]
    for weighted in recordings:  # a trait with no weight is not watched
        weighted[:, :, coarse, :, AMPLITUDE:] = 0  # a patch with one or two readings has no shape and no amplitude
        for name in set(MEMBERS) - set(members):
            weighted[..., MEMBERS[name]] = 0
    std_with_trained = std_of_steps(recordings)
    for weighted, cut in zip(recordings, cuts, strict=True):
        weighted[:, :, :, :cut, SHAPE:] = 0
    blind = ~np.any([weighted[1, 0, :, :, SHAPE].any(1) for weighted in recordings], 0)
    blind[coarse] = False
    if blind.any() and TRANSFORMER in members:
        note(f"{listed(np.array(schema.channels)[blind])} has too few whole patches for its shape to be watched")

    def scores_by(profile: Profile) -> np.ndarray:
        """(steps, level and shape)."""
        each = (Scorer(profile, weighted.shape[-1])(weighted, Memory(), np.inf)[0].max(0) for weighted in recordings)
        return np.maximum.reduceat(np.concatenate(list(each)), [0, SHAPE], -1)

    profile = Profile.measure(recordings, std_with_trained)
    scores = scores_by(profile)
    # The level's few statistics come from all steps, and its margins allow for their error. The shape's many come
    # from the held-out steps alone, so those are scored a fold at a time by a profile of the others.
    if TRANSFORMER in members and sum(each[0].size for each in recordings) <= _MOST_VALIDATED:
        folds = np.where(held_out, (held_out.cumsum() - 1) * FOLDS // held_out.sum(), -1)
        for fold in range(FOLDS):
            masks = np.split(folds != fold, np.cumsum(list(map(len, parts)))[:-1])
            others = [weighted * mask[:, None] for weighted, mask in zip(recordings, masks, strict=True)]
            scores[folds == fold, 1] = scores_by(Profile.measure(others, std_with_trained))[folds == fold, 1]
    found = {TRANSFORMER: np.where(held_out, scores[:, 1], np.nan)[counted], "level": scores[counted, 0]}
    return profile, {name: each for name, each in found.items() if name in members}, counted

"""Measuring normal running: how each trait varies in it, and the threshold that its scores call for."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from patchloom.data.windows import Corpus
from patchloom.detection.layout import DetectorLayout
from patchloom.detection.profile import Profile, std_of_steps
from patchloom.detection.thresholds import Tolerance
from patchloom.detection.traits import AMPLITUDE, MEMBERS, SHAPE, WARM_UP, traits_of
from patchloom.errors import InputError, listed
from patchloom.feedback import note
from patchloom.members.blend import Contribution
from patchloom.members.member import TRANSFORMER
from patchloom.nn.networks.next_patch import NextPatchTransformer
from patchloom.runtime.scanning import Memory


class Normal(NamedTuple):
    profile: Profile
    threshold: float
    supported: bool  # whether there was enough normal data to count the false alarms
    members: dict[str, Contribution]


def measure_normal(
    network: NextPatchTransformer,
    layout: DetectorLayout,
    corpus: Corpus,
    cuts: np.ndarray,
    tolerance: Tolerance,
    members: Sequence[str],
) -> Normal:
    """The network was trained on each signal up to its cut, so its errors count only from there."""
    schema, stride, scaled = layout.schema, layout.architecture.stride, layout.scaling(network.taper.device)
    recordings, trained, held_out, batch = [], [], [], layout.batch * stride
    for first, last, cut in zip(corpus.offsets[:-1], corpus.offsets[1:], -(-cuts // stride), strict=True):
        values, memory = corpus.samples[first : last - (last - first) % stride].T[None], Memory()
        if values.size:
            pieces = (values[..., start : start + batch] for start in range(0, values.shape[-1], batch))
            parts = [traits_of(network, scaled(piece), memory) for piece in pieces]
            recordings.append(np.concatenate([part.weighted for part in parts], 3))
            trained.append(recordings[-1][:, :, :, :cut, SHAPE:])
            usable = np.concatenate([part.share[0].any(0) & ~part.warming_up[0] for part in parts])
            held_out.append(usable & (np.arange(len(usable)) >= cut))
    if sum(map(np.count_nonzero, held_out)) < WARM_UP:
        raise InputError("the end of the normal data, which sets the threshold, is nearly empty; cut that part off")
    coarse = [row for row, period, _ in schema.slow if period * (schema.rate or 1) > layout.architecture.patch / 2]
    for traits in recordings:  # a trait with no weight is not watched
        traits[:, :, coarse, :, AMPLITUDE:] = 0  # a patch with one or two readings has no shape and no amplitude
        for name in set(MEMBERS) - set(members):
            traits[..., MEMBERS[name]] = 0
    std_with_trained = std_of_steps(recordings)
    for errors in trained:
        errors.fill(0)
    profile = Profile.measure(recordings, std_with_trained)
    parts = [profile.scores(traits, Memory(), np.inf)[0].max(0) for traits in recordings]
    scores = np.concatenate([part[rows] for part, rows in zip(parts, held_out, strict=True)])  # (steps, traits)
    threshold, supported = tolerance.threshold(scores.max(1), (1 / profile.span).sum())
    blind = ~np.any([traits[1, 0, :, :, SHAPE].any(1) for traits in recordings], 0)
    blind[coarse] = False
    if blind.any() and TRANSFORMER in members:
        note(f"{listed(np.array(schema.channels)[blind])} has too few whole patches for its shape to be watched")
    # The scores are on one scale and the highest counts, so every member has the full weight.
    peaks = {name: float(scores[:, MEMBERS[name]].max() / threshold) for name in MEMBERS if name in members}
    contributions = {name: Contribution(1.0, "peak / threshold", peak) for name, peak in peaks.items()}
    return Normal(profile, threshold, supported, contributions)

"""`optimize`: the fastest version of an image model that still agrees with it on the user's kind of photo."""

import os
import time
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import stats

from patchloom.devices import few_threads
from patchloom.errors import InputError, check_positive
from patchloom.feedback import progress_bar
from patchloom.models.job import Model
from patchloom.models.loading import as_model
from patchloom.nn.int8 import measure_ranges
from patchloom.reading.formats.images import Decoded, as_images, decode
from patchloom.runtime import graphs
from patchloom.runtime.overlap import overlapped
from patchloom.store.checkpoints import Checkpoint
from patchloom.vision.patches.runner import PhotoRunner
from patchloom.vision.predictor import PhotoPredictor

_LEAST_PHOTOS, _MOST_PHOTOS = 8, 1000
_MOST_PIXELS = 2**28  # of all the photos, at the model's size
_CALIBRATION_TOKENS = 5000
# Merging schedules, from mild to strong. Each is the share of the depth before merging starts, the share of the
# tokens left at the end, and an exponent that moves the merging earlier.
_SCHEDULES = [
    (0.6, 0.5, 1),
    (0.42, 0.3, 1),
    (0.34, 0.14, 1),
    (0.25, 0.14, 1),
    (0.25, 0.08, 1.3),
    (0.17, 0.08, 1.2),
    (0.09, 0.08, 1.2),
    (0.09, 0.05, 1.8),
    (0.09, 0.04, 2.6),
    (0, 0.04, 2.6),
]


@dataclass(frozen=True)
class Agreement:
    """How closely a faster model follows the original: by its answer, or by cosine where it has no head."""

    value: float
    low: float  # the 95% interval
    high: float
    count: int  # photos

    @classmethod
    def of(cls, each: np.ndarray) -> "Agreement":
        """From each photo's cosine, or from whether it kept its answer."""
        count, mean = len(each), float(each.mean())
        if each.dtype != bool:
            margin = float(stats.t.ppf(0.975, count - 1) * stats.sem(each))
            return cls(mean, mean - margin, min(1, mean + margin), count)
        low, high = stats.binomtest(int(each.sum()), count).proportion_ci(method="wilson")
        return cls(mean, float(low), float(high), count)


@dataclass
class Optimization:
    model: PhotoPredictor
    speed: float  # photos a second, decoding aside
    original_speed: float
    wanted: float
    agreement: Agreement  # with the original in float32, on photos that the search did not use
    notes: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        checkpoint = self.model.checkpoint
        encoder = checkpoint.config.encoder
        figures = {name: getattr(self, name) for name in ("speed", "original_speed", "wanted", "notes", "unread")}
        chosen = {"int8": checkpoint.int8, "merge": list(encoder.merge), "second_look": checkpoint.second_look}
        return {"agreement": asdict(self.agreement), **chosen, **figures}

    def __str__(self) -> str:
        checkpoint, found = self.model.checkpoint, self.agreement
        encoder = checkpoint.config.encoder
        parts = ["int8"] * checkpoint.int8
        parts += [f"tokens merged down to {min(encoder.merge):.0%}"] if encoder.merge else []
        parts += ["the original's second look at close calls"] * bool(checkpoint.second_look)
        measure = "Top-1 agreement" if checkpoint.labels else "Same verdict" if checkpoint.has_memory else "Mean cosine"
        lines = [
            f"Chosen: {', '.join(parts) or 'the model as it is'}",
            f"Speed: {self.speed:.1f} photos/s, {self.speed / self.original_speed:.2f}× the original, decoding aside",
            f"{measure}: {found.value:.3f} "
            f"(95% interval {found.low:.3f} to {found.high:.3f}) on {found.count:,} photos not searched on",
        ]
        return "\n".join(lines + [f"Note: {note}" for note in self.notes])

    __repr__ = __str__


class _Trial(NamedTuple):
    model: PhotoPredictor
    outputs: np.ndarray
    seconds: float  # for one photo


class _Option(NamedTuple):
    checkpoint: Checkpoint
    seconds: float
    loss: float  # the disagreement to expect


def optimize(
    model: Model | str | os.PathLike[str],
    photos: Any,
    agreement: float = 0.97,
    *,
    time_limit: float = 300,
    progress: bool | None = None,
) -> Optimization:
    """Search int8 and token merging for this processor on half of the photos, and check the choice on the others.

    `agreement` is the share of photos that keep their answer; for a model with no head, the embeddings' mean cosine.
    """
    started, limit = time.monotonic(), check_positive("time_limit", time_limit)
    if check_positive("agreement", agreement) > 1:
        raise InputError(f"agreement is {agreement}; give a share between 0 and 1, such as 0.97")
    if not isinstance(model := as_model(model), PhotoPredictor):
        raise InputError(f"this is for image models, not for a {model.kind}")
    model.check_single_label("optimize")
    original = model.checkpoint.unoptimized()
    if not graphs.is_available():
        raise InputError("optimize needs OpenVINO, which has no wheels for this platform")

    with progress_bar("Optimizing", progress) as show:
        pixels, unread, notes = _sample(as_images(photos), original, started + limit / 5)
        # The trials on one half, with float32 and the checks on the other, take about as long as eight plain passes.
        affordable = max(_LEAST_PHOTOS, int(limit / (8 * _try(model, original, pixels[:8]).seconds)))
        if affordable < len(pixels):
            notes.append(f"the time limit allowed {affordable:,} of the photos")
        searched, checked = pixels[:affordable:2], pixels[1:affordable:2]
        truth, base = _try(model, original, checked, "float32").outputs, _try(model, original, searched)
        options: list[_Option] = []
        deadline = started + limit - 3 * (base.seconds * len(checked) + 1)
        allowed = 1 - agreement
        search = _search(model, base, searched, allowed)
        for done in count(1):
            if time.monotonic() > deadline:
                notes.append("the time limit cut the search short")
                break
            if (found := next(search, None)) is None:
                break
            options += found
            show(done / (len(_SCHEDULES) + 2))

        # The fastest options are checked in turn, until none is left that could beat the best one that has passed.
        queue, best, checks = (
            sorted((own for own in options if own.loss <= allowed), key=lambda own: own.seconds),
            None,
            0,
        )
        while (
            queue and queue[0].seconds < (best or base).seconds and (not checks or time.monotonic() < started + limit)
        ):
            candidate, checks = queue[0].checkpoint, checks + 1
            queue = [option for option in queue if option.checkpoint.config != candidate.config]
            trial = _try(model, candidate, checked)
            if _decides(model) and (bound := _least_bound(trial, truth, allowed)) > candidate.second_look:
                trial, checks = _try(model, replace(candidate, second_look=bound), checked), checks + 1
            if _agreement(trial, truth).value >= agreement and trial.seconds < (best or base).seconds:
                best = trial
                queue = queue if checks > 1 else []
        trial = best or _try(model, original, checked)
        result = _agreement(trial, truth)

    if best is None:
        notes.append("nothing faster was found that keeps the agreement")
    elif checks > 1:
        notes.append("these photos also chose among several versions, so the agreement may read a little high")
    if result.low < agreement:
        claim = f"the agreement is {agreement:g} or more on all such photos"
        notes.append(f"{result.count:,} photos are too few to tell that {claim}; more narrow the interval")
    faster = type(model)(trial.model.checkpoint, device="cpu")
    return Optimization(faster, 1 / trial.seconds, 1 / base.seconds, agreement, result, notes, unread)


def _sample(items: list[Any], checkpoint: Checkpoint, deadline: float) -> tuple[list[Decoded], list[str], list[str]]:
    """The pixels of distinct photos in a random order, the errors of unreadable ones, and notes for the user."""
    settings, different, unread = checkpoint.preprocessing, dict[int, Decoded](), []
    most = max(_LEAST_PHOTOS, min(_MOST_PHOTOS, _MOST_PIXELS // (settings.size[0] * settings.size[1])))
    shuffled = (items[index] for index in np.random.default_rng(0).permutation(len(items)))
    for pixels in overlapped(lambda item: decode(item, settings), shuffled, min(8, os.cpu_count() or 1)):
        if isinstance(pixels, InputError):
            unread.append(str(pixels))
        else:
            different[zlib.crc32(pixels.pixels.data)] = pixels
        if len(different) >= (_LEAST_PHOTOS if time.monotonic() > deadline else most):
            break
    if len(different) < _LEAST_PHOTOS:
        advice = f"give at least {_LEAST_PHOTOS}, and better some hundreds"
        raise InputError(f"{len(different)} different, readable photos are too few to tell anything; {advice}")
    notes = [f"{len(different):,} of the {len(items):,} photos were used"] if len(different) < len(items) else []
    return list(different.values()), unread, notes


def _try(like: PhotoPredictor, checkpoint: Checkpoint, pixels: list[Decoded], precision: str = "auto") -> _Trial:
    runner = PhotoRunner(checkpoint, precision, "cpu", cached=not checkpoint.optimized and precision == "auto")
    model = type(like)(checkpoint, precision, "cpu", runner)
    model.progress = False
    model.outputs(pixels[:8])  # compiles, and warms each core
    runner.engine(optimized=not checkpoint.second_look)
    started = time.perf_counter()
    return _Trial(model, model.outputs(pixels), (time.perf_counter() - started) / len(pixels))


def _decides(model: PhotoPredictor) -> bool:
    return model.checkpoint.has_memory or len(model.checkpoint.labels) > 1


def _agreement(trial: _Trial, truth: np.ndarray) -> Agreement:
    if not _decides(trial.model):
        return Agreement.of(cosines(trial.outputs, truth))
    return Agreement.of(trial.model.answers(trial.outputs) == trial.model.answers(truth))


def _least_bound(trial: _Trial, truth: np.ndarray, allowed: float) -> float:
    """The margin below which photos must get a second look, for no more than `allowed` of these to change."""
    changed, spare = trial.model.answers(trial.outputs) != trial.model.answers(truth), int(allowed * len(truth) + 1e-9)
    if changed.sum() <= spare:
        return 0.0
    return float(np.sort(trial.model.margins(trial.outputs[changed]))[-1 - spare]) + 1e-6


def _search(model: PhotoPredictor, base: _Trial, pixels: list[Decoded], allowed: float) -> Iterator[list[_Option]]:
    """Try int8 and then ever stronger merging, yielding each trial's options, until it stops getting faster."""
    whole = _try(model, in_int8(model, [photo.pixels for photo in pixels]), pixels)
    options = _options(whole, base)
    yield options
    if model.checkpoint.taps:  # it reads every patch, so none may be merged
        return
    if _fastest(options, allowed) > base.seconds:
        whole = base
    best, misses = min(base.seconds, _fastest(options, allowed)), 0
    for schedule in dict.fromkeys(merge_shares(model.checkpoint.config.encoder.depth, *each) for each in _SCHEDULES):
        options = _options(_try(model, whole.model.checkpoint.merging(schedule), pixels), base)
        yield options
        seconds = _fastest(options, allowed)
        best, misses = min(best, seconds), misses + 1 if seconds > 1.02 * best else 0
        if misses == 2:
            return


def _fastest(options: list[_Option], allowed: float) -> float:
    return min((option.seconds for option in options if option.loss <= allowed), default=np.inf)


def merge_shares(depth: int, start: float, end: float, haste: float) -> tuple[float, ...]:
    """The share of tokens left after each block. Only every other block merges, since merging takes time too."""
    first = max(0, min(int(start * depth), depth - 2))
    done = [max(0, (layer - first) // 2 + 1) for layer in range(depth - 1)]
    return tuple(round(end + (1 - end) * (1 - merges / done[-1]) ** haste, 3) for merges in done)


def in_int8(model: PhotoPredictor, pixels: list[np.ndarray]) -> Checkpoint:
    module, checkpoint = model.module, model.checkpoint
    tokens = np.prod(np.array(checkpoint.preprocessing.size) // checkpoint.config.patch)
    images = torch.from_numpy(np.stack(pixels[: max(2, _CALIBRATION_TOKENS // tokens)]))
    with few_threads():
        ranges = measure_ranges(
            module.vit.encoder, lambda: module.vit.encoder(module.vit.tokenizer(module.tiled(images)))
        )
    changed = {**checkpoint.changed, **{name: tensor.numpy() for name, tensor in ranges.items()}}
    return replace(checkpoint.unoptimized(), int8=True, changed=changed)


def _options(trial: _Trial, base: _Trial) -> list[_Option]:
    """The trial alone, and versions that run a growing share of its least certain photos through the original."""
    model, checkpoint = trial.model, trial.model.checkpoint
    if not _decides(model):
        return [_Option(checkpoint, trial.seconds, float(1 - cosines(trial.outputs, base.outputs).mean()))]
    margin, same = model.margins(trial.outputs), model.answers(trial.outputs) == model.answers(base.outputs)
    chances = chances_of_change(margin, np.where(same, 1, -1) * model.margins(base.outputs))
    # A factory's sample may hold few photos near the threshold, so those within the usual error always run again.
    least = float(np.quantile(np.abs(margin - model.margins(base.outputs)), 0.95)) if checkpoint.has_memory else 0.0
    options = []
    for bound in np.unique(np.maximum(least, [0.0, *np.quantile(margin, np.arange(0.01, 0.5, 0.01))])).tolist():
        share = float((margin < bound).mean())
        seconds, loss = trial.seconds + share * base.seconds, (chances * (margin >= bound)).mean()
        options.append(_Option(replace(checkpoint, second_look=bound), seconds, loss))
    return options


def cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


def chances_of_change(margin: np.ndarray, true_margin: np.ndarray) -> np.ndarray:
    """For each photo, the chance that a photo with its margin gets another answer than the original gives.

    `true_margin` is the original's, and negative where its answer differs. A hundred photos hold too few changed
    answers to count. Instead, the error of the margin is measured on the less certain photos, and a photo's chance is
    the share of those errors that would undo its own margin.
    """
    errors = (margin - true_margin)[(margin <= np.median(margin)) | (true_margin < 0)]
    return (errors > margin[:, None]).mean(1)

"""Labels for sensor recordings."""

from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from torch import Tensor
from torch.nn import functional

from patchloom.data.labels import label_key, spelled_as
from patchloom.data.windows import Corpus, Windows
from patchloom.feedback import note
from patchloom.models.fitted import classes_of
from patchloom.nn.readout import KernelReadout
from patchloom.nn.window_model import WindowTransformer
from patchloom.reading.labelled.dataset import Dataset
from patchloom.scoring.splits import hold_out
from patchloom.training.augment import SENSOR_VARIATION, Augmentation
from patchloom.training.calibration import fit_blend, fit_sharpness, softmax
from patchloom.training.loop import Run, train
from patchloom.training.readouts import solve_readout
from patchloom.training.team import own_share
from patchloom.windows.events import blended
from patchloom.windows.model import WindowModel

_FEW_WINDOWS, _FEW_SAMPLES = 2000, 2**23  # up to here a readout of fixed kernels is blended in
_READOUT_SHARE = 0.75
_CALIBRATE_AT = 0.6  # of the way; the part held out for it is trained on from there


class _Pool(NamedTuple):
    """Windows to draw batches from."""

    windows: Windows
    classes: np.ndarray
    chances: np.ndarray  # cumulative; 0 for the windows of other workers


class Classifier(ClassifierMixin, WindowModel):
    """A patch transformer that labels windows of sensor data.

    >>> time = np.arange(64)
    >>> X = np.sin([[time * speed + phase] for speed in (0.2, 0.8) for phase in range(10)])
    >>> model = Classifier(steps=40).fit(X, ["slow"] * 10 + ["fast"] * 10)
    >>> model.predict(X[[0, -1]]).tolist()
    ['slow', 'fast']
    """

    kind = "classifier"
    _state = (*WindowModel._state, "class_list_", "class_counts_", "sharpness_")

    class_list_: list[Any]
    class_counts_: list[int]  # training windows
    sharpness_: float  # the factor on the logits that calibrates them

    @property
    def classes_(self) -> np.ndarray:
        return np.array(self.class_list_)

    def predict_proba(self, X: Any, executor: Executor | None = None) -> np.ndarray:
        """Calibrated probabilities, (cases, classes), in the order of `classes_`."""
        return self._on_workers("predict_proba", X, executor) if executor else self._predicted(X)

    def predict(self, X: Any, executor: Executor | None = None) -> np.ndarray:
        """A label for each case."""
        best = self.predict_proba(X, executor).argmax(1)
        return self.classes_[best]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy, for a label of each case or of each row of a table."""
        right = spelled_as(pd.Series(np.ravel(y)), self.class_list_).to_numpy()
        return float(
            accuracy_score(right.tolist(), self.classes_[self._predicted(X, y).argmax(1)], sample_weight=sample_weight)
        )

    def _check_restored(self) -> None:
        super()._check_restored()
        if {len(self.class_list_), len(self.class_counts_)} != {self.architecture_["outputs"]}:
            raise ValueError("its classes do not match its network")

    def _rescaling(self) -> tuple[float, np.ndarray]:
        return self.sharpness_, self._prior_correction()

    def _answers(self, embeddings: np.ndarray) -> np.ndarray:
        return softmax(super()._answers(embeddings))

    def _columns(self, answers: np.ndarray) -> dict[str, np.ndarray]:
        return {"label": self.classes_[answers.argmax(1)], "probability": answers.max(1)}

    def _prior_correction(self) -> np.ndarray:
        """Rare classes are drawn more often than they occur (see `_pool`); this takes that back out."""
        return np.log(self.class_counts_) / 2

    def _take_head(self, head: torch.nn.Linear, weight: Tensor, bias: Tensor, source: Any) -> None:
        rows = {label_key(label): row for row, label in enumerate(source.class_list_)}
        for own, label in enumerate(self.class_list_):
            if (row := rows.get(label_key(label))) is not None:
                head.weight[own], head.bias[own] = weight[row], bias[row]

    def _pool(self, windows: Windows, labels: np.ndarray) -> _Pool:
        classes = pd.Index(self.class_list_).get_indexer(labels)
        windows, classes = windows[classes >= 0], classes[classes >= 0]
        chances, own = np.zeros(len(classes)), own_share(len(classes))
        chances[own] = np.bincount(classes)[classes[own]] ** -0.5
        return _Pool(windows, classes, chances.cumsum())

    def _train(
        self, data: Dataset, corpus: Corpus, windows: Windows, labels: np.ndarray, run: Run, random: np.random.Generator
    ) -> None:
        classes, numbers = classes_of(labels)
        self.class_list_, self.class_counts_ = list(classes), np.bincount(numbers).tolist()
        everything = pool = self._pool(windows, labels)
        held_out = None
        if split := hold_out(data, 5, self.window_, self.rate_, stratify=True):
            first, rest = (self._pool(*self.labelled_windows(corpus, part)) for part in (split.train, split.test))
            if len(np.unique(first.classes)) == len(self.class_list_) and len(rest.classes):
                some = slice(None, None, 1 + len(rest.classes) // 2000)
                pool, held_out = first, _Pool(rest.windows[some], rest.classes[some], rest.chances[some])
        if held_out is None:
            note("no part could be held out with every class still in training, so probabilities are not calibrated")
        network, plan, batch = self._start(len(self.class_list_), len(windows))
        draw = self._drawing(network, self._augmentation(everything, random), random)
        self.sharpness_, checked_spread, early, checked = 1.0, 0.0, pool, None

        def next_loss(network: WindowTransformer) -> Tensor:
            index = np.searchsorted(pool.chances, random.random(batch) * pool.chances[-1])
            x = draw(pool.windows, index)
            target = torch.from_numpy(pool.classes[index]).to(x.device)
            if self.schema_.coding and not self._token_budget:
                x, target = blended(x, functional.one_hot(target, len(self.class_list_)), random)
            return functional.cross_entropy(network(x), target, label_smoothing=0.1)

        def calibrate(averaged: WindowTransformer) -> None:
            nonlocal pool, checked_spread, checked
            pool = everything
            if held_out is not None:
                logits = self._outputs(self._embed_windows(held_out.windows, averaged), averaged)
                self.sharpness_ = fit_sharpness(logits, self._prior_correction(), held_out.classes)
                checked, checked_spread = logits, float(logits.std(1).mean())

        self.network_ = train(network, next_loss, replace(plan, checks=[_CALIBRATE_AT]), run, calibrate)
        if held_out is not None and checked_spread:  # logits grow in the rest of training, faster than accuracy does
            spread = float(self._outputs(self._embed_windows(held_out.windows)).std(1).mean())
            self.sharpness_ *= checked_spread / max(spread, checked_spread)
        count, channels = self._windows_in_all(data), len(self.channels_)
        small = count <= _FEW_WINDOWS and count * self.window_ * channels <= _FEW_SAMPLES and channels <= 256
        if small and not (self.causal or self.schema_.coding or run.stopped):
            self._blend_readout(everything, early, held_out, checked, random)

    def _blend_readout(
        self,
        everything: _Pool,
        early: _Pool,
        held_out: _Pool | None,
        checked: np.ndarray | None,
        random: np.random.Generator,
    ) -> None:
        """`checked` is the transformer's logits for `held_out`, from when it had seen only `early`."""
        network, count = self.network_, len(self.class_list_)
        readout, scaled = KernelReadout(len(self.channels_), self.window_, count), self._scaling(network)
        some = everything.windows.take(random.permutation(len(everything.classes))[: max(8, 2**14 // self.window_)])
        readout.to(network.head.weight.device).draw(scaled(torch.from_numpy(some).to(network.head.weight.device)))

        def features(pool: _Pool) -> np.ndarray:
            return self._apply(lambda x: readout.features(scaled(x)), pool.windows, network)

        def size(logits: np.ndarray) -> float:
            return float(logits.std(1).mean()) + 1e-12

        weight, bias = solve_readout(features(everything), everything.classes, count)
        readout.weight.copy_(weight), readout.bias.copy_(bias)
        # Each is brought to the size of its answers on unseen cases; a ridge's are about 1 for the class and else 0.
        own, other = size(self._outputs(self._embed_windows(everything.windows))), size(np.eye(count))
        share, self.sharpness_ = _READOUT_SHARE, 5 * other
        if held_out is not None and checked is not None:
            weight, bias = solve_readout(features(early), early.classes, count)
            answers = (torch.from_numpy(features(held_out)) @ weight.T + bias).numpy()
            share, self.sharpness_ = fit_blend(
                checked / size(checked), answers / other, share, self._prior_correction(), held_out.classes
            )
        network.blend_in(readout, (1 - share) / own, share / other)
        self.architecture_["readout"] = True

    def _augmentation(self, pool: _Pool, random: np.random.Generator) -> Augmentation:
        some = random.permutation(len(pool.classes))[: max(64, 2**21 // (self.window_ * len(self.channels_)))]
        cases = (pool.windows.take(some) - np.array(self.schema_.mean)[:, None]) / self.schema_.scale[:, None]
        return SENSOR_VARIATION.within_classes(cases, pool.classes[some])

"""Training a classifier on the user's photos."""

import os
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from patchloom.errors import InputError, check_choice, check_positive, listed
from patchloom.feedback import note
from patchloom.models.fitted import Fitted, classes_of, seed_of
from patchloom.reading.labelled.photos import as_photos
from patchloom.runtime.graphs import has_bf16
from patchloom.scoring.splits import photo_folds
from patchloom.store.checkpoints import KIND, Checkpoint
from patchloom.training.calibration import calibrate
from patchloom.vision.backbones import SCRATCH, Examples, Prepared, open_backbone, prepare
from patchloom.vision.model import ImageModel

if TYPE_CHECKING:
    import pandas as pd

    from patchloom.vision.explanations import Explanation

_MOST_REMEMBERED = 20_000  # training photos
_ENOUGH_HELD_OUT = 500  # photos, to calibrate a head


@dataclass(eq=False, repr=False)
class ImageClassifier(ClassifierMixin, Fitted, BaseEstimator):
    """A Vision Transformer that learns your classes.

    `backbone` is a hub name, a checkpoint folder, "auto" (DINOv2 small, downloaded once) or "scratch". `finetune` is
    what trains: "head", the last n blocks, or "all". "auto" is the head, or all of a model from scratch.

    >>> images = np.repeat(np.uint8([40, 50, 200, 210]), 8 * 8).reshape(4, 8, 8, 1)
    >>> model = ImageClassifier("scratch", image_size=8, steps=30).fit(images, ["dark", "dark", "light", "light"])
    >>> model.predict(images[[0, 3]]).tolist()
    ['dark', 'light']
    """

    kind = KIND
    _learned_attribute = "model_"

    backbone: str | os.PathLike[str] = "auto"
    _: KW_ONLY
    finetune: str | int = "auto"
    image_size: str | int | tuple[int, int] = "auto"
    steps: int | str = "auto"
    random_state: int | None = 0
    time_limit: float | None = None
    precision: str = "auto"
    device: str = "auto"
    progress: bool | None = None

    model_: ImageModel = field(init=False)  # what `patchloom.load` gives for the saved classifier
    stopped_: str | None = field(init=False)
    unread_: list[str] = field(init=False)  # why each photo that was left out could not be read

    @property
    def _fitted(self) -> ImageModel:
        self.check_fitted()
        return self.model_

    @property
    def classes_(self) -> np.ndarray:
        return self.model_.classes_

    def predict(self, X: Any, executor: Executor | None = None) -> np.ndarray:
        return self._fitted.predict(X, executor)

    def predict_proba(self, X: Any, executor: Executor | None = None) -> np.ndarray:
        """Calibrated probabilities, (images, classes), in the order of `classes_`."""
        return self._fitted.predict_proba(X, executor)

    def embed(self, X: Any, executor: Executor | None = None) -> np.ndarray:
        return self._fitted.embed(X, executor)

    def annotate(self, X: Any, top_k: int = 1, executor: Executor | None = None) -> "pd.DataFrame":
        return self._fitted.annotate(X, top_k, executor)

    def explain(self, image: Any, label: Any = None) -> "Explanation":
        return self._fitted.explain(image, label)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a model folder with the backbone in it, which opens with no hub."""
        self._fitted.save(folder)

    def describe(self) -> str:
        checkpoint, blocks = self._fitted.checkpoint, self._blocks()
        trained = {0: "a new head", None: "every weight trained"}.get(blocks, f"the last {blocks} blocks trained")
        height, width = checkpoint.preprocessing.size
        return f"{checkpoint.name} with {trained}, on whole photos at {height}×{width} (height × width)"

    def _blocks(self) -> int | None:
        """How many blocks train; None is everything."""
        choice = str(self.finetune).strip().lower()
        if self.backbone == SCRATCH:
            check_choice("from scratch, finetune", choice, ("auto", "all"))
            return None
        if choice not in ("auto", "head", "all") and not choice.isdecimal():
            raise InputError(f"finetune is {self.finetune!r}; choose 'auto', 'head', 'all' or a number of blocks")
        return None if choice == "all" else int(choice) if choice.isdecimal() else 0

    def prepare(self, X: Any, y: Any = None, groups: Any = None) -> Prepared:
        """Read and embed the photos once. `fit` takes the result, or any rows of it."""
        if isinstance(X, Prepared):
            return X
        photos, blocks = as_photos(X, y, groups), self._blocks()
        classes_of(photos.table["label"])  # refuses bad labels before anything is downloaded
        check_choice("precision", self.precision, ("auto", "float32"))
        backbone = ImageModel(open_backbone(self.backbone, self.image_size, photos), self.precision, self.device)
        backbone.progress, encoder = self.progress, backbone.checkpoint.config.encoder
        if (blocks or 0) > encoder.depth:
            raise InputError(f"finetune is {blocks}, but {backbone.checkpoint.name} has {encoder.depth} blocks")
        return prepare(photos, backbone, with_pixels=blocks != 0)

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """Train on images with a label `y` each, on a folder per class, or on a manifest.

        A photo that cannot be read is left out, with a note.
        """
        started, seed = time.monotonic(), seed_of(self.random_state)
        limit = None if self.time_limit is None else check_positive("time_limit", self.time_limit)
        self.__dict__.pop("model_", None)
        photos = self.prepare(X, y, groups)
        if photos.unread and photos is not X:
            note(f"{len(photos.unread):,} photos could not be read, and are left out: {listed(photos.unread, 3)}")
        labels, classes = classes_of(photos.table["label"])
        start, folds = photos.backbone.checkpoint, photo_folds(photos, 5)
        seen = tuple(photos.table["digest"].unique()[:_MOST_REMEMBERED])
        checkpoint = replace(start, config=replace(start.config, classes=len(labels)), labels=labels, seen=seen)
        self.stopped_, self.unread_, calibrated = None, photos.unread, False
        if start.weights is not None:  # fine-tuning starts from this head too, as a random one would harm the features
            weight, bias, calibrated = fit_head(photos.embeddings[photos.table["row"]], classes, folds)
            checkpoint = replace(checkpoint, changed={"head.weight": weight, "head.bias": bias})
        if self._blocks() != 0:
            whole = [test for train, test in folds if len(np.unique(classes[train])) == len(labels)]
            held_out, calibrated = whole[-1][:: 1 + len(whole[-1]) // 500] if whole else np.empty(0, int), bool(whole)
            assert photos.pixels is not None
            examples = Examples([photos.pixels[row] for row in photos.table["row"]], classes, held_out)
            checkpoint = self._trained(checkpoint, examples, limit and started + limit, seed)
        if not calibrated:
            note("no photos could be held out with every class still in training, so probabilities are not calibrated")
        self.model_ = ImageModel(checkpoint, self.precision, self.device)
        self.model_.progress = self.progress
        if self.stopped_ == "interrupted":
            raise KeyboardInterrupt
        return self

    def _trained(self, start: Checkpoint, examples: Examples, deadline: float | None, seed: int) -> Checkpoint:
        import torch

        from patchloom.devices import few_threads, idle_cores, resolve_device, seeded
        from patchloom.nn.networks.vit import PhotoModel, ViT
        from patchloom.training.loop import Run
        from patchloom.vision.finetuning import automatic_plan, finetune

        random, device = np.random.default_rng(seed), resolve_device(self.device)
        run = Run(deadline, self.progress, random)
        scratch, blocks = start.weights is None, self._blocks()
        plan, batch = automatic_plan(len(examples.pixels), blocks, scratch)
        if self.steps != "auto":
            plan = replace(plan, steps=max(1, round(check_positive("steps", self.steps))))
        on_cpu = device.type == "cpu"
        half = has_bf16() and not scratch if on_cpu else torch.cuda.get_device_capability(device) >= (8, 0)
        with few_threads(idle_cores()), seeded(int(random.integers(2**31))):
            model = PhotoModel(ViT(start.config), start.preprocessing) if scratch else PhotoModel.of(start)
            changed = finetune(model.to(device), examples, blocks, plan, batch, half and self.precision == "auto", run)
        self.stopped_ = run.stopped
        return replace(start, changed=changed)

    def predict_prepared(self, photos: Prepared) -> np.ndarray:
        """`predict`, from the embeddings where only the head was trained."""
        if self._blocks() != 0:
            return self.predict(photos.items)
        head = self._fitted.checkpoint.changed
        logits = photos.embeddings[photos.table["row"]] @ head["head.weight"].T + head["head.bias"]
        return self.classes_[logits.argmax(1)]


def fit_head(
    embeddings: np.ndarray, classes: np.ndarray, folds: Sequence[tuple[np.ndarray, np.ndarray]]
) -> tuple[np.ndarray, np.ndarray, bool]:
    """A linear head's weight and bias for classes 0 to k - 1, and whether the folds sufficed to calibrate them."""
    logits, truth = list[np.ndarray](), list[np.ndarray]()
    for train, test in folds:
        if sum(map(len, truth)) < _ENOUGH_HELD_OUT and len(np.unique(classes[train])) == classes.max() + 1:
            weight, bias = _logistic(embeddings[train], classes[train])
            logits.append(embeddings[test] @ weight.T + bias)
            truth.append(classes[test])
    temperature = calibrate(np.concatenate(logits), np.concatenate(truth)).temperature if logits else 1.0
    weight, bias = _logistic(embeddings, classes)
    return (weight / temperature).astype(np.float32, order="C"), (bias / temperature).astype(np.float32), bool(logits)


def _logistic(embeddings: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Centred and scaled to a mean length of 1, so that one penalty suits any backbone."""
    mean = embeddings.mean(0)
    length = float(np.sqrt(embeddings.var(0).sum())) or 1.0
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = LogisticRegression(C=100, max_iter=300).fit((embeddings - mean) / length, classes)
    weight, bias = model.coef_ / length, model.intercept_ - model.coef_ @ mean / length
    if len(weight) == 1:  # for two classes scikit-learn gives one logit, which is split in two
        weight, bias = np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2
    return weight, bias

"""Training a classifier on the user's photos."""

import os
import time
from concurrent.futures import Executor
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin

from patchloom.errors import InputError, check_choice, check_positive, listed
from patchloom.feedback import note
from patchloom.models.fitted import Fitted, classes_of, seed_of
from patchloom.reading.labelled.inspections import means_good
from patchloom.reading.labelled.photos import as_photos
from patchloom.runtime.graphs import has_bf16
from patchloom.runtime.placement import quick_device
from patchloom.scoring.operating_point import least_to_pass, normal_class
from patchloom.scoring.splits import photo_folds, photo_units
from patchloom.store.checkpoints import KIND, Checkpoint
from patchloom.training.calibration import softmax
from patchloom.vision.backbones import SCRATCH, Examples, Prepared, open_backbone, prepare, remembered
from patchloom.vision.explanations import Explanation
from patchloom.vision.heads import fit_head
from patchloom.vision.model import ImageModel, logits_of
from patchloom.vision.patches.memory import automatic_size, fill_bank, held_out
from patchloom.vision.patches.runner import PhotoRunner
from patchloom.vision.patches.scores import defect_features

if TYPE_CHECKING:
    import pandas as pd

# Gains of the embedding, of the unusual patches' look, and of their score. With few defects the small ones win.
_GAINS = (0.03, 0.15, 0.1), (0.15, 0.3, 0.2), (1, 1, 0.5)


@dataclass(eq=False, repr=False)
class ImageClassifier(ClassifierMixin, Fitted, BaseEstimator):
    """A Vision Transformer that learns your classes.

    `backbone` is a hub name, a checkpoint folder, "auto" (DINOv2 small, downloaded once) or "scratch". `finetune` is
    what trains: "head", the last n blocks, or "all". "auto" is the head, or all of a model from scratch.

    `normal` is the class with no defect; by default, one with a name such as good or ok. A head then also reads how
    each patch differs from the good ones, and `miss_rate` is the most of the defects that may pass as normal.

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
    normal: Any = None
    miss_rate: float | None = None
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

    def explain(self, image: Any, label: Any = None) -> Explanation:
        return self._fitted.explain(image, label)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a model folder with the backbone in it, which opens with no hub."""
        self._fitted.save(folder)

    def describe(self) -> str:
        checkpoint, blocks = self._fitted.checkpoint, self._blocks()
        trained = {0: "a new head", None: "every weight trained"}.get(blocks, f"the last {blocks} blocks trained")
        trained += " that reads the patches too" * checkpoint.has_memory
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

    def _normal(self, labels: tuple[Any, ...]) -> int | None:
        named = [label for label in labels if means_good(label)]
        return normal_class(
            labels, named[0] if self.normal is None and len(named) == 1 else self.normal, self.miss_rate
        )

    def prepare(self, X: Any, y: Any = None, groups: Any = None) -> Prepared:
        """Read and embed the photos once. `fit` takes the result, or any rows of it."""
        if isinstance(X, Prepared):
            return X
        photos, blocks = as_photos(X, y, groups), self._blocks()
        normal = self._normal(classes_of(photos.table["label"])[0])  # refuses bad labels before any download
        check_choice("precision", self.precision, ("auto", "float32"))
        start = open_backbone(self.backbone, self.image_size, photos, with_patches=normal is not None and blocks == 0)
        if (blocks or 0) > start.config.encoder.depth:
            raise InputError(f"finetune is {blocks}, but {start.name} has {start.config.encoder.depth} blocks")
        return prepare(
            photos, PhotoRunner(start, self.precision, quick_device(self.device)), blocks != 0, self.progress
        )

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
        runner, folds, normal = photos.features.runner, photo_folds(photos, 5), self._normal(labels)
        config = replace(runner.checkpoint.config, classes=len(labels))
        checkpoint = replace(runner.checkpoint, config=config, labels=labels, seen=remembered(photos), normal=normal)
        self.stopped_, self.unread_, tested, chances = None, photos.unread, np.empty(0, int), np.empty((0, len(labels)))
        if (
            checkpoint.weights is not None
        ):  # fine-tuning starts from this head too: a random one would harm the features
            checkpoint, tested, chances = self._with_head(checkpoint, photos, classes, folds, seed)
        if self._blocks() != 0:
            whole = [test for train, test in folds if len(np.unique(classes[train])) == len(labels)]
            tested = whole[-1][:: 1 + len(whole[-1]) // 500] if whole else np.empty(0, int)
            assert photos.pixels is not None
            pixels = [photos.pixels[row] for row in photos.table["row"]]
            examples = Examples(pixels, classes, tested, stay_out=self.miss_rate is not None)
            checkpoint = self._trained(checkpoint, examples, limit and started + limit, seed)
            runner = PhotoRunner(checkpoint, self.precision, runner.device)
            if self.miss_rate is not None:
                chances = ImageModel(checkpoint, self.precision, self.device, runner).predict_proba(
                    photos[tested].items
                )
        if not len(tested):
            note("no photos could be held out with every class still in training, so probabilities are not calibrated")
        if self.miss_rate is not None:
            least = least_to_pass(chances[classes[tested] != normal, normal], self.miss_rate)
            checkpoint = replace(checkpoint, least_normal=least)
        self.model_ = ImageModel(checkpoint, self.precision, self.device, runner)
        self.model_.progress = self.progress
        if self.stopped_ == "interrupted":
            raise KeyboardInterrupt
        return self

    def _with_head(
        self, start: Checkpoint, photos: Prepared, classes: np.ndarray, folds: Any, seed: int
    ) -> tuple[Checkpoint, np.ndarray, np.ndarray]:
        """Also the photos that were held out to calibrate it, and their probabilities."""
        features, rows = photos.features, photos.table["row"].to_numpy()
        blocks, memory, units = [features.embeddings[rows]], {}, np.full(len(features.items), -1)
        units[rows], good = photo_units(photos), classes == start.normal
        if start.taps and len(np.unique(units[rows[good]])) > 1:  # a good photo is compared with the other ones
            bank = fill_bank(features, rows[good], automatic_size(features.patches), np.random.default_rng(seed))
            found = held_out(features, bank, rows, units, lambda *own: defect_features(np, *own))
            defects = np.array([found[row] for row in rows])
            blocks, memory = [*blocks, defects[:, :-1], defects[:, -1:]], {"memory.bank": bank.entries}
            start = replace(start, threshold=float(np.exp(np.quantile(defects[good, -1], 0.95))))
        head = fit_head(blocks, _GAINS if memory else [[1]], classes, folds, every_fold=self.miss_rate is not None)
        memory |= {"memory.weight": np.hstack(head.weights[1:])} if memory else {}
        changed = {"head.weight": head.weights[0], "head.bias": head.bias, **memory}
        return replace(start, changed=changed), head.held_out, head.chances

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

    def prepared_proba(self, photos: Prepared) -> np.ndarray:
        """`predict_proba`, from the features where only the head was trained."""
        model, features, rows = self._fitted, photos.features, photos.table["row"].to_numpy()
        if self._blocks() != 0:
            return model.predict_proba(photos.items)
        heads, search = model.heads, model.search if model.checkpoint.has_memory else None

        def logits(row: int, tokens: np.ndarray) -> np.ndarray:
            return logits_of(np, heads, features.embeddings[row], tokens, search and search(tokens).mean(0))

        found = dict(features.map(rows, logits)) if search else {row: logits(row, np.empty(0)) for row in rows}
        return softmax(np.array([found[row] for row in rows]))

"""Visual inspection from photos of good parts alone."""

import os
from concurrent.futures import Executor
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from PIL import Image
from sklearn.base import BaseEstimator

from patchloom.errors import InputError, check_choice, check_count, listed
from patchloom.feedback import note
from patchloom.models.fitted import Fitted, seed_of
from patchloom.reading.formats.images import Decoded, decode
from patchloom.reading.labelled.inspections import as_inspection
from patchloom.runtime.placement import quick_device
from patchloom.scoring.splits import photo_units
from patchloom.store.checkpoints import DETECTOR
from patchloom.store.paths import is_path
from patchloom.vision.backbones import SCRATCH, Prepared, open_backbone, remembered
from patchloom.vision.explanations import Explanation
from patchloom.vision.inspection.inspector import ImageInspector
from patchloom.vision.inspection.thresholds import outlying, share_of, threshold_for
from patchloom.vision.patches.features import PhotoFeatures
from patchloom.vision.patches.memory import Bank, automatic_size, fill_bank, held_out
from patchloom.vision.patches.runner import PhotoRunner
from patchloom.vision.patches.scores import score_of, template_score

if TYPE_CHECKING:
    import pandas as pd

_MOST_BANK = 65_536
_CALIBRATED_ON = 1000  # photos, or ten times as many as one false alarm takes


@dataclass(eq=False, repr=False)
class ImageAnomalyDetector(Fitted, BaseEstimator):
    """Finds defects by how far each patch of a photo lies from the nearest patch of a good one.

    `backbone` is a hub name, a checkpoint folder or "auto" (DINOv2 small, downloaded once). `false_alarms` is the
    share of good photos that may be rejected. Raise `image_size` for small defects in large photos.
    """

    kind = DETECTOR
    _learned_attribute = "model_"

    backbone: str | os.PathLike[str] = "auto"
    _: KW_ONLY
    false_alarms: str | float = "auto"
    image_size: str | int | tuple[int, int] = "auto"
    bank_size: str | int = "auto"
    random_state: int | None = 0
    precision: str = "auto"
    device: str = "auto"
    progress: bool | None = None

    model_: ImageInspector = field(init=False)  # what `patchloom.load` gives for the saved detector
    stopped_: str | None = field(init=False)
    unread_: list[str] = field(init=False)  # why each photo that was left out could not be read

    @property
    def _fitted(self) -> ImageInspector:
        self.check_fitted()
        return self.model_

    @property
    def threshold_(self) -> float:
        return self.model_.threshold_

    def anomaly_score(self, X: Any, executor: Executor | None = None) -> np.ndarray:
        """A score for each image; above `threshold_` it is anomalous."""
        return self._fitted.anomaly_score(X, executor)

    def predict(self, X: Any, executor: Executor | None = None) -> np.ndarray:
        """For each image, whether it is anomalous."""
        return self._fitted.predict(X, executor)

    def anomaly_map(self, image: Any) -> np.ndarray:
        """(H, W), the size of the upright photo, in the units of the score."""
        return self._fitted.anomaly_map(image)

    def annotate(self, X: Any, executor: Executor | None = None) -> "pd.DataFrame":
        return self._fitted.annotate(X, executor=executor)

    def explain(self, image: Any) -> Explanation:
        return self._fitted.explain(image)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a model folder with the backbone in it, which opens with no hub."""
        self._fitted.save(folder)

    def describe(self) -> str:
        checkpoint, patches = self._fitted.checkpoint, self._fitted.heads["memory.bank"].shape[1]
        height, width = checkpoint.preprocessing.size
        return (
            f"{checkpoint.name} with a bank of {patches:,} typical good patches, on whole photos at {height}×{width} "
            f"(height × width); the threshold of {self.threshold_:.4g} is for {100 * share_of(self.false_alarms):g}% "
            "of false alarms"
        )

    def prepare(self, X: Any, y: Any = None, groups: Any = None) -> Prepared:
        """Open the backbone for these photos. `fit` takes the result, or any rows of it, and embeds each once."""
        if isinstance(X, Prepared):
            return X
        share_of(self.false_alarms), self._bank_size(1)  # refused before any download
        check_choice("precision", self.precision, ("auto", "float32"))
        if self.backbone == SCRATCH:
            raise InputError("a detector compares photos through a trained backbone; name one, or leave it at auto")
        photos = as_inspection(X, y, groups)
        if not (usable := photos.table["good"] & ~photos.table["test"]).any():
            raise InputError("there are no good photos to train on, outside any test folder")
        start = open_backbone(self.backbone, self.image_size, photos[np.flatnonzero(usable)], with_patches=True)
        runner = PhotoRunner(start, self.precision, quick_device(self.device))
        table = photos.table.assign(row=np.arange(len(photos)))
        return Prepared(photos.items, table, features=PhotoFeatures(photos.items, runner, self.progress))

    def _bank_size(self, patches: int) -> int:
        if self.bank_size == "auto":
            return automatic_size(patches)
        size: Any = int(self.bank_size) if str(self.bank_size).isdecimal() else self.bank_size
        check_count("bank_size", size)
        if not 64 <= size <= _MOST_BANK:
            raise InputError(f"bank_size is {size:,}; give from 64 to {_MOST_BANK:,} patches")
        return size

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """Learn good photos: images, a folder, or a manifest. Photos that are labelled as defects are left out.

        Photos of one group, such as a part or a batch, are held out together when the threshold is set.
        """
        self.__dict__.pop("model_", None)
        photos, random = self.prepare(X, y, groups), np.random.default_rng(seed_of(self.random_state))
        if photos is not X:
            if left := int((skipped := ~photos.table["good"] | photos.table["test"]).sum()):
                note(f"{left:,} photos are defects or lie in a test folder, and are not trained on")
            photos = photos[np.flatnonzero(~skipped)]
        features, rows, share = photos.features, photos.table["row"].to_numpy(), share_of(self.false_alarms)
        bank = fill_bank(features, rows, self._bank_size(features.patches), random)
        units = np.full(len(features.items), -1)
        units[rows] = photo_units(photos)
        some = random.permutation(rows)[: max(_CALIBRATED_ON, round(10 / share))]
        found = held_out(features, bank, some, units, lambda _, distances: score_of(np, distances))
        judged, scores = np.array(list(found), int), np.array(list(found.values()))
        if not len(scores):
            scores = self._scores_of_moved_copies(features, bank)
        elif (odd := outlying(scores)).any():
            names = [features.items[row] if is_path(features.items[row]) else f"image {row}" for row in judged[odd]]
            note(f"{odd.sum():,} photos are so unlike the other good ones that they are left out: {listed(names, 5)}")
            bank, rows, scores = bank.without(judged[odd]), np.setdiff1d(rows, judged[odd]), scores[~odd]

        small = features.thumbnails[np.setdiff1d(rows, list(features.unread))[:_CALIBRATED_ON]]
        template = np.stack([small.mean(0), small.std(0)]).astype(np.float32)
        usual = threshold_for(np.array([template_score(own, template) for own in small]), share, quiet=True)
        arrays = {"bank": bank.entries, "template": template, "template_threshold": np.array([usual], np.float32)}
        start = features.runner.checkpoint
        changed = {**start.changed, **{f"memory.{name}": array for name, array in arrays.items()}}
        threshold = threshold_for(scores, share, quiet=not len(judged))
        checkpoint = replace(start, changed=changed, threshold=threshold, seen=remembered(photos))
        self.stopped_, self.unread_ = None, list(features.unread.values())
        if self.unread_ and X is not photos:
            note(f"{len(self.unread_):,} photos could not be read, and are left out: {listed(self.unread_, 3)}")
        self.model_ = ImageInspector(checkpoint, self.precision, self.device, features.runner)
        self.model_.progress = self.progress
        return self

    def _scores_of_moved_copies(self, features: PhotoFeatures, bank: Bank) -> np.ndarray:
        """With one photo nothing can be held out, so it is turned, moved and exposed as a next one might be."""
        note("with one good photo the threshold is a guess, from moved copies of it; give more photos to measure it")
        settings, search = features.runner.checkpoint.preprocessing, features.search(bank.entries)
        photo = decode(features.items[bank.patches.owners[0]], settings)
        assert isinstance(photo, Decoded)
        pad, copies = max(settings.size) // 8, []
        padded = Image.fromarray(np.pad(photo.pixels, [(pad, pad), (pad, pad), (0, 0)], "reflect"))
        for turn, down, across, gain in (7, 1, 1, 0.8), (-7, -1, 1, 1.2), (3, 1, -1, 1.1), (-3, -1, -1, 0.9):
            moved = padded.rotate(turn, Image.Resampling.BILINEAR, translate=(across * pad // 4, down * pad // 4))
            pixels = (gain * np.asarray(moved)[pad:-pad, pad:-pad]).clip(0, 255).astype(np.uint8)
            copies.append(Decoded(pixels, photo.size))
        return np.array(list(features.runner.map(copies, lambda own: score_of(np, search(own.tokens).mean(0)))))

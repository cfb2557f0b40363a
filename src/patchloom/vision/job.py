"""What the workflows ask of an image model. It imports pandas and torch only where they are needed."""

import json
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from patchloom.errors import InputError, listed
from patchloom.feedback import note
from patchloom.models.job import Job, Request
from patchloom.runtime.nearest import nearest
from patchloom.scoring.tables import Rows, as_frame
from patchloom.store.folder import to_plain
from patchloom.store.paths import IMAGE_SUFFIXES, find_files, is_path
from patchloom.store.resume import ResumeStore, key_of, stamp
from patchloom.training.calibration import softmax
from patchloom.vision.inspection.inspector import ImageInspector, refuse_label
from patchloom.vision.model import ImageModel, logits_of
from patchloom.vision.patches.scores import score_of
from patchloom.vision.predictor import PhotoPredictor

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor

    from patchloom.runtime.tracing import Trace
    from patchloom.scoring.evaluation import Evaluation


Predictor = TypeVar("Predictor", bound=PhotoPredictor)


def refuse_for_photos(options: Mapping[str, Any], *usable: str) -> None:
    if unused := set(options) - set(usable):
        raise InputError(f"{listed(sorted(unused))} is for recordings, but these are photos")


class PhotoJob(Job[Predictor]):
    picture_suffix = "jpg"

    def check(self, request: Request) -> None:
        super().check(request)
        if request.reading or request.joined:
            raise InputError(f"{listed(request.reading or ['join'])} is for recordings, but this is an image model")

    def find_files(self, paths: Any) -> list[Path]:
        return find_files(paths, IMAGE_SUFFIXES)

    def tables(
        self, files: list[Path], request: Request, store: ResumeStore | None, executor: Executor | None
    ) -> Iterator[Rows]:
        model, files = self.model, sorted(files, key=str)
        columns = model.columns(request.embed, request.top_k)
        job = store and key_of(model.identity(), model.precision, columns)
        done = [bool(store and store.has_parts and key_of(job, stamp(file)) in store) for file in files]
        if any(done):
            note(f"going on after {sum(done):,} rows")
        left = [file for file, is_done in zip(files, done, strict=True) if not is_done]
        fresh = model.rows(left, request.embed, request.top_k, executor, request.progress)
        error = list(columns).index("error")

        def row_of(file: Path, is_done: bool) -> Any:
            if store is None:
                return next(fresh)
            if is_done:
                return json.loads(store.get(key_of(job, stamp(file))))
            if (row := next(fresh))[error] is None:  # a file that failed is tried again
                store.put(key_of(job, stamp(file)), json.dumps(row, default=to_plain).encode())
            return row

        return (Rows(columns, [row_of(file, is_done)]) for file, is_done in zip(files, done, strict=True))

    def warm_up(self) -> None:
        self.model.outcomes([])

    def inputs_in(self, file: Path, reading: Mapping[str, Any]) -> list[tuple[str, Any]]:
        return [(str(file), file)]

    def _trace(self, finish: Callable[..., tuple["Tensor", ...]], outputs: list[str], about: dict[str, Any]) -> "Trace":
        """`finish` takes the heads' tensors, the embeddings, the patch tokens and their distances to the bank."""
        import torch

        from patchloom.runtime.tracing import Trace, batches

        checkpoint, network = self.model.checkpoint, self.model.module
        heads = {name: torch.from_numpy(array) for name, array in self.model.heads.items()}
        if checkpoint.optimized:
            note("what optimize chose was measured in this runtime alone, so the model is exported without it")
        width, settings = checkpoint.config.encoder.width, checkpoint.preprocessing

        def function(pixels: "Tensor") -> tuple["Tensor", ...]:
            row = network(pixels)
            if not checkpoint.has_memory:
                return finish(heads, row[:, :width], None, None)
            tokens = row[:, width:].unflatten(1, (len(checkpoint.taps), -1, width))
            return finish(heads, row[:, :width], tokens, nearest(torch, tokens, heads["memory.bank"]).mean(1))

        examples = np.random.default_rng(0).integers(256, size=(3, *settings.size, 3), dtype=np.uint8)
        about |= {name: getattr(settings, name) for name in ("size", "resize", "resample")}
        about |= {"black": settings.levels.black, "white": settings.levels.white} if settings.levels else {}
        return Trace(network, function, batches(pixels=examples), outputs, about)


class ImageJob(PhotoJob[ImageModel]):
    takes, explanation_columns = ("embed", "top_k"), ("label", "probability")

    def evaluate(self, data: Any, y: Any, groups: Any, options: dict[str, Any]) -> "Evaluation":
        from patchloom.data.labels import label_key
        from patchloom.reading.labelled.photos import as_photos
        from patchloom.scoring.evaluation import trained_on_note
        from patchloom.scoring.metrics import worst_first
        from patchloom.vision.label_metrics import answer_columns, score_photos

        model, photos = self.model, as_photos(data, y, groups, options.get("label"), options.get("group"))
        model.check_single_label("evaluate")
        indices = {label: model.class_index(label_key(label)) for label in photos.table["label"].unique()}
        outcomes, width = model.outcomes(photos.items), model.checkpoint.config.encoder.width
        found = [outcome if isinstance(outcome, InputError) else softmax(outcome[width:]) for outcome in outcomes]
        unread = [str(each) for each in found if isinstance(each, InputError)]
        if len(unread) == len(photos):
            raise InputError(f"no image could be read: {unread[0]}")
        read = photos[np.flatnonzero([not isinstance(each, InputError) for each in found])]
        answers = read.table.assign(truth=model.classes_[read.table["label"].map(indices)])
        chances = np.array([each for each in found if not isinstance(each, InputError)])
        answers = answers.assign(baseline=answers["truth"].mode()[0], **answer_columns(model, chances))
        answers["path"] = [str(item) if is_path(item) else "an array" for item in read.items]
        result = score_photos(answers)
        result.rows = worst_first(answers[["path", "label", "probability", "truth", "group"]]).reset_index(drop=True)
        result.unread = unread
        result.notes += trained_on_note(photos.table["digest"].isin(model.checkpoint.seen).sum(), len(photos), "photos")
        return result

    def embeddings(self, query: Any) -> "pd.DataFrame":
        return as_frame([Rows(self.model.columns(embed=True), list(self.model.rows(query, embed=True)))])

    def check_explanation(self, label: Any) -> None:
        self.warm_up()
        if label is not None:
            self.model.class_index(label)

    def explain(self, given: Any, label: Any, picture: Path) -> tuple[Any, Any]:
        (why := self.model.explain(given, label)).save(picture)
        return why.label, why.probability and round(why.probability, 6)

    def export_trace(self) -> "Trace":
        import torch

        from patchloom.scoring.operating_point import about_rule

        checkpoint = self.model.checkpoint

        def finish(heads: dict[str, "Tensor"], embedding: "Tensor", *patches: "Tensor") -> tuple["Tensor", ...]:
            if not checkpoint.labels:
                return (embedding,)
            logits = logits_of(torch, heads, embedding, *patches)
            answer = logits.softmax(1) if checkpoint.problem == "single_label" else logits
            return logits.sigmoid() if checkpoint.problem == "multi_label" else answer, embedding

        answer = "values" if checkpoint.problem == "regression" else "probabilities"
        rule = about_rule(checkpoint.labels, checkpoint.normal, checkpoint.least_normal)
        outputs = [answer, "embeddings"] if checkpoint.labels else ["embeddings"]
        return self._trace(finish, outputs, {"classes": checkpoint.labels, **rule})


class InspectionJob(PhotoJob[ImageInspector]):
    explanation_columns = "alarm", "score"

    def evaluate(self, data: Any, y: Any, groups: Any, options: dict[str, Any]) -> "Evaluation":
        """Of a folder with a test part, that part."""
        from patchloom.reading.labelled.inspections import as_inspection
        from patchloom.vision.inspection.metrics import score_inspection

        refuse_for_photos(options, "label", "group", "normal")
        photos = as_inspection(data, y, groups, scored=True, **options)
        if not (tested := photos.table["test"]).any():
            return score_inspection(self.model, photos)
        return replace(score_inspection(self.model, photos[np.flatnonzero(tested)]), split="the test folder")

    def check_explanation(self, label: Any) -> None:
        refuse_label(label)
        self.warm_up()

    def explain(self, given: Any, label: Any, picture: Path) -> tuple[Any, Any]:
        (why := self.model.explain(given)).save(picture)
        return why.label, why.score and round(why.score, 6)

    def export_trace(self) -> "Trace":
        import torch

        def finish(heads: object, embedding: object, tokens: object, distances: "Tensor") -> tuple["Tensor", ...]:
            return score_of(torch, distances), distances.unflatten(1, self.model.checkpoint.grid)

        return self._trace(finish, ["scores", "maps"], {"threshold": self.model.threshold_})

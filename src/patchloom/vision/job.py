"""What the workflows ask of an image model. It imports pandas and torch only where they are needed."""

import json
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from patchloom.errors import InputError, listed
from patchloom.feedback import note
from patchloom.models.job import ExportPlan, Job, Request
from patchloom.scoring.tables import Rows, as_frame
from patchloom.store.folder import to_plain
from patchloom.store.paths import IMAGE_SUFFIXES, find_files
from patchloom.store.resume import ResumeStore, key_of, stamp
from patchloom.vision.model import ImageModel

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor

    from patchloom.scoring.evaluation import Evaluation


class ImageJob(Job[ImageModel]):
    takes = ("embed", "top_k")
    explanation_columns, picture_suffix = ("label", "probability"), "jpg"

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

    def evaluate(self, data: Any, y: Any, groups: Any, options: dict[str, Any]) -> "Evaluation":
        from patchloom.data.labels import label_key
        from patchloom.reading.labelled.photos import as_photos
        from patchloom.scoring.metrics import score_labels, worst_first

        model, photos = self.model, as_photos(data, y, groups, options.get("label"), options.get("group"))
        model.check_single_label("evaluate")
        indices = {label: model.class_index(label_key(label)) for label in photos.table["label"].unique()}
        answers = photos.table.assign(truth=model.classes_[photos.table["label"].map(indices)])
        table = model.annotate(photos.items)
        if not (readable := table["error"].isna()).any():
            raise InputError(f"no image could be read: {table['error'].iloc[0]}")
        answers = answers.assign(label=table["label"], baseline=answers["truth"].mode()[0])
        result = score_labels(answers[readable], "images")
        rows = table[["path", "label", "probability"]].assign(truth=answers["truth"], group=answers["group"])
        result.rows = worst_first(rows[readable].fillna({"path": "an array"})).reset_index(drop=True)
        result.unread = table["error"].dropna().tolist()
        if seen := photos.table["digest"].isin(model.checkpoint.seen).sum():
            result.notes.append(f"{seen:,} of these {len(photos):,} photos were trained on, so this score flatters")
        return result

    def embeddings(self, query: Any) -> "pd.DataFrame":
        return as_frame([Rows(self.model.columns(embed=True), list(self.model.rows(query, embed=True)))])

    def check_explanation(self, label: Any) -> None:
        self.model.outcomes([])
        if label is not None:
            self.model.class_index(label)

    def inputs_in(self, file: Path, reading: Mapping[str, Any]) -> list[tuple[str, Any]]:
        return [(str(file), file)]

    def explain(self, given: Any, label: Any, picture: Path) -> tuple[Any, Any]:
        (why := self.model.explain(given, label)).save(picture)
        return why.label, why.probability and round(why.probability, 6)

    def export_plan(self) -> ExportPlan:
        checkpoint, network = self.model.checkpoint, self.model.module
        if checkpoint.optimized:
            note("what optimize chose was measured in this runtime alone, so the model is exported without it")

        def function(pixels: "Tensor") -> tuple["Tensor", ...]:
            embedding, logits = network(pixels).tensor_split([checkpoint.config.encoder.width], 1)
            answer = logits.softmax(1) if checkpoint.problem == "single_label" else logits
            answer = logits.sigmoid() if checkpoint.problem == "multi_label" else answer
            return (answer, embedding) if checkpoint.labels else (embedding,)

        examples = np.random.default_rng(0).integers(256, size=(3, *checkpoint.preprocessing.size, 3), dtype=np.uint8)
        answer = "values" if checkpoint.problem == "regression" else "probabilities"
        outputs = [answer, "embeddings"] if checkpoint.labels else ["embeddings"]
        framing = {name: asdict(checkpoint.preprocessing)[name] for name in ("size", "resize", "resample")}
        return ExportPlan(network, function, "pixels", outputs, examples, {"classes": checkpoint.labels, **framing})

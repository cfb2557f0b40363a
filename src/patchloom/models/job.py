"""What the workflows ask of a fitted model. Each job has a subclass, so no workflow asks what kind a model is."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar

from patchloom.data.shaft import Shaft
from patchloom.errors import InputError, check_choice, listed
from patchloom.scoring.tables import ResultTable
from patchloom.store.resume import ResumeStore

if TYPE_CHECKING:
    import pandas as pd

    from patchloom.runtime.tracing import Trace
    from patchloom.scoring.evaluation import Evaluation
    from patchloom.streaming.deferred import Stream
    from patchloom.streaming.fleet import Fleet


class Model(Protocol):
    @property
    def kind(self) -> str: ...

    def save(self, folder: str | os.PathLike[str]) -> None: ...


JobModel = TypeVar("JobModel", bound=Model)


@dataclass(frozen=True)
class Request:
    """The options of `predict_files`."""

    reading: dict[str, Any] = field(default_factory=dict)
    embed: bool = False
    per: str = "auto"
    top_k: int = 1
    quantiles: Sequence[float] | None = None
    future: Any = None
    joined: str | None = None  # the name of the one recording that the files make, if they do
    several: bool = False  # whether there are several recordings, so that rows need a path
    out: Path | None = None
    progress: bool | None = None


class Job(Generic[JobModel]):
    rows_per: ClassVar[tuple[str, ...]] = ("window", "case")  # the choices for `per`
    takes: ClassVar[tuple[str, ...]] = ()  # which of embed, top_k, quantiles and future apply
    explanation_columns: ClassVar[tuple[str, str]]
    picture_suffix: ClassVar[str]

    def __init__(self, model: JobModel) -> None:
        self.model = model

    def check(self, request: Request) -> None:
        kind = self.model.kind
        if request.embed and "embed" not in self.takes:
            raise InputError(
                f"a {kind} has no embedding; use a classifier, a regressor, a pretrained or an image model"
            )
        given = {"quantiles": request.quantiles is not None, "future": request.future is not None}
        for name in (name for name in given if given[name] and name not in self.takes):
            raise InputError(f"{name} is not for this {kind} model")
        if request.top_k != 1 and "top_k" not in self.takes:
            raise InputError(f"top_k is for image models, but this is a {kind}")
        check_choice("per", request.per, ("auto", *self.rows_per))

    def configured(self, options: dict[str, Any]) -> "Job[JobModel]":
        """The job with any options that set up the model applied, and taken out of `options`."""
        if "machine" in options:
            raise InputError("machine is for a detector that has a normal for each machine")
        if given := [name for name in Shaft._fields if name in options]:
            raise InputError(f"{listed(given)} is for a classifier or a regressor of recordings")
        return self

    def find_files(self, paths: Any) -> list[Path]:
        """The files that the model takes, among files, folders and globs."""
        raise NotImplementedError

    def tables(
        self, files: list[Path], request: Request, store: ResumeStore | None, executor: Executor | None
    ) -> Iterator[ResultTable]:
        """The rows of `predict_files`, as they are computed. Parts that `store` holds are not computed again."""
        raise NotImplementedError

    def evaluate(self, data: Any, y: Any, groups: Any, options: dict[str, Any]) -> "Evaluation":
        raise NotImplementedError

    def embeddings(self, query: Any) -> "pd.DataFrame":
        """`path`, `embedding` and `error` for each photo or case."""
        raise NotImplementedError

    def check_explanation(self, label: Any) -> None:
        """Refuse a bad model or label once, before it would fail for every file."""

    def inputs_in(self, file: Path, reading: Mapping[str, Any]) -> list[tuple[str, Any]]:
        """The name and content of each photo or recording in a file, which is read as `predict` reads it."""
        raise NotImplementedError

    def explain(self, given: Any, label: Any, picture: Path) -> tuple[Any, Any]:
        """Draw the picture, and return the cells of `explanation_columns`."""
        raise NotImplementedError

    def warm_up(self) -> None:
        """Load what the first answer would."""

    @property
    def normal_label(self) -> Any:
        """The class that means no fault, if the model has one."""
        return None

    def open_fleet(self, hop: str | None, group: str | None, **options: Any) -> "Fleet":
        """Streams that are fed with text. With `group`, one for each value of that column."""
        from patchloom.streaming.fleet import Fleet

        opener: Callable[[str | None], Stream] = partial(self.open_stream, hop, from_text=True, **options)
        machines = getattr(self.model, "machines_", [])
        return Fleet(opener, group, opener(next(iter(machines), None)).channels)  # which refuses bad options now

    def open_stream(self, hop: str | None, key: str | None = None, **options: Any) -> "Stream":
        raise InputError(f"this is an {self.model.kind} model; only sensor models run on a stream")

    def export_trace(self) -> "Trace":
        """The graph of an exported file, which other programs run."""
        raise NotImplementedError

    def export_extras(self) -> dict[str, str]:
        """Further metadata for that file."""
        return {}

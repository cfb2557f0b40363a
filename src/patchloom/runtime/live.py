"""A model on an endless stream."""

import os
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.feed import Feed, Samples
from patchloom.errors import InputError
from patchloom.feedback import Tally
from patchloom.runtime.steps import Stepper
from patchloom.store.state import State, nested, part, write_state

_CHECKED_SAMPLES = 64  # the first so many are compared with the training data


class LiveStream:
    """Takes chunks of any size, and gives the rows that the batch call gives. Make one with `model.stream()`."""

    def __init__(self, feed: Feed, stepper: Stepper, identity: np.ndarray) -> None:
        self._feed, self._stepper, self._identity = feed, stepper, identity

    @property
    def counts(self) -> Tally:
        """The trouble met so far: malformed, late and wild rows, gaps, and infinite values."""
        return self._feed.tally

    @property
    def received(self) -> int:
        """How many usable samples have come."""
        return self._feed.received

    def push(self, chunk: Any) -> pd.DataFrame:
        """The rows that a (channels, time) array, a table or `{name: (values, times)}` completes: often none."""
        return self._rows(self._feed.push(chunk))

    def flush(self) -> pd.DataFrame:
        """At the end of a stream: the rows that were waiting for late samples, or for a first full window."""
        rows = self._rows(self._feed.flush())
        short = self._stepper.finish(self._feed.clock, self._feed.rate)
        return rows if short is None else short

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state atomically. `model.stream(state=path)` goes on from it."""
        write_state(path, self.state())

    def state(self) -> State:
        return {"model": self._identity} | nested("feed", self._feed.state()) | nested("steps", self._stepper.state())

    def restore(self, state: State, source: object) -> None:
        if not np.array_equal(state.get("model", ()), self._identity):
            raise InputError(
                f"{source} is the state of another model, or of other stream options; remove it to start anew"
            )
        self._feed.restore(part("feed", state))
        self._stepper.restore(part("steps", state))

    def _rows(self, samples: Samples) -> pd.DataFrame:
        values, times = samples
        if self._stepper.seen < _CHECKED_SAMPLES <= self._stepper.seen + values.shape[-1]:
            self._feed.schema.check_scale(values[0].T)
        return self._stepper.add(values, times, self._feed.clock, self._feed.rate)

"""What every estimator shares, for sensors or for photos. It needs no torch."""

from typing import Any, ClassVar

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state

from patchloom.errors import InputError, listed


class Unfitted(NotFittedError, InputError):
    pass


class Fitted:
    _learned_attribute: ClassVar[str]  # the one that `fit` sets last

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, self._learned_attribute)

    def check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise Unfitted(f"this {type(self).__name__} is not fitted; call fit, or patchloom.load a saved model")


def seed_of(random_state: Any) -> int:
    try:
        return int(check_random_state(np.random.RandomState() if random_state is None else random_state).randint(2**31))
    except ValueError as error:
        raise InputError(f"random_state must be None or a whole number from 0, not {random_state!r}") from error


def classes_of(labels: Any) -> tuple[tuple[Any, ...], np.ndarray]:
    """The classes in order, and each case's number among them."""
    try:
        names, numbers = np.unique(np.asarray(labels), return_inverse=True)
    except TypeError as error:
        raise InputError(
            f"labels must be all text or all numbers; they are {listed(map(repr, set(labels)))}"
        ) from error
    if len(names) < 2:
        raise InputError(f"every case is labelled {names[0]}; a classifier needs two classes or more")
    if names.dtype.kind == "f" and len(names) > 20 and (names % 1).any():
        raise InputError(f"the labels are {len(names):,} different measurements; use a Regressor (fit regress)")
    return tuple(names.tolist()), numbers

"""A member: one method that a model fits, such as the patch transformer or a ridge regression."""

from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from torch import nn

from patchloom.errors import InputError
from patchloom.members.names import member_names

Task = TypeVar("Task")  # a job's training data and settings
AnyMember = TypeVar("AnyMember", bound="Member[Any]")


class Member(nn.Module, Generic[Task]):
    """A torch module, so one `forward` serves batches, streams and export, and `state_dict` saves it as arrays.

    The constructor must make every parameter and buffer in its final shape, since loading only fills them in.
    """

    name: ClassVar[str]
    streams: ClassVar[bool] = True
    exports: ClassVar[bool] = True

    @classmethod
    def obstacle(cls, task: Task) -> str | None:
        """Why this member cannot be fitted to the task, or None if it can."""
        return None

    @classmethod
    def is_automatic(cls, task: Task) -> bool:
        """Whether `members="auto"` includes it. The answer must not depend on how the data was split."""
        return True

    def prior(self, task: Task) -> float:
        """Its weight relative to the other members, before the validation data is looked at."""
        return 1.0

    def is_needed(self, task: Task) -> bool:
        """Whether it is refitted and saved even if the blend gives it no weight."""
        return False

    def fit(self, task: Task) -> np.ndarray:
        """Train, and return the outputs for the validation data from before any training on that data."""
        raise NotImplementedError

    def refit(self, task: Task) -> None:
        """Train on the validation data too. This is called only if the blend keeps the member."""


def choose_members(asked: str | Sequence[str], known: Sequence[type[AnyMember]], task: Any) -> list[type[AnyMember]]:
    """The members to fit, in the order of `known`."""
    if (names := member_names(asked, [member.name for member in known])) is None:
        return [member for member in known if not member.obstacle(task) and member.is_automatic(task)]
    chosen = [member for member in known if member.name in names]
    for member in chosen:
        if obstacle := member.obstacle(task):
            raise InputError(f"the member {member.name} {obstacle}; leave it out of members")
    return chosen

"""The blend: a weighted sum of members, with the weights that the validation data favours."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import permutations
from typing import Any, Generic, Protocol, cast

import numpy as np
from torch import Tensor, nn

from patchloom.errors import InputError, listed
from patchloom.members.losses import Loss
from patchloom.members.member import AnyMember
from patchloom.members.names import TRANSFORMER, Contribution
from patchloom.training.loop import Run
from patchloom.training.team import current_team

# Both are in units of log-likelihood.
_PRIOR_STRENGTH = 15.0  # times the squared distance from the prior weights
_LEAST_GAIN = 0.5  # a member that gains less is dropped


class BlendTask(Protocol):
    @property
    def run(self) -> Run: ...

    @property
    def outputs(self) -> list[np.ndarray]:
        """For the validation data, from the members that are fitted so far."""

    def loss(self, outputs: np.ndarray) -> Loss | None:
        """The loss for these outputs of all members on the validation data, or None if there is no such data."""


class Blend(nn.ModuleDict, Generic[AnyMember]):
    def __init__(self, members: Iterable[AnyMember], contributions: Mapping[str, Contribution]) -> None:
        super().__init__({member.name: member for member in members if _is_kept(member.name, contributions)})
        self.contributions = dict(contributions)

    @classmethod
    def empty(
        cls, known: Sequence[type[AnyMember]], contributions: Mapping[str, Contribution], *arguments: Any
    ) -> "Blend[AnyMember]":
        """A blend to load saved weights into. `arguments` go to each member's constructor."""
        if unknown := set(contributions) - {member.name for member in known}:
            raise InputError(f"the model has the unknown member {listed(sorted(unknown))}; upgrade patchloom")
        if not np.isclose(sum(each.weight for each in contributions.values()), 1):
            raise ValueError("the weights of its members do not sum to 1")
        return cls([member(*arguments) for member in known if _is_kept(member.name, contributions)], contributions)

    @property
    def members(self) -> dict[str, AnyMember]:
        return {name: cast(AnyMember, self[name]) for name in self.contributions if name in self}

    def combine(self, output_of: Callable[[AnyMember], Any]) -> Any:
        """The weighted sum of the members' outputs. A member with no weight is not run."""
        weights = [(self.contributions[name].weight, member) for name, member in self.members.items()]
        first, *others = (weight * output_of(member) for weight, member in weights if weight)
        return sum(others, first)

    def forward(self, x: Any) -> Tensor:
        return self.combine(lambda member: member(x))

    def require(self, ability: str) -> None:
        """Refuse, by name, a member that lacks the ability "streams" or "exports"."""
        if unable := [name for name, member in self.members.items() if not getattr(member, ability)]:
            raise InputError(f"the member {listed(unable)} never {ability}; fit the model with other members")


def _is_kept(name: str, contributions: Mapping[str, Contribution]) -> bool:
    """The transformer is saved even with no weight, since `embed` and `init` use it."""
    return name in contributions and (
        contributions[name].weight > 0 or contributions[name].needed or name == TRANSFORMER
    )


def fit_blend(
    members: Sequence[AnyMember], task: BlendTask, earlier: Mapping[str, Contribution] | None = None
) -> tuple[Blend[AnyMember], np.ndarray]:
    """Fit and weigh the members. Returns the blend, and its outputs for the validation data.

    The weights of an `earlier` blend of the same members are the prior.
    """
    # The transformer comes first in the list and is fitted last, since it takes whatever time is left.
    for member in reversed(members):
        task.outputs.insert(0, member.fit(task))
    outputs = np.stack(task.outputs)
    weights = np.array([member.prior(task) for member in members])
    if earlier is not None and set(earlier) == {member.name for member in members}:
        weights = np.array([earlier[member.name].weight for member in members])
    weights /= weights.sum()
    rows = [Contribution(weight) for weight in weights.tolist()]
    if (loss := task.loss(outputs)) is not None:
        weights = weigh(loss, weights)
        if (team := current_team()) is not None:  # rounding must not make the workers keep different members
            weights = np.frombuffer(team.first_workers(weights.tobytes()))
        rows = [contribution_of(loss, weights, index) for index in range(len(members))]
    pairs = zip(members, rows, strict=True)
    blend = Blend(members, {member.name: replace(row, needed=member.is_needed(task)) for member, row in pairs})
    return blend.eval(), np.einsum("m,m...->...", weights.astype(outputs.dtype), outputs)


def refit_blend(blend: Blend[Any], task: BlendTask) -> None:
    try:
        for name, member in reversed(blend.members.items()):
            row = blend.contributions[name]
            if (row.weight or row.needed) and task.run.stopped != "interrupted":
                member.refit(task)
    except KeyboardInterrupt:  # the members are usable as they are
        if current_team() is not None:
            raise
        task.run.stopped = "interrupted"


def weigh(loss: Callable[[np.ndarray], float], prior: np.ndarray) -> np.ndarray:
    """Weights from 0 that sum to 1. They leave the prior only as far as the evidence in `loss` pays for."""

    @cache
    def cost_of(weights: tuple[float, ...]) -> float:
        return loss(np.array(weights)) + _PRIOR_STRENGTH * float(np.square(weights - prior).sum())

    def cost(weights: np.ndarray) -> float:
        return cost_of(tuple(weights))

    weights, unit = prior, np.eye(len(prior))
    for step in 1 / 4, 1 / 8, 1 / 16:
        while True:  # move weight from one member to another for as long as that helps
            pairs = permutations(range(len(prior)), 2)
            moves = [weights + min(step, weights[giver]) * (unit[taker] - unit[giver]) for giver, taker in pairs]
            if (best := min([weights, *moves], key=cost)) is weights:
                break
            weights = best
    for index in np.argsort(weights):
        if (rest := _without(weights, index)) is not None and cost(rest) <= cost(weights) + _LEAST_GAIN:
            weights = rest
    return weights


def _without(weights: np.ndarray, index: int) -> np.ndarray | None:
    rest = np.where(np.arange(len(weights)) == index, 0, weights)
    return rest / rest.sum() if rest.any() else None


def contribution_of(loss: Loss, weights: np.ndarray, index: int) -> Contribution:
    rest = _without(weights, index)
    change = None if rest is None else loss.score(weights) - loss.score(rest)
    adds = change if loss.higher_is_better or not change else -change
    return Contribution(float(weights[index]), loss.metric, loss.score(np.eye(len(weights))[index]), adds)

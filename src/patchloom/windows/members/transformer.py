"""The patch transformer, as a member of a classifier or a regressor."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from patchloom.members.names import TRANSFORMER
from patchloom.training.loop import train
from patchloom.training.team import own_share
from patchloom.windows.layouts.base import WindowLayout
from patchloom.windows.members.base import WindowMember, WindowNetwork, WindowTask
from patchloom.windows.targets import Examples, Target

_VALIDATE_AT = 0.6  # of the way through training; the validation examples are trained on from there


class Transformer(WindowMember):
    name = TRANSFORMER

    def __init__(self, layout: WindowLayout, outputs: int) -> None:
        super().__init__(layout, outputs)
        self.network = layout.build(outputs)

    @classmethod
    def obstacle(cls, task: WindowTask) -> None:
        return None

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    def embed(self, x: Tensor, shaft: Tensor) -> Tensor:
        return self.network.embed(x)

    def from_embedding(self, embedding: Tensor) -> Tensor:
        return self.network.head(embedding)

    @torch.no_grad()
    def inherit(self, earlier: WindowNetwork | None, earlier_target: Target, target: Target) -> None:
        """Start from the transformer of the model given as `init`, and from its head if it predicted the same."""
        if earlier is not None:
            weights = {name: tensor for name, tensor in earlier.state_dict().items() if not name.startswith("head.")}
            self.network.load_state_dict(weights, strict=False)
            if type(earlier_target) is type(target):
                target.inherit_head(self.network.head, earlier.head, earlier_target)

    def fit(self, task: WindowTask) -> np.ndarray:
        layout, target, random = task.layout, task.target, task.run.random
        if task.earlier is not None:
            self.inherit(*task.earlier, target)
        plan, batch = layout.schedule(task.options, len(task.everything.targets))
        augmentation = target.augmentation(layout, task.everything, random)
        examples, odds = task.training, _cumulative_chances(task, task.training)
        outputs = np.empty((0, target.outputs), np.float32)

        def next_loss(network: WindowNetwork) -> Tensor:
            index = np.searchsorted(odds, random.random(batch) * odds[-1])
            x = layout.draw(examples.windows, index, augmentation, random).to(task.device)
            targets = torch.from_numpy(examples.targets[index]).to(task.device)
            return target.training_loss(network, x, targets, random if layout.uses_mixup else None)

        def validate(averaged: WindowNetwork) -> None:
            nonlocal examples, odds, outputs
            examples, odds = task.everything, _cumulative_chances(task, task.everything)
            if len(task.validation.targets):
                outputs = layout.run(averaged, task.validation.windows, task.device)
                outputs /= target.size(outputs)

        self.network = train(self.network, next_loss, replace(plan, checks=[_VALIDATE_AT]), task.run, validate)
        if len(outputs) < len(task.validation.targets):  # interrupted before the check
            validate(self.network)
        # Logits keep growing in the rest of training, faster than accuracy does.
        windows = task.validation.windows if len(outputs) else task.everything.windows.evenly(2000)
        size = target.size(layout.run(self.network, windows, task.device))
        for parameter in self.network.head.parameters():
            parameter.data /= size
        return outputs


def _cumulative_chances(task: WindowTask, examples: Examples) -> np.ndarray:
    """The examples of other workers get no chance."""
    chances, mine = np.zeros(len(examples.targets)), own_share(len(examples.targets))
    chances[mine] = task.target.chances(examples.targets)[mine]
    return chances.cumsum()

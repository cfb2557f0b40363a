"""Gradient-boosted trees that scikit-learn grows and torch runs, so that they save, stream and export as arrays."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_DEPTH = 4
_INNER, _LEAVES = 2**_DEPTH - 1, 2**_DEPTH
_TREES = 300  # shared among the classes
_ROWS = 3000  # that the trees of one round see at most, shared among the classes too
_TOTAL_RATE = 10.0  # the learning rate times the rounds


class BoostedTrees(nn.Module):
    """(B, features) to (B, outputs): a value, or a logit for each class. Node n has the children 2n + 1 and 2n + 2."""

    feature: Tensor
    threshold: Tensor
    value: Tensor
    bias: Tensor

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.columns = outputs if outputs > 2 else 1  # two classes need only the difference of their logits
        self.rounds = max(20, _TREES // self.columns)
        self.register_buffer("feature", torch.zeros(self.rounds * self.columns * _INNER, dtype=torch.int64))
        self.register_buffer("threshold", torch.zeros(self.rounds * self.columns * _INNER))
        self.register_buffer("value", torch.zeros(self.rounds * self.columns * _LEAVES))
        self.register_buffer("bias", torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        x, tree = _rounded(x), torch.arange(self.rounds * self.columns, device=x.device)
        node = torch.zeros_like(tree).expand(x.shape[0], -1)
        for _ in range(_DEPTH):
            place = tree * _INNER + node
            node = 2 * node + 1 + (x.gather(1, self.feature[place]) > self.threshold[place])
        total = self.value[tree * _LEAVES + node - _INNER].unflatten(1, (self.rounds, -1)).sum(1)
        return (torch.cat([-total, total], 1) / 2 if len(self.bias) == 2 else total) + self.bias

    def fit(self, x: Tensor, targets: np.ndarray, chances: np.ndarray, seed: int) -> Any:
        """`targets` are values, or class numbers of which none is absent. Returns scikit-learn's model."""
        from sklearn.ensemble import GradientBoostingClassifier, GradientBoostingRegressor  # `predict` does without

        kind = GradientBoostingRegressor if len(self.bias) == 1 else GradientBoostingClassifier
        rate, least = min(0.3, _TOTAL_RATE / self.rounds), int(np.clip(len(x) // 50, 2, 10))
        model = kind(n_estimators=self.rounds, learning_rate=rate, max_depth=_DEPTH, min_samples_leaf=least)
        share = min(0.5, _ROWS / self.columns / len(x))
        model.set_params(init="zero", subsample=share, max_features="sqrt", random_state=seed)
        model.fit(_rounded(x).numpy(), targets, chances / chances.mean())
        feature, threshold, value = zip(*(_complete(tree.tree_) for tree in model.estimators_.ravel()), strict=True)
        self.feature.copy_(torch.from_numpy(np.concatenate(feature)))
        self.threshold.copy_(torch.from_numpy(np.concatenate(threshold)))
        self.value.copy_(torch.from_numpy(rate * np.concatenate(value)))
        return model


def _rounded(x: Tensor) -> Tensor:
    """Otherwise a tree could split on rounding errors, which differ from one batch to another."""
    return (x * 4096).round() / 4096


def _complete(tree: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The features, thresholds and leaf values of a tree, with each early leaf repeated down to the full depth."""
    nodes, inner = np.zeros(1, np.int64), []
    for _ in range(_DEPTH):
        inner.append(nodes)
        children = np.stack([tree.children_left[nodes], tree.children_right[nodes]], 1)
        nodes = np.where(children < 0, nodes[:, None], children).ravel()
    splits = np.concatenate(inner)
    return tree.feature[splits].clip(min=0), tree.threshold[splits], tree.value[nodes, 0, 0]

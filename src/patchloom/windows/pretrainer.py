"""Learning from recordings that have no labels."""

from typing import Any, NoReturn, Self, cast

import numpy as np
import torch
from torch import Tensor

from patchloom.devices import resolve_device
from patchloom.errors import InputError
from patchloom.members.blend import Blend
from patchloom.members.names import Contribution
from patchloom.models.predictor import remember
from patchloom.nn.networks.window_model import WindowTransformer
from patchloom.nn.norms import LIMIT, RevIN
from patchloom.nn.tokenizers.features import describe_patches, patch_features
from patchloom.nn.tokenizers.signal import cut
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.labelled.datasets import as_dataset
from patchloom.runtime.weights import Weights
from patchloom.scoring.evaluation import Evaluation, trained_on_note
from patchloom.store.configs import AdaptiveConfig, tokenizer_config
from patchloom.training.augment import SENSOR_VARIATION
from patchloom.training.loop import train
from patchloom.training.team import own_share
from patchloom.windows.estimator import WindowModel
from patchloom.windows.members.base import WindowMember
from patchloom.windows.members.transformer import Transformer
from patchloom.windows.predictor import WindowPredictor, WindowState
from patchloom.windows.targets import Target

_HIDDEN = 0.7  # of the patches


class Pretrainer(WindowModel):
    """Hides patches of each window, and learns to describe them from the rest.

    The result gives embeddings, and a `Classifier` or a `Regressor` can start from it as their `init`.

    >>> from patchloom import Classifier
    >>> X = np.sin([[np.arange(64) * speed + phase] for speed in (0.2, 0.8) for phase in range(10)])
    >>> start = Pretrainer(steps=20).fit(X)
    >>> Classifier(init=start, steps=20).fit(X[::5], ["slow", "slow", "fast", "fast"]).predict(X[-1:]).tolist()
    ['fast']
    """

    kind = "pretrained"

    @property
    def members_(self) -> NoReturn:
        raise AttributeError("a pretrained model is a transformer alone, with no members")

    def training_data(self, X: Any, y: Any = None, groups: Any = None, **options: Any) -> Dataset:
        """Labels are ignored. Where there are some, they still say which stretches to use."""
        data = as_dataset(X, y, groups, **options).with_rate(self.rate)
        data.segments = data.segments.assign(label=0)
        return data

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """Train on whatever a `Classifier` takes, with or without labels."""
        with self._fitting() as run:
            data, earlier = self.training_data(X, y, groups), self.earlier()
            layout, corpus, windows, _ = self._training_windows(data, earlier)
            layout.check_regular("be pretrained")
            patch, random, device = layout.architecture.patch, run.random, resolve_device(self.device)
            if isinstance(tokenizer_config(layout.architecture.tokenizer), AdaptiveConfig):
                raise InputError("pretraining hides patches at fixed places, so they cannot be adaptive")
            if layout.tokens < 2:
                raise InputError("pretraining needs at least two patches in a window; use a shorter patch")
            target = Target(outputs=len(layout.schema.channels) * patch_features(patch))
            member = Transformer(layout, target.outputs).to(device)
            if earlier is not None:
                member.inherit(earlier.transformer, earlier.state.target, target)
            (plan, batch), mine = layout.schedule(self, len(windows)), windows[own_share(len(windows))]

            def next_loss(network: Any) -> Tensor:
                x = layout.draw(mine, random.integers(len(mine), size=batch), SENSOR_VARIATION, random).to(device)
                guess, truth, _ = masked_patches(network, x, patch, random)
                return (guess - truth).square().sum() / max(1, truth.numel())

            member.network = train(member.network, next_loss, plan, run)
            blend = Blend[WindowMember]([member], {member.name: Contribution(1.0)}).eval()
            seen = remember(layout, corpus.signals, earlier)
            state = WindowState(blend.contributions, seen, data.read_options, layout=layout, groups=[], target=target)
            self.predictor_ = WindowPredictor(state, Weights(blend))
        return self

    @torch.no_grad()
    def reconstruction(self, data: Dataset) -> Evaluation:
        """The error in describing hidden patches, beside taking the mean of the patches that are shown."""
        predictor, data = self._fitted, self.training_data(data)
        layout, network = predictor.state.layout, cast(WindowTransformer, predictor.transformer)
        corpus = layout.corpus(data.recordings)
        if not len(windows := self.labelled_windows(layout, corpus, data.segments)[0].evenly(5000)):
            raise InputError("the data holds no values")
        scaled, random, sums = layout.scaling(predictor.device), np.random.default_rng(0), np.zeros(3)
        for batch in windows.in_batches(2**18):
            x = scaled(torch.from_numpy(batch.take()).to(predictor.device))
            guess, truth, plain = masked_patches(network, x, self.patch_, random)
            sums += [float((guess - truth).square().sum()), float((plain - truth).square().sum()), truth.numel()]
        error, baseline, _ = sums / sums[2]
        result = Evaluation({"mse": error}, "mean of the shown patches", {"mse": baseline}, len(windows), "windows")
        result.notes += trained_on_note(predictor.count_seen(corpus.signals), len(data.recordings))
        return result


def masked_patches(
    network: WindowTransformer, x: Tensor, patch: int, random: np.random.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """For each hidden patch of each channel of scaled windows: the network's guess, the truth, and a plain guess.

    A patch is described by its samples, mean, standard deviation and spectrum. Noise has unpredictable
    samples, but the rest can be learned.
    """
    batch, count, stride = len(x), network.count, network.stride
    ranks = torch.from_numpy(random.random((batch, count)).argsort(1)).to(x.device)
    # Overlapping patches hide their neighbours too, so fewer are chosen.
    hidden = ranks < np.clip(round(_HIDDEN * count * stride / patch), 1, count - 1)
    # The samples are hidden, not the tokens, so nothing leaks through an overlap or the window's statistics.
    ends, places = x.shape[-1] - stride * torch.arange(count - 1, -1, -1), torch.arange(x.shape[-1])
    covers = ((places < ends[:, None]) & (places >= ends[:, None] - patch)).to(x.device, torch.float32)
    guess = network.per_patch(x.masked_fill((hidden.float() @ covers > 0).unsqueeze(1), torch.nan))

    both, mask, _ = cut(torch.cat([x, RevIN()(x)[0]], 1).clamp(-LIMIT, LIMIT).to(guess.dtype), patch, stride, "left")
    level, standard = both.transpose(1, 2).chunk(2, 2)  # (B, N, C, P)
    mask = None if mask is None else mask.transpose(1, 2).chunk(2, 2)[0]
    truth = describe_patches(level, standard, mask)
    whole = torch.ones_like(level[..., 0], dtype=torch.bool) if mask is None else mask.all(-1)
    scored, shown = whole & hidden.unsqueeze(-1), (whole & ~hidden.unsqueeze(-1)).unsqueeze(-1)
    shown_mean = (truth * shown).sum(1, keepdim=True) / shown.sum(1, keepdim=True).clamp(min=1)
    return guess.view_as(truth)[scored], truth[scored], shown_mean.expand_as(truth)[scored]

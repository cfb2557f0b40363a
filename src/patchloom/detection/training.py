"""Training the network to predict the next patch of normal running."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from patchloom.data.windows import Corpus, Windows
from patchloom.nn.networks.next_patch import NextPatchTransformer
from patchloom.training.loop import Plan, Run, train
from patchloom.training.team import own_share

_TOKENS = 48  # in a training sequence
_BATCH_TOKENS = 1536
_LONG_EVERY = 16  # training steps, a sequence is as long as the band, if that is longer
_HOLES_EVERY = 4  # training steps, a stretch is blanked, as in a gap
_MOST_WINDOWS = 200_000


def automatic_steps(tokens: int) -> float:
    return float(np.clip(8 * tokens / _BATCH_TOKENS, 150, 800))


def train_next_patch(
    network: NextPatchTransformer,
    corpus: Corpus,
    cuts: np.ndarray,
    steps: int,
    run: Run,
) -> NextPatchTransformer:
    """Train on each signal up to its cut. The samples are scaled already."""
    stride, patch, channels, random = network.shape.stride, network.shape.patch, corpus.samples.shape[1], run.random

    def sequences(tokens: int, room: float) -> Windows:
        length = int(max(2, min(tokens, room // stride))) * stride
        windows = corpus.forecasts(np.zeros_like(cuts), cuts, 0, length, 1 + int(cuts.sum()) // _MOST_WINDOWS)
        return windows[windows.share_present() > 0]

    typical = np.quantile(cuts, 0.5, weights=cuts, method="inverted_cdf")
    short, band = sequences(_TOKENS, 0.75 * typical), network.encoder.config.band or 0
    long = sequences(band, cuts.max()) if band > _TOKENS else short
    short, long = (windows[own_share(len(windows))] for windows in (short, long))

    def next_loss(network: NextPatchTransformer) -> Tensor:
        windows = long if run.step % _LONG_EVERY == 1 else short
        count = max(1, _BATCH_TOKENS * stride // windows.length // min(network.fused, 4))
        index = random.integers(len(windows), size=count)
        if network.fused > 1:
            source, batch = np.tile(np.arange(channels), (count, 1)), windows.take(index)
        else:
            source = random.integers(channels, size=(count, 1))
            batch = windows.take(index, source[:, 0])
        if run.step % _HOLES_EVERY == 0:
            start, length = random.integers(windows.length, size=(count, 1, 1)), random.integers(1, 6 * stride)
            place = np.arange(windows.length) - start
            batch = np.where((place >= 0) & (place < length), np.nan, batch)
        x = torch.from_numpy(np.ascontiguousarray(batch, np.float64)).to(network.taper.device)
        error = network(x, source=torch.from_numpy(source).to(x.device).unsqueeze(-1)).error[:, :, 1:]
        loss = functional.smooth_l1_loss(error, torch.zeros_like(error), reduction="none")
        return loss[..., :patch].mean() + loss[..., patch:].mean()

    rate = 1e-2 * (32 / network.encoder.config.width) ** 0.5
    return train(network, next_loss, Plan(steps, rate), run, time_share=0.8)

"""What a classifier or a regressor does differently for events and irregular readings."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchloom.data.events import Coding, extent
from patchloom.data.lengths import Length, duration_seconds
from patchloom.data.windows import Windows
from patchloom.devices import few_threads
from patchloom.errors import MAX_TOKENS, InputError, check_limit
from patchloom.feedback import note
from patchloom.nn.event_model import EventTransformer
from patchloom.nn.norms import hold_last
from patchloom.nn.tokenizers.events import BinTokenizer, EventTokenizer
from patchloom.reading.labelled.dataset import Dataset

EVENT_TOKENIZERS = ("bins", "events")
_BINS = 12  # in a window
_BATCH_TOKENS = 2**13


def bins_for(data: Dataset, window: Length, patch: Length) -> tuple[int, float]:
    """The bins in a window, and the bins in a second. Whole recordings are one window each, by default."""

    def seconds(name: str, length: Length, automatic: float) -> float:
        if (found := automatic if length == "auto" else duration_seconds(str(length))) is None or found <= 0:
            raise InputError(
                f"{name} is {length!r}, but irregular data has no samples to count; give a duration ('2s')"
            )
        return found

    segments, whole, spans = data.segments[["recording", "start", "end"]].to_numpy(), True, []
    for recording, start, end in ((data.recordings[index], start, end) for index, start, end in segments):
        whole &= (entire := end - start == len(recording))
        spans.append(
            np.ptp(extent(recording) if entire else recording.main.seconds(np.array([start, max(start, end - 1)])))
        )
    duration = seconds(
        "window", window, float(max(spans) if whole and len(spans) >= 10 else np.median(spans) / 4) or 1.0
    )
    step = seconds("patch", patch, duration / _BINS)
    check_limit(
        "bins in a window", count := max(1, int(np.ceil(duration / step - 1e-6))), MAX_TOKENS, "use a longer patch"
    )
    return count, 1 / step


def event_network(coding: Coding, layers: dict[str, Any]) -> EventTransformer:
    width = layers["width"]
    tokenizer = (
        EventTokenizer(len(coding.sources), coding.most_features, width)
        if "max_tokens" in layers
        else BinTokenizer(len(coding.channels), layers["window"], width)
    )
    return EventTransformer(tokenizer, layers["outputs"], width, layers["depth"], layers["heads"])


def blended(bins: Tensor, targets: Tensor, random: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Each case mixed with its neighbour (Zhang et al., "mixup", 2018). Else its bins are soon memorised."""
    share, bins = torch.from_numpy(random.random((len(bins), 1))).to(bins), hold_last(bins, bins.isfinite())
    return bins.lerp(bins.roll(1, 0), share[..., None]), targets.float().lerp(targets.roll(1, 0).float(), share.float())


def embed_events(network: Any, windows: Windows, budget: int) -> np.ndarray:
    counts, size, device = windows.event_counts(), max(1, _BATCH_TOKENS // budget), network.head.weight.device
    if over := int((counts > budget).sum()):
        note(
            f"{over:,} of {len(counts):,} windows hold more events than the {budget:,} of max_tokens (up to "
            f"{counts.max():,}), so an even sample of each is read; raise max_tokens, or use bins, which count them all"
        )
    with torch.inference_mode(), few_threads():
        batches = (windows.take_events(slice(first, first + size), budget) for first in range(0, len(windows), size))
        return np.concatenate([network.embed(torch.from_numpy(batch).to(device)).cpu().numpy() for batch in batches])

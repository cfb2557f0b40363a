"""A bank of bounded size for the patches of good photos, and each photo's distances to it as if it were new."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
from scipy.sparse import csr_array
from threadpoolctl import threadpool_limits

from patchloom.errors import InputError
from patchloom.runtime.overlap import overlapped
from patchloom.vision.patches.features import PhotoFeatures

Result = TypeVar("Result")
_POOL = 2**16  # patches that the bank is made from at a time
_ROUNDS = 5
_ALIKE = 3  # photos that are held out with each one, since they may show the very same part


class Patches(NamedTuple):
    """The last axis of each is the patches, but for the width of `tokens`."""

    tokens: np.ndarray  # (blocks, patches, width)
    owners: np.ndarray  # the row of the photo that each is from
    distances: np.ndarray  # (blocks, patches): to the nearest entry so far
    homes: np.ndarray  # (blocks, patches): that entry


@dataclass(frozen=True)
class Bank:
    """An entry is the mean direction of the patches that are nearest to it, which averages their noise away."""

    patches: Patches
    size: int

    def sums(self, places: np.ndarray, block: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The entries that these patches belong to in one block, and for each their count and their sum."""
        entries, homes, counts = np.unique(self.patches.homes[block, places], return_inverse=True, return_counts=True)
        tokens = self.patches.tokens[block]
        members = csr_array((np.ones(len(places), np.float32), (homes, places)), (len(entries), len(tokens)))
        return entries, counts, members @ tokens

    @cached_property
    def totals(self) -> tuple[np.ndarray, np.ndarray]:
        """The counts (blocks, size) and the sums (blocks, size, width) of all patches."""
        blocks, count, width = self.patches.tokens.shape
        counts, sums = np.zeros((blocks, self.size), int), np.zeros((blocks, self.size, width), np.float32)
        for block in range(blocks):
            entries, counts[block, entries], sums[block, entries] = self.sums(np.arange(count), block)
        return counts, sums

    @cached_property
    def entries(self) -> np.ndarray:
        """(blocks, size, width). An entry with no patches repeats the fullest one."""
        counts, sums = self.totals
        fullest = sums[np.arange(len(sums)), counts.argmax(1)]
        return _unit(np.where(counts[..., None] > 0, sums, fullest[:, None]))

    def without(self, rows: np.ndarray) -> "Bank":
        stay, (tokens, owners, distances, homes) = ~np.isin(self.patches.owners, rows), self.patches
        return Bank(Patches(tokens[:, stay], owners[stay], distances[:, stay], homes[:, stay]), self.size)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.einsum("...d,...d->...", vectors, vectors))[..., None].clip(1e-12)


def _joined(parts: list[Patches]) -> Patches:
    columns = zip(zip(*parts, strict=True), (1, 0, 1, 1), strict=True)
    return Patches(*(np.concatenate(arrays, axis) for arrays, axis in columns))


def automatic_size(patches: int) -> int:
    return int(np.clip(8 * patches, 2048, 8192))


def fill_bank(features: PhotoFeatures, rows: np.ndarray, size: int, random: np.random.Generator) -> Bank:
    """`size` entries for as many photos as the pool holds, and at most as many again for what the others add."""

    def whole(row: int, tokens: np.ndarray) -> Patches:
        shape = tokens.shape[:2]
        return Patches(tokens, np.full(shape[1], row), np.full(shape, 2, np.float32), np.zeros(shape, int))

    rows, first, pool = random.permutation(rows), max(8, _POOL // features.patches), dict[int, Patches]()
    while len(pool) < first and len(rows):
        taken, rows = np.split(rows, [first - len(pool)])
        pool |= features.map(taken, whole)
    if not pool:
        raise InputError(f"no good photo could be read: {next(iter(features.unread.values()))}")
    bank = _grown(features, _joined([pool[row] for row in sorted(pool)]), 0, size, random)
    if not len(rows):
        return bank

    search, each = features.search(bank.entries, placed=True), max(1, _POOL // 2 // len(rows))

    def farthest(row: int, tokens: np.ndarray) -> Patches:
        distances, homes = search.with_places(tokens)
        places = np.argsort(-distances.sum(0))[:each]
        return Patches(tokens[:, places], np.full(len(places), row), distances[:, places], homes[:, places])

    found: list[Patches] = []
    for _, part in features.map(rows, farthest):
        found.append(part)
        if len(found) > _POOL:  # even with one patch from each photo, so only the farthest stay
            found = sorted(found, key=lambda part: -part.distances.sum())[: _POOL // 2]
    if not found:
        return bank
    rest = _joined(sorted(found, key=lambda part: part.owners[0]))
    more = _grown(features, rest, bank.size, min(size, 1 + size * len(found) // first), random)
    return Bank(_joined([bank.patches, more.patches]), more.size)


def _grown(features: PhotoFeatures, patches: Patches, size: int, more: int, random: np.random.Generator) -> Bank:
    """Rounds of draws that favour the patches farthest from the entries so far, as k-means|| starts.

    A greedy coreset needs a search for each entry. This needs one for each round.
    """
    tokens, _, distances, homes = patches
    blocks, count = distances.shape
    if count <= more:
        return Bank(patches._replace(homes=np.tile(size + np.arange(count), (blocks, 1))), size + count)
    parts, threads = np.array_split(tokens, -(-count // 1024), 1), features.runner.engine().threads
    for draws in filter(None, np.diff(np.linspace(0, more, _ROUNDS + 1).astype(int)).tolist()):
        weights = np.square(distances, dtype=np.float64) + 1e-30
        places = np.array([random.choice(count, draws, replace=False, p=own / own.sum()) for own in weights])
        search = features.search(tokens[np.arange(blocks)[:, None], places], placed=True)
        new, nearest = map(np.hstack, zip(*overlapped(search.with_places, parts, threads), strict=True))
        distances, homes = np.minimum(new, distances), np.where(new < distances, size + nearest, homes)
        size += draws
    return Bank(patches._replace(distances=distances, homes=homes), size)


def held_out(
    features: PhotoFeatures,
    bank: Bank,
    rows: np.ndarray,
    units: np.ndarray,
    work: Callable[[np.ndarray, np.ndarray], Result],
) -> dict[int, Result]:
    """For each row, what `work` makes of its tokens and each patch's distance to a bank of the other parts alone.

    `units` numbers each photo's group. A row with nothing left to be compared with is missing from the result.
    """
    search, (counts, sums) = features.search(bank.entries), bank.totals
    owners, owner_of = np.unique(bank.patches.owners, return_inverse=True)
    looks = features.looks[owners]
    lengths = np.square(looks).sum(1)

    def apart(row: int, tokens: np.ndarray) -> list[Result]:
        others = units[owners] != units[row]
        if not others.all():  # a photo that is not in the bank, such as a defect, is searched as a new one will be
            unlike = np.where(others, lengths - 2 * looks @ features.looks[row], np.inf)
            others[np.argsort(unlike)[: min(_ALIKE, others.sum() // 4)]] = False
        if not others.any():
            return []
        places, passed_over = np.flatnonzero(~others[owner_of]), counts == 0
        distances = np.full(tokens.shape[:2], 2, np.float32)
        for block in range(len(tokens)) if len(places) else ():  # the entries that they share in, less their share
            entries, taken, share = bank.sums(places, block)
            passed_over[block, entries], left = True, counts[block, entries] > taken
            if left.any():
                distances[block] = 1 - (tokens[block] @ _unit(sums[block, entries[left]] - share[left]).T).max(1)
        return [work(tokens, np.minimum(distances, search(tokens, passed_over)).clip(0).mean(0))]

    with threadpool_limits(1):  # each photo has a thread already
        return {row: result[0] for row, result in features.map(rows, apart) if result}

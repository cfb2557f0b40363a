"""Opening a model's live stream, and feeding it a file that is too large to hold."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pandas as pd

from patchloom.data.recording import Recording
from patchloom.data.schema import Schema
from patchloom.errors import check_count
from patchloom.reading.options import ReadOptions
from patchloom.reading.pieces import read_pieces
from patchloom.reading.recordings import piece_as_recording
from patchloom.reading.roles import assign_roles
from patchloom.runtime.scanning import Scanner, ScanPlan
from patchloom.store.folder import to_plain
from patchloom.store.state import as_array, digest
from patchloom.streaming.feed import Feed
from patchloom.streaming.live import LiveStream


def open_stream(
    plan: ScanPlan, schema: Schema, model_identity: str, options: ReadOptions, count: int | None, from_text: bool
) -> LiveStream:
    if count is not None:
        check_count("count", count)
    # A saved state is matched by this digest, so its ingredients must stay the same in every version.
    chosen = {name: value for name, value in asdict(options).items() if name not in ("trained_roles", "categories")}
    settings = json.dumps([model_identity, chosen, count, plan.hop], default=to_plain)
    feed = Feed(schema, options, plan.longest_gap, count, from_text)
    return LiveStream(feed, Scanner(plan, count), digest({"settings": as_array(settings.encode())}), plan.watch)


def rows_in_pieces(plan: ScanPlan, schema: Schema, path: Path, options: ReadOptions) -> Iterator[pd.DataFrame]:
    """The rows of `annotate` for a file of any size."""
    live, is_long = None, None
    for piece in read_pieces(path, options):
        if is_long is None:
            is_long = not isinstance(piece, Recording) and bool(assign_roles(piece, options, live=True).variable)
        piece = piece_as_recording(piece, options) if is_long else piece
        if live is None:
            rest = options
            if isinstance(piece, Recording):  # its channels and its clock have been chosen already
                rest = replace(rest, rate=piece.rate, channels=None, exclude=None, time=None, variable=None, value=None)
            feed = Feed(schema, rest, plan.longest_gap, None, not isinstance(piece, Recording), len(piece))
            live = LiveStream(feed, Scanner(plan), np.empty(0), plan.watch)
        yield live.push(piece)
    if live is not None:
        yield live.flush()


def joined_rows(tables: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """The rows of a stream as one table."""
    parts = list(tables)
    return pd.concat([rows for rows in parts if len(rows)] or parts[-1:], ignore_index=True)

"""Digits from N-MNIST's event camera.

python examples/event_camera.py path/to/nmnist [bins|events]
"""

import sys
from pathlib import Path

import numpy as np

import patchloom


def read_digits(listing: Path) -> tuple[list[patchloom.Recording], np.ndarray]:
    numbers, digits = np.loadtxt(listing, dtype=int).T
    recordings = []
    for number in numbers:  # five bytes an event: x, y, a bit of polarity, and 23 bits of microseconds
        x, y, high, middle, low = np.fromfile(listing.with_name(f"{number}.bs2"), np.uint8).reshape(-1, 5).T.astype(int)
        seconds = ((high & 127) << 16 | middle << 8 | low) / 1e6
        recordings.append(patchloom.Recording.from_events(seconds, {"x": x, "y": y, "on": high >> 7}))
    return recordings, digits


if __name__ == "__main__":
    model = patchloom.Classifier(tokenizer=(*sys.argv, "bins")[2]).fit(*read_digits(Path(sys.argv[1], "train500.txt")))
    print(model.describe(), patchloom.evaluate(model, *read_digits(Path(sys.argv[1], "test100.txt"))), sep="\n")

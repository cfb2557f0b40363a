"""Nine small UEA and UCR problems, CWRU's bearings and MIT-BIH's beats, beside aeon's MiniRocket on the same arrays."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import timed

Split = tuple[list[np.ndarray], Any, Any, list[np.ndarray], Any]  # X, y, groups, X_test, y_test
BEATS = dict.fromkeys("NLRej", "N") | dict.fromkeys("AaJS", "S") | dict.fromkeys("VE", "V")


def archives(folder: Path) -> list[Split]:
    from patchloom.reading.formats.archives import read_archive

    parts = [
        [read_archive(own / f"{own.name}_{part}.ts") for part in ("TRAIN", "TEST")] for own in sorted(folder.glob("*/"))
    ]
    return [(*train, None, *test) for train, test in parts]


def bearings(folder: Path) -> tuple[list[Split], list[Split]]:
    """From no load to full load; and, at no load, the kinds of fault with each size left out in turn."""
    from patchloom import read

    rows = []
    for path in sorted(folder.glob("12k_DE/*_[03].mat")):
        signal, (fault, load) = read(path, channels="*_DE_time").main.values[0], path.stem.split("_")
        rows += [(window, fault, load) for window in signal[: len(signal) // 2048 * 2048].reshape(-1, 1, 2048)]
    X, faults, loads = map(np.array, zip(*rows, strict=True))
    kinds, sizes = (np.array([fault.split("@")[0][part] for fault in faults]) for part in (slice(-3), slice(-3, None)))
    unseen = [((sizes != size) & (loads == "0"), (sizes == size) & (loads == "0")) for size in np.unique(sizes)]
    return [(X[loads == "0"], faults[loads == "0"], None, X[loads == "3"], faults[loads == "3"])], [
        (X[train], kinds[train], None, X[test], kinds[test]) for train, test in unseen
    ]


def beats(folder: Path) -> list[Split]:
    """Two seconds of the first lead at 120 Hz around every third beat."""
    from scipy.signal import resample_poly

    from patchloom import read

    def cut(records: list[int]) -> list[Any]:
        rows = []
        for record in records:
            recording = read(folder / f"{record}.hea", channels="MLII")
            signal = resample_poly(recording["MLII"], 1, 3)
            for seconds, _, symbol in recording.annotations[5:-5:3].itertuples(index=False):
                rows += (
                    [(signal[None, round(seconds * 120) - 140 :][:, :240], BEATS[symbol], record)]
                    if symbol in BEATS
                    else []
                )
        return list(map(np.array, zip(*rows, strict=True)))

    return [(*cut([101, 106, 118, 119, 207, 208, 209, 223]), *cut([100, 200, 210, 213, 214, 222, 232, 233])[:2])]


def scored(path: str, fit: Any, pad: bool) -> dict[str, Any]:
    from sklearn.metrics import f1_score

    runs = []
    for X, y, groups, X_test, y_test in np.load(path, allow_pickle=True):
        if pad:  # MiniRocket takes one length, of at least 9
            length = max(9, *(case.shape[1] for case in [*X, *X_test]))
            X, X_test = (
                np.stack([np.pad(case, ((0, 0), (0, length - case.shape[1]))) for case in cases])
                for cases in (X, X_test)
            )
        model, seconds = timed(lambda: fit(X, np.array(y), groups))  # noqa: B023
        answers = model.predict(X_test)
        runs.append([np.mean(answers == np.array(y_test)), f1_score(y_test, answers, average="macro"), seconds])
    return dict(zip(("accuracy", "f1", "fit"), np.mean(runs, 0).tolist(), strict=True)) | {
        "each": [run[0] for run in runs]
    }


def patchloom(path: str, seed: int, tokenizer: str = "auto") -> dict[str, Any]:
    from patchloom import Classifier

    logging.disable()
    return scored(
        path, lambda X, y, groups: Classifier(random_state=seed, tokenizer=tokenizer).fit(X, y, groups), pad=False
    )


def minirocket(path: str, seed: int) -> dict[str, Any]:
    from aeon.classification.convolution_based import MiniRocketClassifier

    model = MiniRocketClassifier(n_jobs=len(os.sched_getaffinity(0)), random_state=seed)
    for channels in 1, 2:  # numba compiles here, untimed
        model.clone().fit(np.random.default_rng(0).random((10, channels, 20)), np.arange(10) % 2)
    return scored(path, lambda X, y, groups: model.clone().fit(X, y), pad=True)


def write_splits(splits: list[Split], path: Path) -> Path:
    table = np.empty(len(splits), object)
    for row, split in enumerate(splits):
        table[row] = split
    np.save(path, table)
    return path

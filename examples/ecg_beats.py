"""Heartbeats from MIT-BIH's WFDB records and their annotations, scored on other patients. Needs patchloom[wfdb].

python examples/ecg_beats.py path/to/mitdb
"""

import sys
from pathlib import Path

import patchloom

CLASSES = dict.fromkeys("NLRej", "normal") | dict.fromkeys("VE", "ventricular")


def beats(records: list[int]) -> patchloom.Dataset:
    files = [Path(sys.argv[1], f"{record}.hea") for record in records]
    return patchloom.read_dataset(files, channels="MLII", classes=CLASSES)


model = patchloom.Classifier("2s").fit(beats([101, 106, 118, 119, 207, 208, 209, 223]))
print(patchloom.evaluate(model, beats([100, 200, 210, 213, 214, 222, 232, 233])))

"""Bearing faults from CWRU's MATLAB files, with patches in revolutions, scored at a load that is not trained on.

python examples/bearing.py path/to/cwru
"""

import sys
from pathlib import Path

import patchloom

files = sorted(Path(sys.argv[1], "12k_DE").glob("*.mat"))  # named <fault>_<load>.mat
recordings = [patchloom.read(file, channels={"drive end": "*_DE_time"}, rate=12_000) for file in files]
faults, loads = zip(*(file.stem.split("_") for file in files), strict=True)
data = patchloom.Dataset(recordings, faults, loads)
train, test = (data.with_segments(data.segments[(data.groups == "3") == held]) for held in (False, True))

model = patchloom.Classifier("2rev", patch="0.25rev", rpm=1_760).fit(train)
print(model.describe(), patchloom.evaluate(model, test), sep="\n")

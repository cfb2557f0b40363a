"""Stress from Empatica E4 folders, whose six sensors each keep their own rate, scored on other people.

python examples/wristband.py path/to/stress_predict
"""

import sys
from pathlib import Path

import pandas as pd

import patchloom


def read_people(folder: Path) -> patchloom.Dataset:
    log = pd.read_excel(folder / "Processed_data" / "Time_logs.xlsx", engine="calamine", header=None, index_col=0)
    people = sorted((folder / "Raw_data").glob("S*"))
    recordings, tasks = [patchloom.read(person) for person in people], []
    for person, recording in zip(people, recordings, strict=True):
        # The starts and ends of the three tasks, on a 12-hour clock.
        hours = pd.to_timedelta(log.loc[person.name, [8, 9, 12, 13, 16, 17]].astype(str)) / pd.Timedelta("1h")
        stamps = recording.clock.origin.normalize() + pd.to_timedelta(hours + 12 * (hours < 8), "h")
        tasks.append(pd.DataFrame(stamps.to_numpy().reshape(3, 2), columns=["start", "end"]).assign(label="stress"))
    return patchloom.Dataset(recordings, tasks, [person.name for person in people]).with_background("rest")


if __name__ == "__main__":
    data = read_people(Path(sys.argv[1]))
    new = data.segments["group"].isin(["S12", "S13", "S14"])
    model = patchloom.Classifier("60s").fit(data.with_segments(data.segments[~new]))
    print(model.describe(), patchloom.evaluate(model, data.with_segments(data.segments[new])), sep="\n")

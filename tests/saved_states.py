"""Stream states that every later version must go on from, each with the rows that followed it.

    python tests/saved_states.py

writes those that tests/states lacks in the present format. Never change old ones.
"""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from helpers import running, seasons, streamed, timed

import patchloom
from patchloom.store.folder import FORMAT

FOLDER, MODELS = Path(__file__).parent / "states", Path(__file__).parent / "models"


def recipes():
    """Each has a model, simulated data, and the row at which the stream stopped."""
    rig, waves = running(400, 1).round(4), running(200, 2).round(4).to_numpy().T[:2]
    midnight = pd.Timestamp("2024-03-20 23:59:59") + pd.to_timedelta(np.arange(400) * 10, "ms")
    rates = pd.DataFrame({"time (s)": np.arange(200) / 32, "fast": waves[0], "slow": waves[1] - 20})
    yield "array", "1-detector", rig.to_numpy().T, 203
    yield "unsettled", "1-detector", timed(rig), 3
    yield "waiting", "1-detector", timed(rig).drop(range(190, 200)), 203
    yield "resampled", "1-detector", timed(rig, 250), 203
    yield "midnight", "1-detector", rig.assign(time=midnight.strftime("%H:%M:%S.%f")), 203
    yield "seconds", "1-detector", rig.assign(time=timed(rig)["time"].dt.floor("s")), 203
    yield "classifier", "1-classifier", waves[:1], 103
    yield "causal", "1-classifier-causal", waves, 103
    yield "rates", "1-regressor-rates", rates.assign(slow=rates["slow"].where(rates.index % 8 == 0)), 103
    yield "forecaster", "1-forecaster", seasons(140, "30min").round({"load (kW)": 4, "flow": 4}), 120
    yield "command", "1-detector", timed(rig).to_csv(index=False, sep=";", decimal=",").splitlines(True), 203


def rows(model, data, part, state, resume):
    """The rows of a part of the data, as text. The state is then in the file `state`."""
    if isinstance(data, list):
        command = [sys.executable, "-m", "patchloom", "stream", MODELS / model, "--state", state]
        output = subprocess.run(command, input="".join(data[part]), text=True, capture_output=True, check=True).stdout
        return pd.DataFrame(map(json.loads, output.splitlines())).to_csv(index=False)
    live = patchloom.load(MODELS / model).stream(state=state if resume else None)
    table = streamed(live, data.iloc[part] if isinstance(data, pd.DataFrame) else data[:, part], flush=False)
    live.save(state)
    return table.to_csv(index=False)


def as_table(text):
    return pd.read_csv(io.StringIO(text))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, model, data, stop in recipes():
        if not (state := FOLDER / f"{FORMAT}-{name}.state").exists():
            rows(model, data, slice(stop), state, resume=False)
            saved = state.read_bytes()
            expected = as_table(rows(model, data, slice(stop, None), state, resume=True))
            expected.to_csv(state.with_suffix(".csv"), index=False, float_format="%.6g")
            state.write_bytes(saved)
            state.with_name(f".{state.name}.lock").unlink(missing_ok=True)

"""Diagnosing simulated pumps, and real bearings, from shaft speed and geometry."""

import io
import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import patchloom
from patchloom import Classifier, InputError
from patchloom.data import simulate

GEOMETRY = [word for name, order in simulate.BEARING.items() for word in (f"--{name}", order)]
PARTS = {"healthy": None, "outer_race": "bpfo", "inner_race": "bpfi"}


def pumps(machines, seconds=1.5, **options):
    """Tables with the speed in a channel, their conditions and their machines."""
    runs = [(machine, condition) for machine in machines for condition in simulate.CONDITIONS]
    sweep = options.get("sweep", 0)
    tables = [
        pd.DataFrame({"radial": simulate.pump(machine, condition, seconds, **options)[0]}).assign(
            speed=simulate.speed(machine, seconds, sweep=sweep)
        )
        for machine, condition in runs
    ]
    return tables, [run[1] for run in runs], [run[0] for run in runs]


@pytest.fixture(scope="module")
def model():
    """Knows the speed as a number, and the bearing's geometry."""
    tables, labels, machines = pumps(range(8))
    model = Classifier(rate=simulate.RATE, rpm=simulate.RPM, members=["envelope", "bearing"], **simulate.BEARING)
    return model.fit([table[["radial"]] for table in tables], labels, machines)


@pytest.fixture(scope="module")
def swept():
    return Classifier(rate=simulate.RATE, rpm="speed", members="envelope").fit(*pumps(range(8), sweep=0.3))


@pytest.mark.parametrize("sweep", [0, 0.3])
@pytest.mark.parametrize("condition", PARTS)
def test_inspect_names_the_fault_with_no_training(cli, file, tmp_path, condition, sweep):
    table = pumps([11], 3, sweep=sweep)[0][list(PARTS).index(condition)]
    options = "--rate", simulate.RATE, "--rpm", "speed" if sweep else table["speed"][0], *GEOMETRY
    status, output, _ = cli("inspect", file(table), *options, "--plot", tmp_path / "p.svg")
    said = f"likely a fault of the {condition.replace('_', ' ')}" if PARTS[condition] else "no fault stands out"
    assert (status, f"radial: {said}" in output) == (0, True)
    assert "mathdefault" not in (tmp_path / "p.svg").read_text()


@pytest.mark.parametrize("machine", range(6))
def test_a_nameplate_speed_is_near_enough(machine):
    for condition, part in PARTS.items():
        signal = simulate.pump(machine, condition, 3)
        found = patchloom.inspect(signal, rate=simulate.RATE, rpm=simulate.RPM, **simulate.BEARING)
        assert found.to_dict()["channels"][0]["likely_fault"] == part


def test_the_window_follows_the_speed(model):
    assert 14 < model.window_ / (60 * simulate.RATE / simulate.RPM) < 29


def test_accuracy_holds_while_the_speed_sweeps(swept):
    assert swept.score(*pumps(range(8, 12), sweep=0.3)[:2]) == 1


def test_a_speed_channel_is_read_in_its_unit(swept):
    tables, labels, machines = pumps(range(8), sweep=0.3)
    in_hertz = [table.assign(speed=table["speed"] / 60).rename(columns={"speed": "speed (Hz)"}) for table in tables]
    model = Classifier(rate=simulate.RATE, rpm="speed", members="envelope").fit(in_hertz, labels, machines)
    np.testing.assert_allclose(model.predict_proba(in_hertz), swept.predict_proba(tables), atol=1e-3)
    with pytest.raises(InputError, match="no unit of speed"):
        model.fit([table.rename(columns={"speed": "speed (kg)"}) for table in tables], labels)


@pytest.mark.parametrize("error", [-0.025, 0.025])
def test_a_model_of_measured_speeds_forgives_a_nameplate(file, error):
    def runs(machines, factor):
        tables, labels, _ = pumps(machines)
        paths = [file(table[["radial"]], f"{number}.csv") for number, table in enumerate(tables)]
        speeds = [factor * table["speed"][0] for table in tables]
        return file(pd.DataFrame({"path": paths, "label": labels, "rate": simulate.RATE, "Speed (RPM)": speeds}))

    model = Classifier(members="envelope").fit(runs(range(6), 1))
    assert patchloom.evaluate(model, runs(range(6, 9), 1 + error))["accuracy"] > 0.9
    assert patchloom.evaluate(model, runs(range(6, 9), 1.3))["accuracy"] < 0.7


@pytest.mark.parametrize(("given", "cause"), [({"rpm": 25}, "cannot resolve"), ({"bpfo": 89.5}, "in Hz")])
def test_values_in_hertz_are_refused(model, given, cause):
    with pytest.raises(InputError, match=cause):
        model.with_shaft(**given)


def test_another_speed_and_another_bearing_type(cli, model, file, tmp_path):
    model.save(tmp_path / "model")
    tables, labels, _ = pumps(range(8, 12), balls=13)
    paths = [file(table[["radial"]], f"{number}.csv") for number, table in enumerate(tables)]
    runs = pd.DataFrame({"path": paths, "label": labels, "rate": simulate.RATE})
    runs["rpm"] = [table["speed"][0] for table in tables]

    def accuracy(runs, *options):
        return json.loads(cli("evaluate", tmp_path / "model", file(runs, "runs.csv"), "--json", *options)[1])["scores"]

    other = {name: simulate.BEARING[name] * 13 / 9 for name in ("bpfo", "bpfi")}
    assert accuracy(runs)["accuracy"] < 0.7
    assert accuracy(runs.assign(**other))["accuracy"] > 0.9
    assert accuracy(runs, "--bpfo", other["bpfo"], "--bpfi", other["bpfi"]) == accuracy(runs.assign(**other))
    assert "in Hz" in cli("evaluate", tmp_path / "model", file(runs.assign(bpfo=89.5), "hertz.csv"))[2]
    faster = runs.assign(**other, rate=1.25 * simulate.RATE, rpm=1.25 * runs["rpm"])
    assert accuracy(faster)["accuracy"] > 0.9


@pytest.mark.parametrize("name", ["model", "swept"])
def test_streams_files_and_exports_agree(request, name, tmp_path):
    fitted = request.getfixturevalue(name)
    table = pumps([9], 2, sweep=0.3 * (name == "swept"))[0][2][fitted.channels_]
    batch, live = fitted.annotate(table), fitted.stream()
    rows = pd.concat([live.push(table[start : start + 5000]) for start in range(0, len(table), 5000)])
    assert set(batch["label"]) == {"inner_race"}
    assert rows["unfamiliar"].tolist() == batch["unfamiliar"].tolist()[: len(rows)]
    np.testing.assert_allclose(rows["probability"], batch["probability"][: len(rows)], atol=1e-4)

    patchloom.export(fitted, tmp_path / "m.onnx")
    session, window = onnxruntime.InferenceSession(tmp_path / "m.onnx"), table[: fitted.window_]
    found = session.run(None, {session.get_inputs()[0].name: window.to_numpy(np.float32).T[None]})[0]
    np.testing.assert_allclose(found, fitted.predict_proba([window]), atol=1e-3)


@pytest.mark.parametrize("condition", ["outer_race", "inner_race"])
def test_an_explanation_points_at_the_fault_frequency(model, condition, tmp_path):
    why = model.explain(pd.DataFrame({"radial": simulate.pump(9, condition, 1.5)[0]}))
    table = why.spectrum.table
    harmonic = table["order"][table["evidence"].idxmax()] / simulate.BEARING[PARTS[condition]]
    assert (why.answer, harmonic) == (condition, pytest.approx(round(harmonic), rel=0.04))
    why.save(tmp_path / "why.svg")
    assert all(word in (tmp_path / "why.svg").read_text() for word in ("Hz", "per revolution", "probability"))


def test_a_healthy_bearing_is_unfamiliar_to_a_model_of_faults(cli, real_data, file, tmp_path):
    folder = real_data("cwru")

    def manifest(load, rpm):
        paths = sorted(folder.glob(f"12k_DE/*_{load}.mat"))
        runs = pd.DataFrame({"path": paths, "label": [path.name[0] for path in paths], "rate": 12_000, "rpm": rpm})
        return file(runs, f"{load}.csv")

    options = "--channels", "DE=*_DE_time", "--members", "envelope", "--test", manifest(3, 1730), "--json"
    result = json.loads(cli("fit", "classify", manifest(0, 1797), *options, "--out", tmp_path / "m")[1])
    assert result["scores"]["accuracy"] > 0.8

    def flagged(*data):
        return pd.read_csv(io.StringIO(cli("predict", tmp_path / "m", *data)[1]))["unfamiliar"].mean()

    assert flagged(tmp_path / "3.csv") < 0.02
    assert flagged(folder / "Normal/Normal_0.mat", "--rate", 48_000) > 0.9

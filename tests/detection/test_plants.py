"""Related sensors, operating states, cycles, snapshots and fleets, all simulated."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_rows, running, streamed
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.signal import lfilter

import patchloom
from patchloom import AnomalyDetector, InputError
from patchloom.runtime.bursts import whole_bursts


def plant(rows, channels=4, seed=0, missing=0.0):
    """Every sensor follows one wandering load, each with its own gain."""
    random = np.random.default_rng(seed)
    load = lfilter([1], [1, -0.9], random.standard_normal(rows))
    values = 50 + load[:, None] * np.linspace(1, 3, channels) + random.normal(0, 0.2, (rows, channels))
    values[random.random(values.shape) < missing] = np.nan
    table = pd.DataFrame(values, columns=[f"s{number}" for number in range(channels)])
    return table.set_axis(pd.date_range("2024-01-01", periods=rows, freq="min", name="time"))


@pytest.mark.parametrize(("channels", "missing"), [(2, 0), (5, 0.1), (600, 0)])
def test_a_sensor_that_leaves_the_others_is_named_with_its_expected_value(channels, missing):
    members = ["level", "relation"] if channels > 100 else "auto"
    model = AnomalyDetector(steps=20, members=members).fit(plant(1000, channels, missing=missing))
    table = plant(500, channels, 1, missing)
    table.iloc[300:, 1] += 2.5  # well within its own range
    rows, events = model.annotate(table), model.alarms(table)
    assert rows["alarm"][:150].mean() < 0.01 < 0.95 < rows["alarm"][160:].mean()
    assert (rows["level"] > model.threshold_).mean() < 0.05
    event = events.iloc[-1]
    assert event["kind"] == "relation"
    if channels > 2:  # of two sensors, either may be the wrong one
        assert (event["channel"], event["measure"]) == ("s1", "mean")
        assert event["value"] - event["expected"] == pytest.approx(2.5, abs=1.2)


def test_a_lost_sensor_does_not_break_the_relations_of_the_others():
    model = AnomalyDetector(steps=20).fit(plant(2000))
    assert not (model.annotate(plant(600, seed=1).assign(s2=np.nan))["relation"] > model.threshold_).any()


def test_each_operating_state_is_normal_but_a_mix_of_two_is_not():
    def pump(states, seed):
        means = np.array([[0, 0], [10, 80], [30, 60], [10, 60]])[states].repeat(150, 0)
        return pd.DataFrame(means + np.random.default_rng(seed).normal(0, 0.5, means.shape), columns=["flow", "head"])

    model = AnomalyDetector(rate=1, steps=30).fit(pump(np.random.default_rng(0).integers(3, size=30), 0))
    alarms = model.predict(pump([2, 0, 1, 0, 2, 1, 3, 3], 1))
    assert (alarms[:900].mean() < 0.01, alarms[950:].mean()) == (True, 1)


def shifts(days, seed=0, start="2024-01-01"):
    """A machine that runs from about six to six on working days."""
    times, random = pd.date_range(start, periods=days * 96, freq="15min", name="time"), np.random.default_rng(seed)
    late = random.integers(2, size=days).repeat(96) / 4
    hour = times.hour + times.minute / 60 - late
    return pd.DataFrame(
        {"power": 40.0 * ((hour >= 6) & (hour < 18) & (times.day_of_week < 5)) + random.normal(5, 1, len(times))}, times
    )


@pytest.fixture(scope="module")
def weekly():
    return AnomalyDetector(steps=30).fit(shifts(28))


def test_a_machine_that_fails_to_start_or_runs_on_sunday_alarms(weekly):
    table = shifts(14, 1, "2024-03-04")
    assert weekly.alarms(table).empty
    table.loc["2024-03-06 05:00":"2024-03-06 19:00", "power"] = 5 + np.random.default_rng(0).normal(0, 1, 57)
    table.loc["2024-03-10"] = table.loc["2024-03-11"].to_numpy()
    idle, sunday = weekly.alarms(table).to_dict("records")
    assert (idle["kind"], sunday["kind"]) == ("cycle", "cycle")
    assert pd.Timestamp("2024-03-06 05:30") < idle["start"] < pd.Timestamp("2024-03-06 07:30")
    np.testing.assert_allclose(
        [[each["value"], each["expected"]] for each in (idle, sunday)], [[5, 45], [45, 5]], atol=4
    )


def test_a_daily_cycle_may_drift_with_the_seasons():
    times, random = pd.date_range("2024-01-01", periods=24 * 120, freq="h"), np.random.default_rng(0)
    air = 4 * np.sin(times.hour * np.pi / 12) + np.linspace(0, 8, len(times)) + random.normal(0, 0.3, len(times))
    table = pd.DataFrame({"air": air}, times)
    model = AnomalyDetector(steps=20).fit(table[: 24 * 45])
    assert (model.annotate(table)["cycle"] > model.threshold_).mean() < 0.01


def press(cycles, seed):
    stroke = np.interp(np.arange(300), [0, 60, 150, 170, 300], [0, 10, 10, 0, 0])
    return np.tile(stroke, cycles) + np.random.default_rng(seed).normal(0, 0.2, 300 * cycles)


def test_a_skipped_stroke_alarms_in_a_rhythm_with_no_dates():
    model, later = AnomalyDetector(rate=1, steps=30).fit(press(20, 0)), press(10, 1)[77:]
    assert not model.predict(later).any()
    later[1123:1423] = np.random.default_rng(0).normal(0, 0.2, 300)
    rows = model.annotate(later)
    assert 1123 < rows.loc[rows["cycle"] > model.threshold_, "start"].iloc[0] < 1250


def bursts(first, count, knocks=0.0):
    """A sensor wakes every ten minutes. Its bursts differ a little in length."""
    random, parts = np.random.default_rng(first), []
    for number in range(first, first + count):
        ticks = np.arange(2048 + random.integers(9))
        x = np.sin(ticks * 0.05 + random.uniform(0, 7)) + random.normal(0, 0.2, len(ticks))
        x += knocks * np.exp(-(ticks % 97) / 6) * np.sin(ticks * 2.2)
        times = pd.Timestamp("2024-01-01") + pd.to_timedelta(600 * number + ticks / 8000, "s").round("us")
        parts.append(pd.DataFrame({"time": times, "acc": x}))
    return parts


@pytest.fixture(scope="module")
def snapshots():
    return AnomalyDetector("1/day").fit(pd.concat(bursts(0, 60)))


def test_each_burst_of_a_file_is_scored_whole(snapshots):
    table = pd.concat([*bursts(60, 10), *bursts(70, 5, knocks=0.8)], ignore_index=True)
    rows = snapshots.annotate(table)
    assert rows["start"].tolist() == pd.date_range("2024-01-01 10:00", periods=15, freq="10min").tolist()
    assert rows["alarm"].tolist() == [False] * 10 + [True] * 5
    assert (snapshots.predict(table) == (table["time"] >= "2024-01-01 11:40")).all()
    assert snapshots.alarms(table)["kind"].tolist() == ["snapshot"]
    hum = pd.concat(bursts(60, 1)).assign(
        acc=lambda table: table["acc"] + 0.2 * np.sin(np.arange(len(table)) * np.pi * 0.26)
    )
    (event,) = snapshots.alarms(hum).to_dict("records")  # at 1,040 Hz
    assert (event["measure"], event["value"] > 2, event["expected"]) == ("1000 to 1125 Hz", True, 1)
    # Fifteen bursts stand for two and a half hours, not for four seconds.
    assert patchloom.evaluate(snapshots, table)["false_alarms_a_day"] == pytest.approx(24 / 2.5, rel=0.01)


def test_snapshots_in_a_file_each_from_the_command_line(cli, tmp_path):
    for folder, parts in ("new", bursts(0, 40)), ("later", [*bursts(40, 6), *bursts(46, 3, knocks=0.8)]):
        (tmp_path / folder).mkdir()
        for number, part in enumerate(parts):
            part.to_csv(tmp_path / folder / f"{number:03}.csv", index=False)
    status, output, errors = cli(
        "fit", "detect", tmp_path / "new", "--out", tmp_path / "model", "--json", "--report", tmp_path / "r.html"
    )
    assert (status, json.loads(output)["scores"]["false_alarm_share"], "one every 10 min" in errors) == (0, 0, True)
    assert "Health trend" in (tmp_path / "r.html").read_text()
    rows = pd.read_csv(io.StringIO(cli("predict", tmp_path / "model", tmp_path / "later", "--per", "step")[1]))
    assert rows["alarm"].tolist() == [False] * 6 + [True] * 3


@given(st.lists(st.integers(1, 40), min_size=1, max_size=8), st.integers(1, 30))
def test_bursts_are_cut_alike_in_any_pieces(lengths, size):
    times = np.concatenate([1000 * number + np.arange(length) for number, length in enumerate(lengths)]).astype(float)
    whole, kept = whole_bursts(times[None], times, 1, 12, {}, last=True)[0], {}
    pieces = [whole_bursts(part[None], part, 1, 12, kept)[0] for part in np.split(times, range(size, len(times), size))]
    pieces.append(whole_bursts(times[None, :0], times[:0], 1, 12, kept, last=True)[0])
    np.testing.assert_array_equal(np.hstack(pieces), whole)
    assert whole.size == 12 * sum((length + 1) // 12 for length in lengths)


@pytest.mark.parametrize("kind", ["relation", "calendar", "rhythm", "snapshot", "total"])
def test_a_stream_that_is_saved_and_resumed_gives_the_batch_rows(kind, weekly, snapshots, tmp_path):
    def fitted(table):
        return AnomalyDetector(steps=10).fit(table)

    def metered(seed):
        return plant(900, seed=seed, missing=0.02).assign(kWh=lambda table: table["s0"].fillna(50).cumsum())

    model, table = {
        "relation": lambda: (fitted(plant(900)), plant(400, seed=1, missing=0.05)),
        "calendar": lambda: (weekly, shifts(9, 1)),
        "rhythm": lambda: (
            AnomalyDetector(rate=1, steps=10).fit(pd.DataFrame({"x": press(12, 0)})),
            pd.DataFrame({"x": press(3, 1)}),
        ),
        "snapshot": lambda: (snapshots, pd.concat(bursts(60, 4), ignore_index=True)[:-50]),
        "total": lambda: (fitted(metered(0)), metered(1)),
    }[kind]()
    model.save(tmp_path / "model")
    live, half = model.stream(), len(table) // 2 + 1
    first = streamed(live, table[:half], [1, 37, 500], flush=False)
    live.save(tmp_path / "state")
    rest = streamed(patchloom.load(tmp_path / "model").stream(state=tmp_path / "state"), table[half:], [3, 211])
    assert_same_rows(pd.concat([first, rest], ignore_index=True), model.annotate(table))


def test_a_running_total_is_watched_by_its_increments():
    def meter(first, stalls=False):
        steps = np.random.default_rng(first).normal(5, 0.3, 3000) * np.where(stalls & (np.arange(3000) > 2000), 0.5, 1)
        return pd.DataFrame({"kWh": 1e6 * first + steps.cumsum()})

    model = AnomalyDetector(steps=20).fit(meter(1))
    assert not model.predict(meter(7)).any()
    (event,) = model.alarms(meter(8, stalls=True)).to_dict("records")
    np.testing.assert_allclose([event["value"], event["expected"]], [2.5, 5], atol=0.4)


def test_error_codes_in_the_normal_data_are_left_out_but_knocks_are_not():
    random = np.random.default_rng(0)
    normal, places = 20 + random.normal(0, 1, (2, 8000)), random.choice(8000, 25, replace=False)
    normal[0, places], normal[1, places] = 85, random.uniform(45, 60, 25)
    stds = AnomalyDetector(steps=5).fit(normal).schema_.std
    assert (stds[0] < 1.05, stds[1] > 1.5) == (True, True)


def fleet(seed, names="abc"):
    sizes = {"a": 1, "b": 3, "c": 9, "d": 27}
    parts = [
        (running(3000, seed + sizes[name]) * sizes[name]).assign(machine=name, time=np.arange(3000) / 100)
        for name in names
    ]
    return pd.concat(parts, ignore_index=True)


def test_a_fleet_has_one_network_and_a_normal_for_each_machine(cli, tmp_path):
    def run(*arguments):
        status, output, errors = cli(*arguments)
        assert status == 0, errors
        return output

    later = fleet(100, "abcd")
    later.loc[(later["machine"] == "a") & (later["time"] > 20), "flow"] += 2  # faint beside the other machines' flows
    files = {"normal": fleet(0), "later": later, "known": later.query("machine != 'd'"), "new": fleet(0, "d")}
    for name, table in (files | {"bare": later.query("machine == 'a'").drop(columns="machine")}).items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    model, wider = tmp_path / "model", tmp_path / "wider"
    result = json.loads(
        run("fit", "detect", tmp_path / "normal.csv", "--group", "machine", "--steps", 40, "--out", model, "--json")
    )
    assert [row["group"] for row in result["per_group"]] == list("abc")
    events = pd.read_csv(io.StringIO(run("predict", model, tmp_path / "known.csv")))
    assert events[["machine", "channel"]].to_numpy().tolist() == [["a", "flow"]]
    assert "machine d is new" in cli("predict", model, tmp_path / "later.csv")[2]
    assert "has no column machine" in cli("predict", model, tmp_path / "bare.csv")[2]
    assert len(run("predict", model, tmp_path / "bare.csv", "--machine", "a").splitlines()) == 2
    run("evaluate", model, tmp_path / "bare.csv", "--machine", "a")

    run("calibrate", model, tmp_path / "new.csv", "--group", "machine", "--out", wider)
    opened = patchloom.load(wider)
    assert (opened.machines_, opened.alarms(later)["machine"].tolist()) == (list("abcd"), ["a"])
    one = later.query("machine == 'd'")
    assert not opened.predict(one).any()
    assert_same_rows(streamed(opened.for_machine("d").stream(), one), opened.annotate(one).drop(columns="machine"))
    with pytest.raises(InputError, match="a stream is of one machine"):
        opened.stream()
    assert AnomalyDetector(group="machine", steps=5).fit(files["normal"]).machines_ == list("abc")


def test_scores_come_for_each_file_beside_hotellings_chart(tmp_path):
    normal, paths = plant(2000), [tmp_path / f"day{number}.csv" for number in range(8)]
    model, tables = AnomalyDetector(0.01, steps=20).fit(normal), [plant(300, seed=number + 1) for number in range(8)]
    for path, table in zip(paths, tables, strict=True):
        table.to_csv(path)
    result, centred = patchloom.evaluate(model, paths), pd.concat(tables) - normal.mean()
    squares = np.einsum("ti,ij,tj->t", centred, np.linalg.inv(normal.cov()), centred)
    assert result.baseline_name == "Hotelling's T²"
    assert result.baseline["false_alarm_share"] == pytest.approx(np.mean(squares > stats.chi2.ppf(0.99, 4)), abs=0.001)
    assert result.per_file.index.tolist() == list(map(str, paths))
    assert result["false_alarm_share"] < 0.025
    assert (len(result.pictures), result.details["time"].iloc[0]) == (2, pd.Timestamp("2024-01-01"))
    assert result.others["relation alone"]["false_alarm_share"] <= result["false_alarm_share"]


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ("cycle", "needs a cycle"),
        ("relation", "needs 2 to"),
        (["snapshot", "level"], "no other member"),
        ("snapshot", "1 snapshots"),
    ],
)
def test_a_member_that_cannot_apply_is_refused(members, cause):
    with pytest.raises(InputError, match=cause):
        AnomalyDetector(members=members, steps=1).fit(np.random.default_rng(0).normal(size=2000))


@pytest.mark.parametrize("zone", ["Europe/Berlin", "UTC+05:30"])
def test_the_time_of_day_is_that_of_the_training_data_s_zone(zone):
    model = AnomalyDetector(steps=10).fit(shifts(21).tz_localize(zone))
    assert model.alarms(shifts(9, 3, "2024-04-01").tz_localize(zone).tz_convert("UTC")).empty


def test_machines_that_wake_together_are_still_snapshots():
    table = pd.concat(pd.concat(bursts(0, 14)).assign(machine=name) for name in "ab")
    assert "one every 10 min, a normal for each of 2" in AnomalyDetector(group="machine").fit(table).describe()

"""Trouble in a stream is an event. It never blinds the stream, nor changes a row that was sent."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_rows, running, streamed, timed

from patchloom import AnomalyDetector, InputError
from patchloom.data.watch import DEAD, STUCK, SensorWatch
from patchloom.reading import pieces

TABLE = timed(running(4000, 1))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("levels", [3, 1000])
def test_the_watch_counts_as_a_plain_loop_does(seed, levels):
    random = np.random.default_rng(seed)
    runs = np.where(random.random(2000) < 0.03, random.integers(1, 70, 2000), random.integers(1, 3, 2000))
    values = random.integers(levels, size=2000).repeat(runs).astype(float)
    values[(random.random(40) < 0.3).repeat(40)[: len(values)].nonzero()] = np.nan
    expected, latest, missing, same = [], np.nan, 0, 0
    for value in values:
        missing = missing + 1 if np.isnan(value) else 0
        if not missing:
            latest, same = value, same + 1 if value == latest else 1
        expected.append(DEAD if missing >= 30 else STUCK if same >= 50 else 0)
    watch, memory = SensorWatch([10], [10], 1), {}
    parts = np.split(values, np.unique(random.integers(1, len(values), 60)))
    found = [(watch.states(part[None, None], memory), len(part)) for part in parts]
    assert np.concatenate([np.zeros(size) if own is None else own[0, 0] for own, size in found]).tolist() == expected


def test_a_dead_sensor_is_an_event_that_hides_no_other(detector):
    table = running(6000, 1)
    table.loc[1000:, "shake (g)"] = np.nan
    table.loc[4000:4500, "flow"] += 4
    dead, fault = detector.alarms(table).to_dict("records")
    assert (dead["kind"], dead["channel"], 10 < dead["start"] < 12, dead["end"]) == ("dead", "shake (g)", True, 60)
    assert (fault["kind"], fault["channel"], 40 <= fault["start"] < 41) == ("level", "flow", True)
    rows = streamed(detector.stream(), table)
    assert_same_rows(rows, detector.annotate(table))
    assert rows.loc[rows["start"] > 12, ["alarm", "sensor"]].drop_duplicates().values.tolist() == [[True, "dead"]]


def test_no_data_is_never_normal(detector):
    table = running(3000, 1)
    table.iloc[1008:2000] = np.nan
    assert detector.predict(table)[1008:2000].all()
    assert set(detector.alarms(table)["kind"]) == {"dead"}


def test_a_smooth_sensor_that_sticks_is_named_but_a_setpoint_is_not():
    def rig(rows, seed):
        level = (50 + 10 * np.sin(np.arange(rows) / 400 + seed)).round(2)
        return running(rows, seed).assign(level=level, setpoint=np.minimum(np.arange(rows) // 3000, 2))

    model, table = AnomalyDetector(rate=100, steps=20).fit(rig(12_000, 0)), rig(80_000, 1)
    assert model.annotate(table)["sensor"].isna().all()
    table.loc[20_000:, "level"] = table["level"][19_999]
    events = model.alarms(table).query("kind == 'stuck'")
    assert (events["channel"].tolist(), events["end"].tolist(), events["start"].max() < 205) == (["level"], [800], True)


def test_a_classifiers_stream_reports_its_sensors(classifier, caplog):
    X = np.sin(np.arange(1200).reshape(2, -1) / 3)
    X[0, 100:300], X[1, 400:] = np.nan, 0.25
    streamed(live := classifier.stream(), X, [37])
    events = [(event["event"], event["channel"]) for event in live.events()]
    assert events == [("dead", "x (g)"), ("working", "x (g)"), ("stuck", "y (g)")]
    assert (live.events(), "y (g) is stuck" in caplog.text) == ([], True)


@pytest.mark.parametrize("size", [10, 333, 4000])
@pytest.mark.parametrize("count", [20, 300])
def test_the_stream_finds_its_clock_after_a_wrong_year(detector, size, count):
    table = TABLE.copy()
    table.loc[1000 : 999 + count, "time"] += pd.Timedelta(days=365)
    table.loc[3500:, "flow"] += 4
    rows = streamed(detector.stream(), table, [size])
    seconds = (rows["start"] - TABLE["time"][0]).dt.total_seconds()
    assert seconds.between(14, 40).sum() >= 160
    assert rows["alarm"][seconds.between(35.5, 39.5)].all()
    assert not rows["alarm"][seconds.between(15, 34.8)].any()


def test_a_clock_that_is_set_back_is_followed_through_a_restart(detector, tmp_path):
    table = TABLE.assign(time=TABLE["time"] - pd.to_timedelta(15 * (TABLE.index >= 2000), "s"))
    live = detector.stream()
    parts = [streamed(live, table[:2100], flush=False)]
    live.save(tmp_path / "state")
    parts.append(streamed(live := detector.stream(state=tmp_path / "state"), table[2100:2400], flush=False))
    assert (len(parts[1]) > 20, live.counts["setbacks"]) == (True, 1)
    assert_same_rows(pd.concat([*parts, streamed(live, table[2400:])], ignore_index=True), detector.annotate(table))


@pytest.mark.parametrize("again", [slice(0, 3000), slice(1234, 3000), slice(2990, 3000)])
def test_rows_that_are_sent_again_are_no_setback(detector, again):
    live = detector.stream()
    rows = streamed(live, pd.concat([TABLE[:3000], TABLE[again], TABLE[3000:]]), [50])
    assert_same_rows(rows, detector.annotate(TABLE))
    assert (live.counts["setbacks"], live.counts["late"]) == (0, again.stop - again.start)


def test_the_memory_of_sent_rows_is_bounded(detector):
    live, table = detector.stream(), timed(running(300_000, 1))
    streamed(live, table, [50_000])
    assert sum(array.nbytes for name, array in live.state().items() if name.startswith("feed/order")) < 40_000


def test_an_irregular_clock_is_met_alike_whole_live_and_in_pieces(detector, file, monkeypatch):
    table = running(6000, 1).assign(time=np.cumsum(np.random.default_rng(0).uniform(0.002, 0.018, 6000)))
    whole = detector.annotate(path := file(table))
    assert_same_rows(streamed(detector.stream(), table), whole)
    monkeypatch.setattr(pieces, "LARGE_BYTES", 40_000), monkeypatch.setattr(pieces, "PIECE_BYTES", 50_000)
    assert_same_rows(detector.annotate(path), whole)


@pytest.fixture
def rows_of(piped):
    def run(text, *arguments):
        status, output, errors = piped(text.encode(), *arguments)
        rows = pd.DataFrame(map(json.loads, output.splitlines()))
        return status, rows.drop(columns=["start", "end"], errors="ignore"), errors

    return run


def csv(table, **options):
    return table.to_csv(index=False, **options)


FIRST, LATER = TABLE[:800], TABLE[800:1600]
KILOPASCALS = LATER.assign(**{"pressure (bar)": LATER["pressure (bar)"] * 100}).rename(
    columns={"pressure (bar)": "Pressure (kPa)"}
)


@pytest.mark.parametrize(
    "later",
    [
        csv(LATER.iloc[:, ::-1]),
        "1.25,20.1" + csv(LATER.iloc[:, [1, 0, 2, 3]]),
        csv(LATER.assign(battery=3.7).iloc[:, [4, 0, 1, 2, 3]]),
        csv(KILOPASCALS),
        "Logger 2.1\n" + csv(LATER, sep=";", decimal=","),
    ],
    ids=["reordered", "after a cut row", "gained", "another unit", "another dialect"],
)
def test_a_new_header_is_adopted_by_name(rows_of, tmp_path, later):
    expected = rows_of(csv(TABLE[:1600]))[1]
    assert_same_rows(rows_of(csv(FIRST) + later)[1], expected)
    parts = [rows_of(text, "--state", tmp_path / "state")[1] for text in (csv(FIRST), later)]
    assert_same_rows(pd.concat(parts, ignore_index=True), expected)


def test_a_header_that_loses_a_column_is_a_dead_sensor(rows_of):
    status, rows, _ = rows_of(csv(FIRST) + csv(LATER.drop(columns="flow")))
    assert (status, len(rows), rows.iloc[-1][["alarm", "channel", "sensor"]].tolist()) == (
        0,
        100,
        [True, "flow", "dead"],
    )


def test_a_header_soon_after_the_first_that_keeps_one_sensor_loses_no_rows(rows_of):
    status, rows, _ = rows_of(csv(TABLE[:96]) + csv(TABLE[96:800][["flow", "time"]]))
    assert (status, len(rows), rows["present"].iloc[0], rows["sensor"].iloc[-1]) == (0, 50, 1, "dead")


@pytest.mark.parametrize(
    ("later", "cause"),
    [
        (csv(LATER.drop(columns="time")), "no column time"),
        (csv(LATER.assign(battery=3.7), header=False), "no longer"),
    ],
    ids=["no time", "no header"],
)
def test_a_stream_that_cannot_go_on_stops_with_the_cause(rows_of, later, cause):
    status, rows, errors = rows_of(csv(FIRST) + "\n" * 300_000 + later)
    assert (status, len(rows), cause in errors) == (2, 50, True)


def test_a_cell_of_text_costs_only_itself(rows_of):
    table = TABLE[:1600].copy()
    table.loc[::50, "flow"] = np.nan
    _, rows, errors = rows_of(csv(table, na_rep="ERR"))
    assert_same_rows(rows, rows_of(csv(table))[1])
    assert "32 unread" in errors


@pytest.mark.parametrize("column", ["machine", "where"])
def test_a_fleet_is_never_one_stream(detector, column):
    fleet = pd.concat([TABLE[:900].assign(**{column: f"p{n}", "flow": 20 + n}) for n in range(3)]).sort_values("time")
    with pytest.raises(InputError, match=f"by its column {column}"):
        streamed(detector.stream(), fleet)


def test_a_second_machine_that_joins_later_is_refused(detector):
    (live := detector.stream()).push(FIRST.assign(machine="p1"))
    with pytest.raises(InputError, match="p1, p2"):
        live.push(TABLE[750:900].assign(machine="p2"))
    assert len(live.push(LATER.assign(machine="p3"))) == 50  # which takes over


def test_nested_json_and_units_in_cells(rows_of):
    lines = [
        json.dumps(
            {
                "time": str(row[3]),
                "shake": f"{row[0]:.9f} g",
                "flow": row[1],
                "pressure": f"{row[2] * 100:.9f} kPa",
                "wifi": {"rssi": -60},
            }
        )
        for row in TABLE[:1600].itertuples(index=False)
    ]
    assert_same_rows(rows_of("\n".join(lines))[1], rows_of(csv(TABLE[:1600]))[1])

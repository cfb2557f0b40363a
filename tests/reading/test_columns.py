"""Headers, and the role of each column. Nothing in a table goes unused and unlisted."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import patchloom
from patchloom import InputError, read, read_dataset
from patchloom.data.units import conversion

RANDOM = np.random.default_rng(0)
A, B, C = RANDOM.normal(10, 1, (3, 40)).round(3)
MINUTES = pd.date_range("2025-05-06 08:00", periods=40, freq="min")


def rows(form):
    return "".join(
        form.format(t=t, n=n, a=a, b=b, c=c) + "\n" for n, (t, a, b, c) in enumerate(zip(MINUTES, A, B, C, strict=True))
    )


def roles(recording):
    return {fate.name: fate.role for fate in recording.account.columns}


EXTRAS = {
    "comment": lambda count: np.resize(["fine", "checked twice", ""], count),
    "Serial Number": lambda count: np.full(count, 73_210_044),
    "record": lambda count: np.arange(count) + 17,
    "site_id": lambda count: np.full(count, 4),
    "spare": lambda count: np.full(count, ""),
    "valve": lambda count: np.resize(["open", "open", "closed"], count),
    "gear": lambda count: np.resize([1, 1, 2, 5], count),
}


@settings(max_examples=120)
@given(
    st.integers(12, 60),
    st.integers(1, 4),
    st.lists(st.sampled_from(list(EXTRAS)), unique=True),
    st.sampled_from([None, "dates", "seconds", "parts"]),
    st.sampled_from([",", ";", "\t"]),
    st.lists(
        st.sampled_from(["title", "units", "again", "remark", "blank", "total", "closing", "repeat"]), unique=True
    ),
    st.integers(0, 99),
)
def test_every_cell_is_used_or_reported(tmp_path_factory, count, width, extras, clock, delimiter, oddities, seed):
    random, stamps = np.random.default_rng(seed), pd.date_range("2025-01-30 22:00", periods=count, freq="h")
    sensors = {f"probe {index}": random.normal(50, 5, count).round(2) for index in range(width)}
    others = list((sensors | {name: EXTRAS[name](count) for name in extras}).items())
    times = {
        None: {},
        "dates": {"when": stamps},
        "seconds": {"time (s)": np.arange(count) / 4},
        "parts": {"year": stamps.year, "month": stamps.month, "day": stamps.day, "hour": stamps.hour},
    }[clock]
    table = pd.DataFrame(times | dict(others[index] for index in random.permutation(len(others))))
    header, *body = table.to_csv(index=False, sep=delimiter).splitlines()
    if table.shape[1] == 1:
        return
    units = delimiter.join("bar" if name in sensors else "" for name in table)
    inner = {"again": header, "remark": "battery replaced", "blank": "", "repeat": body[5] if clock else ""}
    lines = [
        *["Line 4 export"] * ("title" in oddities),
        header,
        *[units] * ("units" in oddities),
        *body[:6],
        *(line for name, line in inner.items() if name in oddities),
        *body[6:],
        *[delimiter.join(["Total", *["9"] * (table.shape[1] - 1)])] * ("total" in oddities),
        *["Exported 2025-02-03 by operator 12"] * ("closing" in oddities),
    ]
    (path := tmp_path_factory.mktemp("table") / "a.csv").write_text("\n".join(lines) + "\n")
    recording = read(path)

    assert list(roles(recording)) == list(table)
    assert [name for name, role in roles(recording).items() if role == "channel"] == recording.channels
    assert {name for name, role in roles(recording).items() if role == "time"} == set(times)
    assert set(recording.channels) == {*sensors, *({"valve", "gear"} & set(extras))}
    for name, values in sensors.items():
        np.testing.assert_array_equal(recording[name], values)
    assert len(recording) + sum(each.rows for each in recording.account.skipped) == sum(map(bool, lines))


def test_inspect_lists_the_fate_of_every_column_and_skipped_row(cli, file):
    path = file("Rig 4\ntime,sample,flow,operator,state\n" + rows("{t},{n},{a},Ann,idle") + "Mean,,10,,\n")
    found = json.loads(cli("inspect", path, "--json", "--label", "state")[1])
    expected = {"time": "time", "sample": "ignored", "flow": "channel", "operator": "ignored", "state": "label"}
    assert {column["name"]: column["role"] for column in found["columns"]} == expected
    assert [(each["rows"], each["first"]) for each in found["skipped"]] == [(2, "Rig 4"), (1, "Mean,,10,,")]
    assert "ignored: operator, state; it holds text" in cli("inspect", path)[1]


@pytest.mark.parametrize(
    ("head", "names"),
    [
        ("time,101,102,103\n,V,V,V\n", ["101", "102", "103"]),
        ("time,Power,Power,Power\n", ["Power", "Power #2", "Power #3"]),
        ("time,Motor,,Fan\n,in,out,in\n", ["Motor.in", "Motor.out", "Fan.in"]),
        ("time,Motor,,\n,x,y,z\n", ["x", "y", "z"]),
        (",Motor,Motor,Fan\n,in,out,in\ntime,,,\n", ["Motor.in", "Motor.out", "Fan.in"]),
        ('# logger {"rig": {"columns": ["time", "u", "v", "w"], "gain": [1, 2, 3, 4]}}\n', ["u", "v", "w"]),
    ],
)
def test_headers_of_other_shapes(file, head, names):
    recording = read(file(head + rows("{t},{a},{b},{c}")))
    assert (recording.channels, recording.rate) == (names, pytest.approx(1 / 60))
    np.testing.assert_array_equal(recording.main.values, [A, B, C])


def test_names_that_are_all_numbers_above_their_units(file):
    recording = read(file("1,2,3\nmV,mV,mV\n" + rows("{a},{b},{c}")))
    assert (recording.units, len(recording)) == (dict.fromkeys("123", "mV"), 40)


@pytest.mark.parametrize(
    "footer",
    [
        "End of report\n",
        "\nMin,1,2\nMax,3,4\nCount,40,40\n",
        "40 rows, exported 2025-05-07 10:00\n",
        "".join(f"Note {letter}: see the manual; page 4,,\n" for letter in "abcdefghijklmnopqrstuvwxyz"),
    ],
)
def test_text_below_the_data_is_listed(file, caplog, footer):
    recording = read(file("time,a,b\n" + rows("{t},{a},{b}") + footer))
    np.testing.assert_array_equal(recording.main.values, [A, B])
    assert "below the data" in caplog.text


def test_a_header_that_comes_again_in_another_order_is_not_passed_over(file):
    path = file(("x,a,b\n" + rows("{c},{a},{b}")) * 2 + "x,b,a\n" + rows("{c},{b},{a}"))
    with pytest.raises(InputError, match="'b' in row"):
        read(path, channels="a")


@pytest.mark.parametrize("ids", [["north"] * 9 + list(range(21)), list(range(21)) + ["north"] * 9])
@pytest.mark.parametrize("column", ["path", "file"])
def test_no_row_of_a_manifest_is_taken_for_its_header_or_footer(file, ids, column):
    from patchloom.reading.files import read_table

    lines = [f"run{n}.csv,{'' if n < 12 else 1},{'ok' if n < 15 else 'worn'},{own}" for n, own in enumerate(ids)]
    table = read_table(file("\n".join([f"{column},start,fault,machine", *lines]) + "\n"), ["path", "machine"])
    assert (table.names, table.cells["machine"].tolist()) == (
        [column, "start", "fault", "machine"],
        list(map(str, ids)),
    )


@pytest.mark.parametrize("name", ["min", "mm", "hr", "sec"])
def test_a_sensor_named_like_a_part_of_the_date(name):
    days = pd.date_range("2025-01-01", periods=40)
    table = pd.DataFrame({"year": days.year, "month": days.month, "day": days.day, name: RANDOM.integers(20, size=40)})
    assert list(read(table).to_pandas().index) == list(days)
    assert read(table).channels == [name]


@pytest.mark.parametrize("name", ["T", "Temp", "T_oil", "Torque"])
@pytest.mark.parametrize("clock", [{}, {"time": np.arange(40) / 10}])
def test_a_rising_temperature_is_no_clock(name, clock):
    recording = read(pd.DataFrame({name: np.linspace(21, 64, 40), "a": A} | clock), rate=10)
    assert (recording.channels, recording.rate) == ([name, "a"], 10)


def test_values_as_loggers_write_them(file):
    table = pd.DataFrame(
        {
            "power": ["950 W", "1.20 kW", "", "0 W"],
            "wet": ["45%", "46.5%", "47%", "48%"],
            "pump": ["ON", "off", "ON", ""],
            "flow": [3.0, 0.0, 4.0, 5.0],
            "flow quality": ["Good", "Bad: sensor failure", "Uncertain", "Good"],
            "level": [1, 2, 0, 4],
            "level.q": [192, 192, 24, 216],
            "S/N": 4711,
        }
    )
    recording = read(file(table))
    expected = [[950, 1200, np.nan, 0], [45, 46.5, 47, 48], [1, 0, 1, np.nan], [3, np.nan, 4, 5], [1, 2, np.nan, 4]]
    np.testing.assert_array_equal(recording.main.values, expected)
    assert recording.units == {"power": "W", "wet": "%", "pump": None, "flow": None, "level": None}
    with pytest.raises(InputError, match=r"'3 bar' in row 3"):
        read(file("p\n1 kW\n2 kW\n3 bar\n"))


def test_a_score_called_quality_is_a_channel_and_a_label_called_so_is_a_label():
    assert read(pd.DataFrame({"a": A, "quality": np.arange(40) % 7})).channels == ["a", "quality"]
    data = read_dataset(pd.DataFrame({"a": A, "quality": ["good"] * 20 + ["bad"] * 20}), label="quality")
    np.testing.assert_array_equal(data.recordings[0]["a"], A)


def test_milli_is_not_mega():
    assert conversion("MOhm", "mOhm") == (pytest.approx(1e9), 0)
    assert (conversion("Mg", "mg"), conversion("MV", "mV"), conversion("KPA", "kPa")) == (None, (1, 0), (1, 0))


def long(**columns):
    parts = [pd.DataFrame({"time": MINUTES, "tag": tag, "value": own, **columns}) for tag, own in (("a", A), ("b", B))]
    return pd.concat(parts).sort_values("time", kind="stable")


@pytest.mark.parametrize("speed", [1480 + np.arange(40) % 9, 1480.5 + np.arange(40) % 9])
def test_a_column_beside_a_long_table_is_a_channel(speed):
    recording = read(long(rpm=speed))
    assert recording.channels == ["a", "b", "rpm"]
    np.testing.assert_array_equal(recording.main.values, [A, B, speed])


def test_a_column_that_is_of_each_reading_is_listed(caplog):
    table = long().assign(spread=RANDOM.random(80))
    assert (read(table).channels, roles(read(table))["spread"]) == (["a", "b"], "ignored")
    assert "spread is not taken as a channel" in caplog.text


def test_each_reading_of_a_long_table_is_in_its_own_unit():
    table = pd.DataFrame({"time": MINUTES[:3], "tag": "p", "value": [900, 1.1, 800], "unit": ["W", "kW", "W"]})
    assert (read(table)["p"].tolist(), read(table).units) == ([900, 1100, 800], {"p": "W"})


def fleet(column, ids, late=0, order="time"):
    parts = [
        pd.DataFrame({"time": MINUTES + pd.Timedelta(seconds=late * place), column: own, "a": A + 5 * place})
        for place, own in enumerate(ids)
    ]
    return pd.concat(parts).sort_values(order, kind="stable")


@pytest.mark.parametrize(
    "table",
    [
        fleet("machine", ["p1", "p2", "p3"]),
        fleet("machine", [7, 8, 9], late=20),
        fleet("host", "xy", late=17, order="host"),
        fleet("where", "xy", late=17),
        fleet("where", "xyzuvw"),
        fleet("line", [1, 2, 3, 4, 5, 6]),
        fleet("where", "xy", late=30, order="where"),
        fleet("unit", [1, 2, 3], order="unit").drop(columns="time"),
    ],
)
def test_devices_are_never_merged(table):
    column = table.columns[-2]
    with pytest.raises(InputError, match=f"by its column {column}"):
        read(table)
    parts = read_dataset(table.assign(label="ok"), group=column).recordings
    np.testing.assert_allclose([part["a"] for part in parts], [A + 5 * place for place in range(len(parts))])


def test_named_devices_are_read_apart_with_no_option(cli, file):
    table = fleet("Machine ID", ["p1", "p2"])
    assert [len(own) for own in read_dataset(table).recordings] == [40, 40]
    found = patchloom.inspect(file(table)).to_dict()
    assert (found["path"].endswith("(Machine ID p1)"), found["skipped"][-1]["rows"]) == (True, 40)


@pytest.mark.parametrize(
    "extra",
    [
        {"weekday": np.resize(list("abcdefg"), 40)},
        {"pump": np.arange(40) // 25},
        {"device": ["old"] * 20 + ["new"] * 20},
    ],
)
def test_one_device_is_not_taken_for_several(extra):
    np.testing.assert_array_equal(read(pd.DataFrame({"time": MINUTES, "a": A} | extra))["a"], A)


def test_tags_of_a_long_table_part_its_channels():
    table = pd.concat([long(bay="east"), long(bay="west").assign(value=lambda own: -own["value"])])
    recording = read(table)
    assert sorted(recording.channels) == ["east.a", "east.b", "west.a", "west.b"]
    np.testing.assert_array_equal(recording["west.b"], -B)


def test_sensors_that_take_turns_with_several_axes():
    table = pd.concat(
        [pd.DataFrame({"time": MINUTES, "sensor": name, "x": A, "y": own}) for name, own in (("acc", B), ("gyro", C))]
    )
    with pytest.raises(InputError, match="as variable"):
        read(table)
    np.testing.assert_array_equal(read(table, variable="sensor")["gyro.y"], C)


def test_a_label_column_beats_the_folders_unless_they_agree(file, tmp_path):
    for folder, label in ("healthy", 0), ("worn", 1):
        file(pd.DataFrame({"a": A, "label": label}), f"{folder}/a.csv")
    assert read_dataset(tmp_path).labels.tolist() == ["healthy", "worn"]
    file(pd.DataFrame({"a": A, "label": [0] * 20 + [1] * 20}), "worn/b.csv")
    assert read_dataset(tmp_path).labels.tolist() == [0, 1, 0, 1]
    file(pd.DataFrame({"a": A}), "worn/c.csv")
    with pytest.raises(InputError, match=r"c\.csv has only its folder"):
        read_dataset(tmp_path)


def test_a_model_keeps_a_channel_that_would_not_be_guessed():
    table = pd.DataFrame({"count": np.arange(400), "a": np.resize(A, 400)})
    model = patchloom.Forecaster(4, steps=2).fit(read(table, channels="*"))
    model.schema_.read_options.clear()
    assert list(model.predict(table)) == ["count", "a"]


@pytest.mark.parametrize(("decimal", "thousands", "delimiter"), [(",", ".", ";"), (".", ",", ","), (",", ".", "\t")])
@pytest.mark.parametrize("first_large", [0, 400])
def test_thousands_are_not_taken_for_decimals(file, decimal, thousands, delimiter, first_large):
    counts = np.where(np.arange(500) < first_large, 817, np.resize([1817, 950, 12_000], 500))
    spell = str.maketrans(".,", decimal + thousands)
    lines = [f'"{at * 2.5:,}"|"{count:,}"'.translate(spell).replace("|", delimiter) for at, count in enumerate(counts)]
    path = file("\n".join([f"time{delimiter}count rate", *lines]))
    if decimal == "." and first_large:  # nothing in the head says what a comma is
        with pytest.raises(InputError, match=r"1,817|12,000"):
            read(path)
        return
    recording = read(path)
    assert recording.rate == 0.4
    np.testing.assert_array_equal(recording.main.values[0], counts)


def test_a_point_that_may_be_either_is_refused(file):
    with pytest.raises(InputError, match=r"point in 3\.301 may mark decimals or thousands"):
        read(file("level;volts\n0,25;3.301\n0,5;3.299\n0,75;3.302\n"))


def test_spellings_of_a_variable_are_joined_unless_both_are_read_at_once():
    names = np.where(np.arange(40) % 7, "Temperature", "temperature.")
    one = read(pd.DataFrame({"time": MINUTES, "sensor": names, "value": A}))
    assert one.channels == ["Temperature"]
    np.testing.assert_array_equal(one.main.values[0], A)
    both = pd.DataFrame({"time": MINUTES, "PaO2": A, "PAO2": B}).melt("time", var_name="sensor")
    assert read(both).channels == ["PaO2", "PAO2"]


def test_a_label_in_another_spelling_does_not_cut_its_run():
    labels = np.repeat(["idle", "IDLE", "idle", "run"], [9, 1, 10, 20])
    segments = read_dataset(pd.DataFrame({"a": A, "label": labels})).segments
    assert segments[["start", "end", "label"]].to_numpy().tolist() == [[0, 20, "idle"], [20, 40, "run"]]


@pytest.mark.parametrize("hours", [1 / 6, 2, 8])
def test_days_of_a_spreadsheet_are_not_taken_for_seconds(hours):
    days = 45_362 + np.arange(40) * hours / 24
    with pytest.raises(InputError, match="spreadsheet date or seconds"):
        read(pd.DataFrame({"time": days, "a": A}))
    assert read(pd.DataFrame({"date": days, "a": A})).rate == pytest.approx(1 / 3600 / hours)

"""Dates as people write them, and clocks that misbehave: in a file, and in a stream of the same rows."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_rows, running, streamed

import patchloom
from patchloom import InputError, read

HOURS = pd.date_range("2023-12-30 01:00", periods=96, freq="h")
MONTHS = pd.date_range("2019-03-01", periods=30, freq="MS")
BERLIN = pd.date_range("2024-10-26", periods=96, freq="h", tz="Europe/Berlin")
DAYS, HALF = pd.date_range("2020-01-01", periods=70), pd.Timedelta("30min")
BEFORE = HOURS - pd.Timedelta("1h")


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        *(({"when": MONTHS.strftime(form)}, MONTHS) for form in ("%b-%y", "%B %Y", "%Y-%b", "%m/%Y", "%YM%m", "%Y-%m")),
        ({"month": MONTHS.strftime("%Y%m")}, MONTHS),
        ({"period": [f"{day.year} Q{day.quarter}" for day in MONTHS[1::3]]}, MONTHS[1::3]),
        ({"week": DAYS[5::7].strftime("%G-W%V")}, DAYS[5::7]),
        ({"Year": MONTHS.year, "Month": MONTHS.strftime("%B")}, MONTHS),
        ({"Year": range(1950, 1990)}, pd.date_range("1950", periods=40, freq="YS")),
        ({"year": DAYS.year, "doy": DAYS.day_of_year}, DAYS),
        ({"day": DAYS.strftime("%Y%m%d")}, DAYS),
        ({"time": HOURS.strftime("%Y%m%d%H%M")}, HOURS),
        (
            {"when": pd.date_range("2024-05-20", periods=40).strftime("%d %B %Y")},
            pd.date_range("2024-05-20", periods=40),
        ),
        ({"when": [f"{hour:%Y-%m-%d} {hour.hour + 1:02}:00" for hour in BEFORE]}, HOURS),
        ({"date": BEFORE.strftime("%d.%m.%Y"), "time": [f"{hour + 1}:00" for hour in BEFORE.hour]}, HOURS),
        ({"date": BEFORE.strftime("%Y-%m-%d"), "Hour": BEFORE.hour + 1}, HOURS),
        ({"date": HOURS.strftime("%Y%m%d"), "time": HOURS.hour * 100}, HOURS),
        ({"date": HOURS.strftime("%m/%d/%Y"), "time": HOURS.strftime("%I:%M %p")}, HOURS),
        ({"date": HOURS.strftime("%Y-%m-%d"), "slot": HOURS.strftime("%H:%M - %H:30")}, HOURS),
        ({"span": HOURS.strftime("%d.%m.%Y %H:%M - ") + (HOURS + HALF).strftime("%d.%m.%Y %H:%M")}, HOURS),
        ({"span": HOURS.strftime("%Y-%m-%dT%H:%M/") + (HOURS + HALF).strftime("%Y-%m-%dT%H:%M")}, HOURS),
        ({"when": BERLIN.strftime("%Y-%m-%d %H:%M:%S %Z")}, BERLIN),
        ({"when": BERLIN.strftime("%d.%m.%Y %H:%M Europe/Berlin")}, BERLIN),
        ({"when": BERLIN.strftime("%Y-%m-%dT%H:%M%z[Europe/Berlin]")}, BERLIN),
        ({"when": HOURS.strftime("%Y-%m-%d %H:%M GMT+2")}, HOURS.tz_localize("Etc/GMT-2")),
        ({"when": HOURS.strftime("%a %b %d %H:%M:%S UTC %Y")}, HOURS.tz_localize("UTC")),
        ({"when": HOURS.strftime("%Y-%m-%d %H:%M IST")}, HOURS),
        ({"exported": "2025-01-01", "when": HOURS}, HOURS),
    ],
    ids=lambda value: str(list(value.values())[-1][0]) if isinstance(value, dict) else "",
)
def test_dates_as_people_write_them(file, columns, expected):
    table = read(file(pd.DataFrame(columns | {"x": np.sin(np.arange(len(expected)))}))).to_pandas()
    assert (list(table), list(table.index)) == (["x"], list(expected))


def test_days_with_no_year_are_not_taken_for_years(file):
    assert read(file(pd.DataFrame({"when": DAYS[:25].strftime("%b-%d"), "x": 1.5}))).rate is None


@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/Chicago", "Australia/Sydney"])
def test_offsets_that_follow_summer_time_give_their_zone(file, zone):
    months = MONTHS.tz_localize(zone)
    recording = read(file(pd.DataFrame({"date": months, "x": 1.0})))
    coming = recording.clock.stamps(np.arange(42) / recording.rate)
    assert list(map(str, coming)) == list(map(str, pd.date_range(months[0], periods=42, freq="MS")))


@pytest.mark.parametrize(
    ("name", "unit"),
    [("time (us)", 1e-6), ("timestamp_ms", 1e-3), ("timeMicros", 1e-6), ("time in msec", 1e-3), ("uptime [ms]", 1e-3)],
)
@pytest.mark.parametrize("start", [0, 1_000_000_000])
def test_a_stated_unit_holds_however_large_the_numbers(name, unit, start):
    recording = read(pd.DataFrame({name: start + np.arange(50) * round(0.01 / unit), "x": 1.0}))
    assert (recording.rate, recording.to_pandas().index[0]) == (pytest.approx(100), start)


def test_a_unit_under_a_time_column_that_is_not_the_first(file):
    assert read(file("x,time\nV,ms\n1,0\n2,20\n1,40\n")).rate == 50


TABLE, STEPS = running(1500, 1), np.arange(1500)
TRUE = pd.Timestamp("2024-03-20 10:00") + pd.to_timedelta(STEPS * 10 + 250 + 60_000 * (STEPS >= 700), "ms")
WHOLE = TRUE.floor("s")
CLOCKS = {
    "whole seconds": ({"time": WHOLE}, TRUE),
    "beside milliseconds": ({"time": WHOLE, "ms": TRUE.microsecond // 1000}, TRUE),
    "seconds and nanoseconds": ({"secs": WHOLE.as_unit("s").asi8, "nsecs": TRUE.microsecond * 1000}, TRUE),
    "beside a running clock": ({"time": WHOLE, "millis": (TRUE - TRUE[0]) // pd.Timedelta("1ms") + 5000}, TRUE),
    "beside one that restarts": ({"time": WHOLE, "millis": np.where(STEPS < 700, STEPS + 300, STEPS - 650) * 10}, TRUE),
    "32 bits": ({"micros": (2**32 - 5_000_000 + STEPS * 10_000) % 2**32}, 2**32 - 5_000_000 + STEPS * 10_000),
    "16 bits": ({"time_ms": (60_000 + STEPS * 10) % 2**16}, 60_000 + STEPS * 10),
    "midnight": (
        {"time": (pd.Timestamp("2024-01-01 23:59:55") + pd.to_timedelta(STEPS * 10, "ms")).time},
        86_395 + STEPS / 100,
    ),
    "restart": ({"millis": 200 + STEPS % 600 * 10}, 200 + (STEPS + STEPS // 600) * 10),
    "set back": ({"time": (back := TRUE[0] + pd.to_timedelta(STEPS * 10 - 5000 * (STEPS >= 800), "ms"))}, back),
}


@pytest.mark.parametrize("kind", CLOCKS)
def test_clocks_that_misbehave_give_true_times_in_a_file_and_in_a_stream(detector, file, kind):
    columns, expected = CLOCKS[kind]
    path = file(TABLE.assign(**columns))
    table = read(path).to_pandas()
    np.testing.assert_allclose(table, TABLE)
    errors = table.index - expected
    assert np.abs(errors.total_seconds() if errors.dtype.kind == "m" else errors).max() < 1e-6
    if kind == "beside one that restarts":  # a stream cannot wait for the next second to begin
        assert abs(streamed(detector.stream(), pd.read_csv(path))["end"].iloc[-1] - TRUE[-1]).total_seconds() < 1
        return
    for size in 7, 1500:
        assert_same_rows(streamed(detector.stream(), pd.read_csv(path), [size]), detector.annotate(path))


@pytest.mark.parametrize(("zone", "day"), [("Europe/Berlin", "2024-10-27"), ("America/Denver", "2023-11-05")])
@pytest.mark.parametrize("step", ["1h", "15min", "10s"])
def test_the_hour_that_comes_twice_is_kept(zone, day, step):
    stamps = pd.date_range(pd.Timestamp(day, tz=zone) - 100 * pd.Timedelta(step), periods=1400, freq=step).tz_localize(
        None
    )
    table = pd.DataFrame({"time": stamps, "x": np.sin(np.arange(1400) / 5)})
    recording = read(table)
    assert (list(recording.to_pandas().index), recording["x"].tolist()) == (list(stamps), table["x"].tolist())
    assert np.ptp(np.diff(recording.main.times)) < 1e-6
    both = read(pd.concat([table.assign(tag=tag) for tag in "ab"]).rename(columns={"x": "value"}))
    assert (list(both.to_pandas().index), both.channels) == (list(stamps), ["a", "b"])
    model = patchloom.AnomalyDetector(steps=2).fit(table)
    assert_same_rows(streamed(model.stream(), table, [33]), model.annotate(table))


def test_rows_that_come_twice_count_once(detector):
    table = TABLE.assign(time=STEPS / 100)
    for twice in table.loc[table.index.repeat(2)], pd.concat([table[:900], table[600:]]):
        assert_same_rows(detector.annotate(twice), detector.annotate(table))
        assert_same_rows(streamed(detector.stream(), twice), detector.annotate(table))


def test_rows_that_share_a_time_and_fill_each_others_blanks():
    table = pd.DataFrame(
        {"time": [0, 0, 1, 1, 2, 2], "a": [1, None, 2, None, 3, None], "b": [None, 7, None, 8, None, 9]}
    )
    assert read(table).main.values.tolist() == [[1, 2, 3], [7, 8, 9]]


def test_a_few_rows_from_another_year_are_timed_by_their_neighbours():
    table = TABLE.assign(time=1.8e9 + STEPS / 100)
    table.loc[500:519, "time"] += 3.15e7
    np.testing.assert_allclose(read(table).main.times, STEPS / 100, atol=1e-5)


def test_the_parts_of_a_log_in_the_wrong_order_are_sorted():
    table = TABLE.assign(time=STEPS / 100)
    np.testing.assert_array_equal(read(pd.concat([table[1000:], table[:500], table[500:1000]])).to_pandas(), TABLE)


@pytest.mark.parametrize("count", [2, 6])
def test_machines_with_no_id_are_not_taken_for_a_coarse_clock(count):
    table = pd.concat([TABLE.assign(time=STEPS, flow=TABLE["flow"] + 9 * machine) for machine in range(count)])
    with pytest.raises(InputError, match="give group"):
        read(table.sort_values("time", kind="stable"))


def test_settings_give_the_rate_and_the_start(file):
    head = "-- Logger, date format d/M/yyyy --\nStart Time 09:00:00\nStart Date 3/4/2020\n"
    head += "Epoch Period (hh:mm:ss) 00:01:00\n"
    table = read(file(head + "1,2,3\n4,5,6\n7,8,9\n" * 9)).to_pandas()
    assert list(table.index) == list(pd.date_range("2020-04-03 09:00", periods=27, freq="min"))
    comment = '# {"00:07": {"sampling rate": 100, "resolution": [4, 10], "column": ["nSeq", "ECG"]}}\n# EndOfHeader\n'
    recording = read(file(comment + "".join(f"{row % 16}\t{500 + row % 7}\t\n" for row in range(60))))
    assert (recording.channels, recording.rate) == (["ECG"], 100)


def labview(segments, columns="X_Value\ta\tComment"):
    text = "LabVIEW Measurement\t\nSeparator\tTab\nDate\t2020/01/02\nTime\t10:00:00\n***End_of_Header***\t\n\t\n"
    for time, rows in segments:
        text += f"Channels\t1\t\nDate\t2020/01/02\t\nTime\t{time}\t\nX0\t0.0E+0\t\n"
        text += "Delta_X\t0.1\t\n***End_of_Header***\t\t\n"
        text += f"{columns}\n" + "".join(f"{row}\n" for row in rows) + "\t\n"
    return text


@pytest.mark.parametrize("row", ["\t{0}", "{1}\t{0}"])
def test_labview_segments_begin_when_they_say(file, row):
    rows = [row.format(n + 0.5, n / 10) for n in range(30)]
    recording = read(file(labview([("10:00:00.50", rows), ("10:00:03.51", rows), ("10:01:00.50", rows)]), "a.lvm"))
    np.testing.assert_allclose(recording.main.times, np.add.outer([0, 3, 60], np.arange(30) / 10).ravel())


def test_each_channel_with_its_own_time_column(file):
    rows = [f"{n / 10}\t{n + 0.5}\t{n / 2}\t{-n}" if n < 8 else f"{n / 10}\t{n + 0.5}\t\t" for n in range(40)]
    recording = read(file(labview([("10:00:00", rows)], "X_Value\ta\tX_Value\tb\tComment"), "a.lvm"))
    assert [(own.names, own.rate, len(own)) for own in recording.tracks] == [(("a",), 10, 40), (("b",), 2, 8)]

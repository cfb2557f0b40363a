import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchloom import InputError, read, read_dataset

STAMPS = pd.date_range("2024-03-12 22:00", periods=30, freq="h")
TABLE = pd.DataFrame({"date": STAMPS, "flow (m³/h)": np.arange(30) * 1.25 + 0.5, "T": np.cos(np.arange(30)).round(3)})


def assert_is_table(recording):
    assert recording.channels == ["flow (m³/h)", "T"]
    np.testing.assert_allclose(recording.main.values, TABLE.iloc[:, 1:].T)
    assert list(recording.to_pandas().index) == list(STAMPS)
    assert recording.rate == pytest.approx(1 / 3600)


@given(
    st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", "."), ("\t", ","), ("|", ".")]),
    st.sampled_from(["%Y-%m-%d %H:%M:%S", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d/%m/%y %H:%M", "%d %b %Y %H:%M"]),
    st.sampled_from(["", "Pump 7, export\n\n", "# logger 3\n", "Report{0}{0}\n{0}{0}\n"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["", "\n\n", "{0}{0}\n"]),
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path_factory, marks, dates, title, newline, encoding, padding):
    text = TABLE.to_csv(index=False, sep=marks[0], decimal=marks[1], date_format=dates, lineterminator="\n")
    path = tmp_path_factory.mktemp("saved") / "DATA.CSV"
    path.write_bytes((title.format(marks[0]) + text + padding.format(marks[0])).replace("\n", newline).encode(encoding))
    assert_is_table(read(path))


def test_parquet_polars_and_an_index_of_times(tmp_path):
    TABLE.to_parquet(tmp_path / "a.parquet")
    TABLE.to_csv(tmp_path / "indexed.csv")
    for source in (tmp_path / "a.parquet", tmp_path / "indexed.csv", pl.from_pandas(TABLE), TABLE.set_index("date")):
        assert_is_table(read(source))


def test_numpy_files(tmp_path):
    x = np.arange(20.0).reshape(2, 10)
    np.save(tmp_path / "a.npy", x)
    np.savez(tmp_path / "b.npz", acc=x, flow=x[0], rate=50)
    np.save(tmp_path / "pickled.npy", np.array([{}, {}], object))
    np.testing.assert_array_equal(read(tmp_path / "a.npy").main.values, x)
    named = read(tmp_path / "b.npz")
    assert (named.channels, named.rate) == (["acc.0", "acc.1", "flow"], 50)
    with pytest.raises(InputError, match="plain arrays"):
        read(tmp_path / "pickled.npy")


def test_no_header_and_padded_columns(file):
    recording = read(file("  1.5   -2e-1\n 10.5    3.0\n  2.5    4.0\n"), rate=50)
    assert recording.main.values.tolist() == [[1.5, 10.5, 2.5], [-0.2, 3.0, 4.0]]
    assert not recording.named


def test_a_row_of_units_and_split_date_and_time(file):
    recording = read(file("Date,Time,p\n,,bar\n2024-01-31,23:59:59,1\n2024-02-01,00:00:00,2\n2024-02-01,00:00:01,4\n"))
    assert (recording.units, recording.rate) == ({"p": "bar"}, 1)


@pytest.mark.parametrize(
    ("name", "times", "rate"),
    [
        ("time", [0, 0.02, 0.04], None),
        ("time_ms", [0, 20, 40], None),
        ("Time (ms)", [0, 20, 40], None),
        ("t", [0, 20, 40], 50),
        ("timestamp", [1_700_000_000_000, 1_700_000_000_020, 1_700_000_000_040], None),
    ],
)
def test_numeric_time(name, times, rate):
    recording = read(pd.DataFrame({name: times, "x": [3.0, 1.0, 2.0]}), rate=rate)
    assert (recording.channels, recording.rate) == (["x"], pytest.approx(50))


def test_label_time_and_id_columns_are_never_channels(file):
    rows = "".join(f"{i},{i / 10},{i * 100},7,3,{i % 3},{i // 5},note\n" for i in range(10))
    data = read_dataset(
        file("sample,time,timestamp,machine_id,unit,x,state,comment\n" + rows), label="STATE", group="unit"
    )
    assert data.recordings[0].channels == ["x"]
    assert data.segments[["start", "end", "label", "group"]].to_numpy().tolist() == [[0, 5, 0, 3], [5, 10, 1, 3]]


def test_choosing_and_renaming_channels():
    table = pd.DataFrame(np.ones((3, 3)), columns=["X1_DE_time", "acc.x", "acc.y"])
    assert read(table, channels="acc*", exclude="*.y").channels == ["acc.x"]
    assert read(table, channels={"DE": "*_DE_time"}).channels == ["DE"]
    with pytest.raises(InputError, match=r"no channel 'gyro'.*acc\.x"):
        read(table, channels=["gyro"])


def test_unsorted_and_repeated_times_are_ordered_and_reported(caplog):
    assert_is_table(read(pd.concat([TABLE.iloc[::-1], TABLE.iloc[[3]]])))
    assert "sorted" in caplog.text
    assert "1 row is left out: they repeat" in caplog.text
    with pytest.raises(InputError, match="30 of 60 rows repeat"):
        read(pd.concat([TABLE, TABLE.assign(T=5.0)]))


def test_a_daylight_saving_change_leaves_an_even_clock(file):
    stamps = pd.date_range("2024-10-26 20:00", periods=12, freq="h", tz="Europe/Berlin")
    recording = read(file(pd.DataFrame({"time": stamps, "x": np.ones(12)}).to_csv(index=False)))
    assert np.diff(recording.main.times).tolist() == [3600] * 11
    assert list(recording.to_pandas().index) == list(stamps)


def test_ambiguous_dates_need_dayfirst(file):
    path = file("date,x\n01/01/2024,1\n01/02/2024,5\n01/03/2024,2\n")
    with pytest.raises(InputError, match="dayfirst"):
        read(path)
    assert read(path, dayfirst=True).to_pandas().index[-1] == pd.Timestamp("2024-03-01")
    assert read(path, dayfirst=False).to_pandas().index[-1] == pd.Timestamp("2024-01-03")


def test_only_conventional_sentinels_far_below_the_rest_are_missing(file, caplog):
    path = file("a,b,c\n5,-150,1\n-9999,-200,-1000\n7,-190,2\n6,80,3\n")
    assert np.isnan(read(path).main.values).sum(1).tolist() == [1, 0, 0]
    assert "-9999 in a" in caplog.text
    assert np.isnan(read(path, missing=-1000).main.values).sum(1).tolist() == [0, 0, 1]
    assert not np.isnan(read(path, missing=[]).main.values).any()


def test_infinities_are_missing_and_counted(caplog):
    table = pd.DataFrame({"x": [1, np.inf, -np.inf]})
    assert np.isnan(read(table)["x"]).tolist() == [False, True, True]
    assert "2 infinite" in caplog.text
    assert np.isinf(table["x"]).sum() == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("a,b\n", "no rows"),
        ("a,b\n1,ERR\n2,3\n4,5\n7,7\n", "'ERR' in row 1"),
        ("a,b\n1,2\n3,4,5\n6,7\n8,9\n", "3,4,5"),
        ("a,b\n1,2,9\n3,4\n6,7\n8,9\n", "1,2,9"),
        ("name,city\nx,y\n", "no column of numbers"),
        ("date,x\n2024-01-01,1\nyesterday,2\n2024-01-03,3\n2024-01-04,3\n", "'yesterday' in row 2"),
        (bytes(range(256)), "not text"),
    ],
)
def test_bad_files_name_the_cause(file, content, cause):
    with pytest.raises(InputError, match=cause):
        read(file(content))


def test_a_line_past_the_limit_is_refused(file):
    with pytest.raises(InputError, match="16,777,216"):
        read(file("1," * 2**23 + "1"))


def test_a_manifest_joins_files_and_keeps_its_order_and_spelling(file):
    for run in "ab":
        file("1 2\n3 4\n5 6\n7 8\n", f"raw/acc_{run}.txt")
        file("9\n8\n7\n6\n", f"raw/gyro_{run}.txt")
    rows = "raw/*_a.txt,0,2,None,007,2,1\nraw/*_b.txt,0.5s,2s,wear,010,2,5\nraw/../raw/*_a.txt,2,4,wear,007,2,9\n"
    data = read_dataset(file("Path,start,end,fault,machine,rate,load\n" + rows), label="fault", group="machine")
    assert [recording.channels for recording in data.recordings] == [["acc.0", "acc.1", "gyro.0"]] * 2
    assert data.segments.to_numpy().tolist() == [
        [0, 0, 2, "None", "007"],
        [1, 1, 4, "wear", "010"],
        [0, 2, 4, "wear", "007"],
    ]
    with pytest.raises(InputError, match=r"row 1.*gone\.csv"):
        read_dataset(file("path,label\ngone.csv,a\n"))
    with pytest.raises(InputError, match=r"no label column 'kind'.*path, label"):
        read_dataset(file("path,label\ngone.csv,a\n"), label="kind")


def test_class_folders(file, tmp_path):
    for name in ("ok/1.csv", "ok/2.csv", "worn/1.csv", "worn/.hidden.csv"):
        file("x\n1\n3\n", name)
    assert read_dataset(tmp_path).labels.tolist() == ["ok", "ok", "worn"]


def test_background_and_classes():
    table = pd.DataFrame({"x": np.ones(8), "label": ["a", "a", None, None, "b", "b", "c", "c"]})
    assert read_dataset(table).labels.tolist() == ["a", "b", "c"]
    assert read_dataset(table, background="idle").labels.tolist() == ["a", "idle", "b", "c"]
    assert read_dataset(table, classes=["a", "c"]).labels.tolist() == ["a", "c"]
    assert read_dataset(table, classes={"b": "z", "c": "z"}).labels.tolist() == ["z", "z"]


def test_archives(file):
    data = read_dataset(file("# about\n@classLabel true a b\n@data\n1,2,?,4:5,6,7,8:a\n1,2:3,4:b\n", "x.ts"))
    np.testing.assert_array_equal(data.recordings[0].main.values, [[1, 2, np.nan, 4], [5, 6, 7, 8]])
    assert (data.labels.tolist(), len(data.recordings[1])) == (["a", "b"], 2)
    data = read_dataset(file("-1\t0.5\t0.7\tNaN\n1\t1\t2\t3\n", "x_TRAIN.tsv"))
    assert (data.labels.tolist(), list(map(len, data.recordings))) == ([-1, 1], [2, 3])
    with pytest.raises(InputError, match="line 4"):
        read_dataset(file("@classLabel true a\n@data\n1,2:a\n1,x:a\n", "bad.ts"))


def test_the_weather_file(real_data):
    recording = read(real_data("weather") / "weather.csv")
    assert recording.main.values.shape == (21, 52_695)
    assert np.isnan(recording.main.values).sum() == 81
    assert recording.rate == pytest.approx(1 / 600)


def test_utf8_is_never_taken_for_windows_text(file):
    data = read_dataset(file("x,state\n" + "−1.5,arrêt\n" * 3 + "2,矗氛\n"), label="state")
    assert (data.labels.tolist(), data.recordings[0]["x"].tolist()) == (["arrêt", "矗氛"], [-1.5, -1.5, -1.5, 2])


def test_dashes_in_a_row_of_units(file):
    assert read(file("time,a,b\n,-,bar\n0,1,2\n1,3,4\n")).units == {"a": None, "b": "bar"}


@pytest.mark.parametrize("cell", ["1.5.2", "(1.5", "12 34"])
def test_a_column_of_oddly_spelled_numbers_is_refused_not_dropped(file, cell):
    with pytest.raises(InputError, match=r"b holds .* not a plain number"):
        read(file("a,b\n" + f"0.5,{cell}\n" * 4))


def test_spreadsheet_dates():
    days = 45_364 + np.arange(5) / 24
    assert read(pd.DataFrame({"Date": days, "x": 1.0})).to_pandas().index[1] == pd.Timestamp("2024-03-13 01:00")
    with pytest.raises(InputError, match="spreadsheet date or seconds"):
        read(pd.DataFrame({"time": days, "x": 1.0}))

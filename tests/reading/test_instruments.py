"""Files as instruments write them: real exports, and files made here in other makers' styles."""

import json

import numpy as np
import pandas as pd
import pytest

import patchloom
from patchloom import InputError, read

WAVE = np.round(np.sin(np.arange(60) / 3), 3)


def written(tmp_path, head, row, name="file.csv", rows=60):
    lines = [row.format(n=n, t=n / 200, ms=5 * n, v=WAVE[n], w=2 * WAVE[n]) for n in range(rows)]
    (tmp_path / name).write_text(head + "\n".join(lines) + "\n", encoding="utf-8")
    return tmp_path / name


def test_every_tool_export_reads_with_no_options(cli, real_data):
    folder = real_data("tool_exports")
    expected = json.loads((folder / "expected.json").read_text())
    assert len(expected) == 25
    wrong = {}
    for name, entry in expected.items():
        status, output, errors = cli("inspect", folder / name, "--json")
        found = json.loads(output)["channels"] if status == 0 else [{"name": errors}]
        found = {channel["name"]: channel for channel in found}
        if set(found) != {channel["name"] for channel in entry["channels"]}:
            wrong[name] = list(found)
            continue
        for channel in entry["channels"]:
            if channel["name"] == "TemperatureIce3m_Avg":  # its listed mean counts twelve readings of -999 °C
                assert found[channel["name"]]["missing"] == 12
                found[channel["name"]] = patchloom.inspect(folder / name, missing=[], channels="*Ice3m*").to_dict()[
                    "channels"
                ][0]
            rate = None if channel["rate_hz"] == "irregular" else pytest.approx(channel["rate_hz"], rel=1e-4)
            wanted = {key: pytest.approx(channel[key], rel=1e-6, abs=1e-9) for key in ("first", "mean")}
            wanted |= {"samples": channel["samples"], "missing": channel.get("missing", 0), "rate_hz": rate}
            if (got := {key: found[channel["name"]][key] for key in wanted}) != wanted:
                wrong[name] = got, wanted
    assert not wrong, "\n".join(map(str, wrong.items()))


@pytest.mark.parametrize(
    ("head", "row"),
    [
        ("Sample rate: 200 Hz\na,b\n", "{v},{w}"),
        ("# device=X1\n# fs = 0.2 kHz\na\tb\n", "{v}\t{w}"),
        ("Sampling Rate (Sa/s);200\nFilter Frequency;50\n\nIndex;a;b\n", "{n};{v};{w}"),
        ("Logging interval [ms],5\nPoints,60\na,b\n", "{v},{w}"),
        ("---- made by a logger at 200 Hz ----\na,b\n", "{v},{w}"),
        ("12,34,56\nTime,a,b\n(ms),(V),(V)\n\n", "{ms},{v},{w}"),
        ("x-axis,a,b\nsecond,Volt,Volt\n", "{t},{v},{w}"),
        ("millis,a,b\n", "{ms},{v},{w}"),
        ("SampleTime_ms,PacketCounter,a,b\n", "{ms},{n},{v},{w}"),
        ("Zeit [s];a;b\n", "{t};{v};{w}"),
        ("", "{t} {v} {w}"),
        ("1644227574.00, 1644227574.00\n200.0, 200.0\n", "{v},{w}"),
        ("loggingTime(txt),a,b\n", "2024-05-01T10:00:00.{ms:03}+02:00,{v},{w}"),
        ("Date,Time,a,b\n", "31.05.24,10:00:00.{ms:03},{v},{w}"),
        ("Board,Analog,Analog\nt,a,b\ns,mV,mV\n", "{t},{v},{w}"),
    ],
)
def test_other_makers_styles(tmp_path, head, row):
    recording = read(written(tmp_path, head, row))
    assert recording.channels == (["a", "b"] if "b\n" in head else ["0", "1"])
    assert recording.rate == pytest.approx(200)
    np.testing.assert_allclose(recording.main.values, [WAVE, 2 * WAVE])


def test_a_logger_that_starts_again_and_comments_on_some_rows(tmp_path):
    head = "Samples\t30\t30\nDelta_X\t0,005\t0,005\nX_Value\ta\tb\tComment\n"
    rows = [f"\t{value}\t{2 * value}".replace(".", ",") + "\tchecked" * (row == 40) for row, value in enumerate(WAVE)]
    (tmp_path / "a.lvm").write_text(head + "\n".join(rows[:30]) + "\n\n" + head + "\n".join(rows[30:]) + "\n")
    recording = read(tmp_path / "a.lvm")
    assert (recording.channels, recording.rate) == (["a", "b"], 200)
    np.testing.assert_allclose(recording["b"], 2 * WAVE)


def test_a_date_in_parts(tmp_path):
    stamps = pd.date_range("2023-12-31", periods=60, freq="h")
    table = {"Year": stamps.year, "Month": stamps.month, "Day": stamps.day, "Hour": stamps.hour, "wind": WAVE}
    pd.DataFrame(table).to_csv(tmp_path / "a.csv", index=False)
    pd.testing.assert_series_equal(
        read(tmp_path / "a.csv").to_pandas()["wind"],
        pd.Series(WAVE, stamps, name="wind"),
        check_names=False,
        check_freq=False,
    )


def test_a_unit_that_the_file_states_is_converted(classifier, tmp_path):
    path = written(tmp_path, "Sample rate,50\nx,y\nmg,g\n", "{v}e3,{w}")
    assert read(path).units == {"x": "mg", "y": "g"}
    np.testing.assert_allclose(classifier.embed(path), classifier.embed(np.array([[WAVE, 2 * WAVE]])), atol=1e-4)


def test_a_long_table_keeps_each_variables_clock():
    fast = pd.DataFrame({"time": np.arange(60) / 10, "tag": "flow", "value": WAVE})
    slow = pd.DataFrame({"time": np.arange(6.0), "tag": "heat", "value": ["1", "2", "unavailable", "4", "5", "6"]})
    table = pd.concat([fast, slow]).sample(frac=1, random_state=0)
    for recording in read(table), read(table.set_axis(["time", "a", "b"], axis=1), variable="a", value="b"):
        assert {stream.names[0]: stream.rate for stream in recording.tracks} == {"flow": 10, "heat": 1}
        np.testing.assert_array_equal(recording["heat"], [1, 2, np.nan, 4, 5, 6])
        np.testing.assert_array_equal(recording["flow"], WAVE)
    with pytest.raises(InputError, match="give group"):
        read(pd.concat([fast, fast.assign(value=-WAVE)]).sort_values("time"))
    assert (
        len(patchloom.read_dataset(pd.concat([fast.assign(group=1, label="a"), fast.assign(group=2, label="b")]))) == 2
    )


def test_sound_matlab_edf_and_tdms_files_written_by_their_libraries(tmp_path):
    import edfio
    import soundfile
    from nptdms import ChannelObject, TdmsWriter
    from scipy.io import savemat

    both = np.stack([WAVE, -WAVE])
    soundfile.write(tmp_path / "a.flac", both.T, 20, "PCM_24")
    savemat(tmp_path / "a.mat", {"run": {"data": both.T, "Fs": 20, "note": "hello"}})
    savemat(tmp_path / "b.mat", {"a": both[0], "b": both[1], "time": np.arange(60) / 20})
    signals = [edfio.EdfSignal(row, 20, label="EEG", physical_dimension="uV") for row in both]
    edfio.Edf(signals, annotations=[edfio.EdfAnnotation(0, 1, "awake"), edfio.EdfAnnotation(1, 2, "asleep")]).write(
        tmp_path / "a.edf"
    )
    with TdmsWriter(tmp_path / "a.tdms") as writer:
        writer.write_segment(
            [
                ChannelObject("g", name, row)
                for name, row in zip(["a", "b", "Time"], [*both, np.arange(60) / 20], strict=True)
            ]
        )
    for path in sorted(tmp_path.iterdir()):
        recording = read(path)
        assert recording.rate == 20, path
        np.testing.assert_allclose(recording.main.values, both, atol=1e-3)
    segments = patchloom.read_dataset(tmp_path / "a.edf").segments
    assert segments[["start", "end", "label"]].values.tolist() == [[0, 20, "awake"], [20, 60, "asleep"]]


@pytest.mark.parametrize("suffix", ["wav", "flac", "edf", "bdf", "tdms", "mat", "xlsx", "hea"])
def test_a_damaged_file_is_named(tmp_path, suffix):
    (tmp_path / f"bad.{suffix}").write_bytes(bytes(range(256)) * 3)
    with pytest.raises(InputError, match=f"bad.{suffix}"):
        read(tmp_path / f"bad.{suffix}")


def test_wfdb_with_its_annotations(real_data):
    folder = real_data("mitdb")
    recording = read(folder / "100.dat")
    assert (recording.units, recording.rate, len(recording)) == ({"MLII": "mV", "V5": "mV"}, 360, 650_000)
    assert recording["MLII"][0] == pytest.approx((995 - 1024) / 200)  # the header's first value
    beats = patchloom.read_dataset(folder / "100.hea", classes=["N", "A", "V"]).segments
    assert beats["label"].value_counts().to_dict() == {"N": 2239, "A": 33, "V": 1}  # as the database's directory says


def test_a_wristbands_folder(real_data):
    folder = real_data("stress_predict") / "Raw_data" / "S02"
    recording = read(folder)
    rates = {
        stream.names[0]: (stream.rate, stream.seconds(np.array(0)))
        for stream in recording.tracks
        if not stream.irregular
    }
    assert rates == {"ACC.x": (32, 0), "BVP": (64, 0), "EDA": (4, 0), "TEMP": (4, 0), "HR": (1, 10)}
    assert (recording["ACC.z"][0], recording["IBI"][0], len(recording.annotations)) == (63 / 64, 0.6875, 9)
    assert recording.clock.origin == pd.Timestamp(1644227574, unit="s")


def test_inspect_finds_gaps_and_periods_and_suggests_a_patch(cli, tmp_path):
    time = np.arange(20_000) / 1000
    noise = np.random.default_rng(0).standard_normal((2, 20_000))
    table = pd.DataFrame({"time": time, "$x_$ (g)": np.sin(2 * np.pi * 25 * time) + noise[0], "hiss": noise[1]})
    table.drop(range(5000, 5200)).to_csv(path := tmp_path / "a.csv", index=False)
    found = json.loads(cli("inspect", path, "--json", "--plot", tmp_path / "a.png")[1])
    shake, hiss = found["channels"]
    assert (shake["unit"], shake["gaps"], shake["longest_gap_s"]) == ("g", 1, pytest.approx(0.201))
    assert (shake["periods"], hiss["periods"]) == ([pytest.approx(0.04, rel=0.005)], [])
    assert [found["suggestion"][key] for key in ("patch", "tokens", "attention")] == [40, 16, 256]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert "10 samples (10 ms), a quarter of a revolution" in cli("inspect", path, "--rpm", 1500)[1]
    (tmp_path / "b.csv").touch()
    status, output, errors = cli("inspect", tmp_path)
    assert (status, "hiss" in output, "b.csv is empty" in errors) == (1, True, True)


@pytest.mark.parametrize(
    "cells",
    [
        ["2,105.5", "(3.25)", "#DIV/0!"],
        ["2.105,5", "3,25-", "#N/A"],
        ["2\xa0105,5", "-3,25", ""],
        ["2'105.5", "\u2212\uff13.\uff12\uff15", "#REF!"],
    ],
)
def test_numbers_as_spreadsheets_format_them(tmp_path, cells):
    rows = [f"{row}\t{cell}\n" for row, cell in enumerate(cells)]
    (tmp_path / "a.tsv").write_text("".join(["time\tp\n", *rows, "Total\t2102\n"]), encoding="utf-8")
    np.testing.assert_array_equal(read(tmp_path / "a.tsv")["p"], [2105.5, -3.25, np.nan])


def test_thousands_in_a_manifests_bounds(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(3000))
    (manifest := tmp_path / "list.csv").write_text("path;start;end;label\na.npy;0;1 000;a\na.npy;2 000;3 000;b\n")
    assert patchloom.read_dataset(manifest).segments["end"].tolist() == [1000, 3000]
    manifest.write_text(manifest.read_text().replace(" ", "."))
    with pytest.raises(InputError, match="may be thousands or seconds"):
        patchloom.read_dataset(manifest)


def test_a_wide_table_is_not_mistaken_for_a_long_one_nor_a_ramp_for_a_clock():
    counts = np.random.default_rng(0).integers(99, size=(3, 60))
    axes = pd.DataFrame({"time": np.arange(60) / 50, "sensor": "acc", **dict(zip("xyz", counts, strict=True))})
    assert read(axes).channels == ["x", "y", "z"]
    ramps = pd.DataFrame({"x": np.arange(60) / 7, "secondary heat": np.arange(60) ** 0.5})
    assert (read(ramps).channels, read(ramps).rate) == (["x", "secondary heat"], None)

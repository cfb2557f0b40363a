"""One recording reads alike in every format, and each format's own statements hold."""

import datetime
import json

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nptdms import ChannelObject, TdmsWriter
from scipy.io import savemat

import patchloom
from patchloom import InputError, read, read_dataset

WAVE = np.sin(np.arange(60) / 3).round(3)


def tdms(path, *channels):
    with TdmsWriter(path) as writer:
        writer.write_segment([ChannelObject("rig", *channel) for channel in channels])


def hdf5(path, arrays, **attributes):
    with h5py.File(path, "w") as file:
        file.update(arrays)
        file.attrs.update(attributes)


def universal(path, table, rate):
    import pyuff

    place = {"rsp_dir": 3, "ref_node": 1, "ref_dir": 3, "func_type": 1, "abscissa_spacing": 1, "binary": 0}
    axes = {"abscissa_spec_data_type": 17, "ordinate_spec_data_type": 12, "orddenom_spec_data_type": 0}
    sets = [
        {"type": 58, "id1": name, "rsp_node": node, "data": own.to_numpy(), "x": np.arange(len(own)) / rate}
        | place
        | axes
        for node, (name, own) in enumerate(table.items(), 1)
    ]
    pyuff.UFF(str(path)).write_sets(sets, "overwrite")


def measurement(path, table, rate):
    from asammdf import MDF, Signal

    with MDF() as file:
        file.append([Signal(own.to_numpy(), np.arange(len(own)) / rate, name=name) for name, own in table.items()])
        file.save(path)


def in_parts(path, table):
    path.mkdir()
    for number, rows in enumerate(np.array_split(np.arange(len(table)), 12)):
        table.iloc[rows].to_parquet(path / f"part-{number}.parquet", index=False)


def timed(table, rate):
    return table.assign(time_ms=np.arange(len(table)) * 1000 / rate)


def arrays(table):
    return {name: own.to_numpy() for name, own in table.items()}


WRITERS = {
    "a.csv": lambda path, table, rate: timed(table, rate).to_csv(path, index=False),
    "a.txt": lambda path, table, rate: path.write_text(
        f"Sample rate: {rate} Hz\n" + table.to_csv(sep="\t", index=False)
    ),
    "a.xlsx": lambda path, table, rate: timed(table, rate).to_excel(path, index=False),
    "a.parquet": lambda path, table, rate: timed(table, rate).to_parquet(path),
    "parts": lambda path, table, rate: in_parts(path, timed(table, rate)),
    "a.jsonl": lambda path, table, rate: timed(table, rate).to_json(path, orient="records", lines=True),
    "a.json": lambda path, table, rate: timed(table, rate).to_json(path, orient="records", indent=1),
    "a.npz": lambda path, table, rate: np.savez(path, **arrays(table), fs=rate),
    "a.mat": lambda path, table, rate: savemat(path, arrays(timed(table, rate))),
    "b.mat": lambda path, table, rate: savemat(path, arrays(table) | {"Fs": rate}),
    "a.h5": lambda path, table, rate: hdf5(path, arrays(timed(table, rate))),
    "b.h5": lambda path, table, rate: hdf5(path, arrays(table), sample_rate=rate),
    "c.h5": lambda path, table, rate: hdf5(path, {"log": timed(table, rate).to_records(index=False)}),
    "a.tdms": lambda path, table, rate: tdms(path, *arrays(timed(table, rate)).items()),
    "b.tdms": lambda path, table, rate: tdms(
        path, *((*own, {"wf_increment": 1000 / rate, "wf_xunit_string": "ms"}) for own in arrays(table).items())
    ),
    "a.uff": universal,
    "a.mf4": measurement,
}


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=5)
@given(st.integers(1, 3), st.sampled_from([24, 130, 700]), st.sampled_from([0.5, 10, 250, 2000]), st.integers(0, 99))
def test_one_recording_reads_alike_in_every_format(tmp_path_factory, name, width, length, rate, seed):
    values = np.random.default_rng(seed).normal(0, 30, (length, width)).round(3)
    table, path = (
        pd.DataFrame(values, columns=["Temp", "flow", "shake"][:width]),
        tmp_path_factory.mktemp("format") / name,
    )
    WRITERS[name](path, table, rate)
    recording = read(path)
    assert [channel.rpartition("/")[2] for channel in recording.channels] == list(table)
    assert (recording.rate, len(recording.tracks)) == (pytest.approx(rate), 1)
    np.testing.assert_allclose(recording.main.values, values.T, rtol=1e-6)
    np.testing.assert_allclose(recording.main.seconds(np.arange(length)), np.arange(length) / rate, atol=1e-9)


@pytest.mark.parametrize("suffix", ["h5", "uff", "mf4", "jsonl", "parquet"])
def test_a_damaged_file_is_named(file, suffix):
    with pytest.raises(InputError, match=f"bad.{suffix}"):
        read(file(bytes(range(256)) * 3, f"bad.{suffix}"))


def test_matlab_arrays_that_are_no_signals_are_listed(tmp_path, caplog):
    odd = {"spectrum": WAVE + 1j, "cube": np.ones((3, 4, 60)), "square": np.ones((100, 120))}
    savemat(tmp_path / "a.mat", {"acc": np.resize(WAVE, 600), "Temp": np.linspace(20, 30, 600), "fs": 10} | odd)
    assert read(tmp_path / "a.mat").channels == ["acc", "Temp"]
    assert all(name in caplog.text for name in odd)
    assert len(read(tmp_path / "a.mat", channels="square*").channels) == 100


def test_channels_of_a_matlab_73_file_come_in_the_order_of_their_names(tmp_path):
    names = [*"abcdef", *(f"run/{letter}" for letter in "uvwxyz")]
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        for name in reversed(names):
            file.create_dataset(name, data=WAVE[None]).attrs["MATLAB_class"] = np.bytes_("double")
    with (tmp_path / "a.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    assert read(tmp_path / "a.mat").channels == names


def test_eeglab_and_datenums(tmp_path):
    savemat(tmp_path / "a.mat", {"EEG": {"data": np.ones((128, 600)), "srate": 250, "times": np.arange(600) * 4.0}})
    recording = read(tmp_path / "a.mat")
    assert (recording.rate, recording.main.values.shape) == (250, (128, 600))
    savemat(tmp_path / "b.mat", {"time": 739_252 + np.arange(60) / 144, "x": WAVE})
    assert list(read(tmp_path / "b.mat").to_pandas().index) == list(
        pd.date_range("2024-01-01", periods=60, freq="10min")
    )


def test_tdms_offsets_units_and_spectra(tmp_path):
    about = {"wf_increment": 10.0, "wf_xunit_string": "ms"}
    spectrum = "fft", WAVE, {"wf_increment": 2.0, "wf_xunit_string": "Hz"}
    tdms(tmp_path / "a.tdms", ("a", WAVE, about), ("b", WAVE, about | {"wf_start_offset": 500.0}), spectrum)
    starts = [(own.names, own.rate, own.seconds(np.array(0))) for own in read(tmp_path / "a.tdms").tracks]
    assert starts == [(("rig/a",), 100, 0), (("rig/b",), 100, 0.5)]
    tdms(tmp_path / "b.tdms", ("a", WAVE), ("Time", np.arange(60.0) * 5, {"unit_string": "ms"}))
    assert read(tmp_path / "b.tdms").rate == 200


def test_labels_in_an_array_are_labels_and_never_a_channel(tmp_path):
    hdf5(tmp_path / "a.h5", {"run/acc": np.stack([WAVE, -WAVE], 1), "run/label": np.arange(60) // 30}, fs=50)
    data = read_dataset(tmp_path / "a.h5")
    assert (data.labels.tolist(), data.recordings[0].rate) == ([0, 1], 50)
    assert data.recordings[0].channels == read(tmp_path / "a.h5").channels == ["run/acc.0", "run/acc.1"]


def test_parquet_in_folders_of_keys(tmp_path):
    stamps = pd.date_range("2024-01-30", periods=60, freq="2h")
    one = pd.DataFrame({"time": stamps, "x": WAVE, "open": pd.array([True, None, False] * 20), "month": stamps.month})
    pd.concat([one.assign(machine="p1"), one.assign(machine="p2", x=-WAVE)]).to_parquet(
        tmp_path / "log", partition_cols=["machine", "month"], index=False
    )
    first, second = read_dataset(tmp_path / "log", group="machine").recordings
    np.testing.assert_array_equal(first.main.values, [WAVE, [1, np.nan, 0] * 20])
    np.testing.assert_array_equal(second["x"], -WAVE)
    with pytest.raises(InputError, match="by its column machine"):
        read(tmp_path / "log")


def test_the_files_of_one_log_follow_each_other(file, tmp_path):
    table = pd.DataFrame({"time": pd.date_range("2024-01-01", periods=60, freq="h"), "x": WAVE})
    for name, rows in ("wed", table[48:]), ("mon", table[:25]), ("tue", table[24:48]):
        file(rows, f"{name}.csv")
    pd.testing.assert_frame_equal(read(tmp_path).to_pandas(), table.set_index("time"), check_freq=False)


@pytest.mark.parametrize("count", [30, 900])
def test_nested_json_lines_with_a_bad_line(file, caplog, count):
    lines = [
        json.dumps({"Time": f"2024-01-01T00:{n // 60:02}:{n % 60:02}+01:00", "ENERGY": {"Power": n}})
        for n in range(count)
    ]
    for content in lines, [*lines[:9], '{"Time": "2024', *lines[9:]]:
        table = read(file("\n".join(content), "a.jsonl")).to_pandas()
        assert (table["ENERGY.Power"].tolist(), str(table.index[0])) == (
            list(range(count)),
            "2024-01-01 00:00:00+01:00",
        )
    assert "1 row is left out" in caplog.text


@pytest.mark.parametrize("form", ["[h]:mm:ss", "h:mm:ss"])
def test_a_spreadsheets_durations_past_a_day_and_its_other_sheets(tmp_path, caplog, form):
    import openpyxl

    (book := openpyxl.Workbook()).active.append(["elapsed", "x"])
    for hour, value in enumerate(WAVE):
        book.active.append([datetime.timedelta(hours=hour), value])
        book.active.cell(hour + 2, 1).number_format = form
    for row in ["a", "b"], [1, 2], [3, 4]:
        (book["spare"] if "spare" in book else book.create_sheet("spare")).append(row)
    book.save(tmp_path / "a.xlsx")
    np.testing.assert_allclose(read(tmp_path / "a.xlsx").main.times, np.arange(60) * 3600)
    assert "3 rows are left out: they are on the sheet spare" in caplog.text


def test_edf_annotations_in_latin_1_and_biosemis_status(tmp_path):
    import edfio

    notes = [edfio.EdfAnnotation(0, 1, "rXveil"), edfio.EdfAnnotation(1, 2, "sommeil")]
    content = edfio.Edf([edfio.EdfSignal(WAVE, 20, label="EEG")], annotations=notes).to_bytes()
    (tmp_path / "a.edf").write_bytes(content.replace(b"rXveil", "réveil".encode("latin-1")))
    assert read_dataset(tmp_path / "a.edf").segments[["start", "end", "label"]].values.tolist() == [
        [0, 20, "réveil"],
        [20, 60, "sommeil"],
    ]
    edfio.Bdf([edfio.BdfSignal(WAVE, 20, label=name) for name in ("A1", "Status")]).write(tmp_path / "a.bdf")
    assert read(tmp_path / "a.bdf").channels == ["A1"]


def test_a_wfdb_record_in_segments_with_rhythms(tmp_path):
    import wfdb

    for number, part in enumerate([WAVE, -WAVE]):
        wfdb.wrsamp(f"a_{number}", 20, ["mV"], ["II"], part[:, None], fmt=["16"], write_dir=str(tmp_path))
    (tmp_path / "a.hea").write_text("a/2 1 20 120\na_0 60\na_1 60\n")
    wfdb.wrann("a", "atr", np.array([0, 80]), ["+", "+"], aux_note=["(N", "(AFIB"], write_dir=str(tmp_path))
    np.testing.assert_allclose(read(tmp_path)["II"], np.append(WAVE, -WAVE), atol=1e-3)
    assert read_dataset(tmp_path).segments[["start", "end", "label"]].values.tolist() == [
        [0, 80, "N"],
        [80, 120, "AFIB"],
    ]

    (tmp_path / "a_layout.hea").write_text("a_layout 2 20 0\n~ 0 200/mV 16 0 0 0 0 V\n~ 0 200/mV 16 0 0 0 0 II\n")
    (tmp_path / "a.hea").write_text("a/4 2 20 130\na_layout 0\na_0 60\n~ 10\na_1 60\n")
    np.testing.assert_allclose(read(tmp_path)["II"], np.concatenate([WAVE, [np.nan] * 10, -WAVE]), atol=1e-3)


def test_rhythms_beside_beats_are_the_labels_when_they_are_asked_for(real_data):
    spans = read_dataset(real_data("mitdb") / "222.hea", classes=["N", "AFIB", "AFL"]).segments
    assert set(spans["label"]) == {"N", "AFIB", "AFL"}
    assert (spans["end"] > spans["start"]).all()
    import wfdb

    own = wfdb.read_annotations(real_data("mitdb") / "222", annotator="atr").symbol
    labels = read(real_data("mitdb") / "222.hea").annotations["label"]
    assert labels.mask(labels.str.startswith("("), "+").tolist() == list(own)


def test_mdf_groups_keep_their_clocks_and_invalid_samples_are_missing(tmp_path):
    from asammdf import MDF, Signal

    with MDF() as file:
        file.append([Signal(WAVE, np.arange(60) / 20, "g", "shake", invalidation_bits=np.arange(60) == 3)])
        words = Signal(np.array([b"ok"] * 3), np.arange(3.0), name="text", encoding="utf-8")
        file.append([Signal(np.arange(3.0), np.arange(3.0), name="heat"), words])
        file.save(tmp_path / "a.mf4")
    found = patchloom.inspect(tmp_path / "a.mf4").to_dict()
    assert [(own["name"], own["unit"], own["rate_hz"], own["missing"]) for own in found["channels"]] == [
        ("shake", "g", 20, 1),
        ("heat", None, 1, 0),
    ]
    assert {own["name"]: own["role"] for own in found["columns"]}["text"] == "ignored"

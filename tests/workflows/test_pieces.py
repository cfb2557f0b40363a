"""Files that count as large, against the same files read whole."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import soundfile
from helpers import assert_same_rows, running, seasons, timed

import patchloom
from patchloom.reading import pieces
from patchloom.reading.formats.text import delimited


@pytest.fixture
def shrink(monkeypatch):
    def limits():
        monkeypatch.setattr(pieces, "LARGE_BYTES", 40_000)
        monkeypatch.setattr(pieces, "PIECE_BYTES", 15_000)
        monkeypatch.setattr(pieces, "training_bytes", lambda: 40_000)

    return limits


def write(table, path):
    gapped = timed(table).drop(range(2500, 2600))
    if path.suffix == ".wav":
        soundfile.write(path, table.to_numpy(), 100, "DOUBLE")
    elif path.suffix == ".edf":
        import edfio

        edfio.Edf([edfio.EdfSignal(column.to_numpy(), 100, label=name) for name, column in table.items()]).write(path)
    elif path.suffix == ".npy":
        np.save(path, table.to_numpy().T)
    else:
        gapped.to_parquet(path, index=False) if path.suffix == ".parquet" else gapped.to_csv(path, index=False)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "npy", "wav", "edf"])
def test_pieces_give_what_the_whole_file_gives(cli, detector_folder, shrink, tmp_path, suffix):
    table = running(6000, 1)
    table.loc[1000:4000, "flow"] += 3
    write(table, path := tmp_path / f"a.{suffix}")

    def answers():
        cli("predict", detector_folder, path, "--per", "step", "--out", tmp_path / "rows.parquet")
        found = json.loads(cli("inspect", path, "--json")[1])
        channels = pd.DataFrame(found["channels"]).drop(columns="periods").assign(seconds=found["seconds"] or 0)
        status, output, errors = cli("predict", detector_folder, path)
        assert status == 0, errors
        events = pd.read_csv(io.StringIO(output))
        return pd.read_parquet(tmp_path / "rows.parquet"), channels, events

    whole = answers()
    shrink()
    assert pieces.is_large(path)
    for got, expected in zip(answers(), whole, strict=True):
        assert_same_rows(got, expected)


@pytest.mark.parametrize("dropped", [[], ["date"]])
def test_a_forecast_needs_only_the_end(cli, forecaster, shrink, tmp_path, monkeypatch, dropped):
    forecaster.save(tmp_path / "model")
    seasons(4000).drop(columns=dropped).to_csv(path := tmp_path / "a.csv", index=False)
    whole = cli("predict", tmp_path / "model", path)[1]
    shrink()
    monkeypatch.setattr(pieces, "PIECE_BYTES", 35_000)
    assert cli("predict", tmp_path / "model", path)[1] == whole


def test_fit_takes_stretches_of_a_large_file_and_misses_no_class(cli, shrink, tmp_path):
    table = timed(running(12_000)).assign(state=np.where(np.arange(12_000) // 2000 % 2, "high", "low"))
    table.loc[table["state"] == "high", "flow"] += 4
    table.loc[700:760, "state"] = "rare"
    table.to_csv(path := tmp_path / "a.csv", index=False)
    shrink()
    status, _, errors = cli(
        "fit", "classify", path, "--label", "state", "--window", 32, "--steps", 60, "--out", tmp_path / "model"
    )
    model = patchloom.load(tmp_path / "model")
    assert (status, "too large to hold whole" in errors, model.classes_.tolist()) == (0, True, ["high", "low", "rare"])
    rows = model.annotate(path)
    assert len(rows) == (12_000 - 32) // 16 + 1
    assert (rows["label"] == table["state"].to_numpy()[16::16][: len(rows)]).mean() > 0.85


@pytest.mark.parametrize("late", ["", "words", "header"])
def test_a_long_file_parsed_in_parts_is_the_same(tmp_path, monkeypatch, late):
    table = timed(running(3000)).assign(gear=np.arange(3000) % 7)
    table.loc[2000, ["flow", "pressure (bar)"]] = np.nan, -999
    lines = table.to_csv(index=False).splitlines(keepends=True)
    lines.insert(2500, {"": "", "words": "battery low\n", "header": lines[0]}[late])
    (path := tmp_path / "a.csv").write_text("".join(lines))
    monkeypatch.setattr(delimited, "_PART_BYTES", 20_000)
    monkeypatch.setattr(delimited, "_HEAD_BYTES", 1000)
    expected = table.set_index("time").replace(-999, np.nan)
    assert_same_rows(patchloom.read(path).to_pandas().reset_index(), expected.reset_index())

"""Lengths, clocks, windows and splits."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchloom import Dataset, InputError, Recording, patchify, read
from patchloom.data.grid import on_grid
from patchloom.data.lengths import to_samples
from patchloom.data.windows import Corpus
from patchloom.scoring.splits import folds, hold_out
from patchloom.training.augment import Augmentation, draw


def corpus(data, longest_gap=100):
    return Corpus([on_grid(recording, recording.rate, longest_gap) for recording in data.recordings])


def spans(*rows):
    return pd.DataFrame(rows, columns=["start", "end", "label"])


@pytest.mark.parametrize(
    ("length", "rate", "samples"),
    [
        (256, None, 256),
        ("256", None, 256),
        ("10ms", 25_600, 256),
        ("2.56s", 50, 128),
        ("4d", 1 / 3600, 96),
        ("2 Hours", 1, 7200),
    ],
)
def test_lengths(length, rate, samples):
    assert to_samples("window", length, rate) == samples


def test_revolutions():
    assert to_samples("patch", "1rev", 25_600, 1500) == 1024
    assert len(patchify(np.zeros(25_600), to_samples("patch", "0.25rev", 25_600, 1500))) == 100


@pytest.mark.parametrize(
    ("length", "rate", "cause"),
    [
        ("1s", None, "rate"),
        ("1rev", 50, "rpm"),
        (0, 50, "whole"),
        (2.56, 50, "2.5s"),
        ("1ms", 50, "0.05 samples"),
        ("5m", 1, "min"),
    ],
)
def test_bad_lengths(length, rate, cause):
    with pytest.raises(InputError, match=cause):
        to_samples("window", length, rate)


@given(st.integers(1, 20), st.integers(1, 20), st.integers(0, 30), st.integers(0, 50))
def test_windows_are_the_slices_of_a_segment(length, hop, start, extra):
    x = np.arange(200.0).reshape(2, 100)
    data = Dataset([x], [spans((start, start + length + extra, "a"))])
    expected = [x[:, first : first + length] for first in range(start, start + extra + 1, hop)]
    np.testing.assert_array_equal(corpus(data).windows(data.segments, length, hop).take(), expected)


def test_short_segments_are_centred_and_never_see_another_recording():
    data = Dataset(
        [np.arange(20.0), np.arange(3.0)], [pd.DataFrame({"at": [10, 19], "label": "a"}), spans((0, 3, "b"))]
    )
    windows = corpus(data).windows(data.segments, 6, 3).take()[:, 0]
    nan = np.nan
    np.testing.assert_array_equal(
        windows, [[7, 8, 9, 10, 11, 12], [16, 17, 18, 19, nan, nan], [nan, nan, nan, 0, 1, 2]]
    )


def test_memory_does_not_grow_with_the_overlap():
    data = Dataset([np.zeros((4, 100_000))], ["a"])
    laid_out = corpus(data)
    tracemalloc.start()
    windows = laid_out.windows(data.segments, 2048, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert windows.samples is laid_out.samples
    assert peak < len(windows) * 2048 * 4 * 8 / 500


def test_no_window_spans_a_gap_unmasked_however_long(caplog):
    times = np.concatenate([np.arange(20), 23 + np.arange(20), 1e9 + np.arange(20)])
    data = Dataset([Recording.from_arrays({"clock": (times, times)})], ["a"])
    windows = corpus(data, 8).windows(data.segments, 8, 1).take()[:, 0]
    lag = windows - np.arange(8)  # the same all along a window, if its samples are truly evenly spaced
    assert all(len(set(row[~np.isnan(row)])) <= 1 for row in lag)
    assert set(windows[~np.isnan(windows)]) == set(times)
    assert "2 gaps" in caplog.text


def test_resampling_filters_what_would_alias():
    time = np.arange(4000) / 400
    recording = Recording.from_arrays({"x": (1e6 + np.sin(2 * np.pi * 3 * time) + np.sin(2 * np.pi * 95 * time), 400)})
    resampled = on_grid(recording, 100, 10).values[0]
    np.testing.assert_allclose(resampled[30:-30] - 1e6, np.sin(2 * np.pi * 3 * time[::4])[30:-30], atol=0.02)


def test_streams_of_different_clocks_are_aligned():
    slow = np.arange(2, 8, 0.1)
    recording = Recording.from_arrays({"fast": (np.arange(500) / 50, 50), "slow": (slow, slow)})
    fast, resampled = on_grid(recording, 50, 10).values
    assert np.isnan(resampled[:100]).all()
    np.testing.assert_allclose(resampled[150:350], fast[150:350], atol=0.01)


def test_timestamps_with_too_few_digits_or_jitter_make_no_gaps():
    exact = np.arange(3000) / 300
    for times in (exact.round(3), exact + np.random.default_rng(0).uniform(-0.2, 0.2, 3000) / 300):
        recording = read(pd.DataFrame({"time": times, "x": exact}))
        assert recording.rate == pytest.approx(300, rel=1e-3)
        np.testing.assert_array_equal(on_grid(recording, 300, 10).values[0], exact)


@given(st.integers(0, 10_000), st.sampled_from(["group", "recording", "time"]), st.integers(2, 4))
def test_no_sample_is_on_both_sides_of_a_split(seed, by, count):
    random = np.random.default_rng(seed)
    recordings = 1 if by == "time" else 6
    labels = []
    for _ in range(recordings):
        edges = np.sort(random.choice(1000, 12, replace=False))
        labels.append(pd.DataFrame({"start": edges[:-1], "end": edges[1:], "label": np.arange(11) % 2}))
    signals = list(np.arange(recordings * 1000.0).reshape(recordings, 1, 1000))  # each sample is its own number
    data = Dataset(signals, labels, np.arange(6) % 4 if by == "group" else None)
    laid_out, splits = corpus(data), folds(data, count, 16, None, stratify=True)
    assert (
        sum((split.test["end"] - split.test["start"]).sum() for split in splits)
        == (data.segments.end - data.segments.start).sum()
    )
    for split in splits:
        train, test = (laid_out.windows(part, 16, 1) for part in (split.train, split.test))
        moved = draw(train, np.arange(len(train)), np.zeros(1), np.ones(1), Augmentation(1, 0.3, 0.3), random)
        trained_on = {*train.take().flat, *np.floor(moved).flat, *np.ceil(moved).flat}
        assert split.by == by
        assert not trained_on & set(test.take().flat)
        assert by != "group" or not set(split.train["group"]) & set(split.test["group"])


def test_one_recording_for_each_class_is_split_by_time():
    split = hold_out(Dataset(list(np.zeros((3, 1, 1000))), ["a", "b", "c"]), 4, 50, None, stratify=True)
    assert split.test[["start", "end"]].to_numpy().tolist() == [[750, 1000]] * 3
    assert split.train[["start", "end"]].to_numpy().tolist() == [[0, 700]] * 3


def test_bounds_as_samples_durations_and_timestamps():
    table = pd.DataFrame({"x": np.arange(100.0)}, pd.date_range("2024-05-01", periods=100, freq="100ms"))
    labels = spans((10, 20, "a"), ("1s", "2s", "a"), ("2024-05-01 00:00:01", "2024-05-01 00:00:02", "a"))
    assert Dataset([table], [labels]).segments[["start", "end"]].to_numpy().tolist() == [[10, 20]] * 3
    for bounds, cause in [((90, 200), "90 to 200"), ((1.5, 3), "1.5s"), ((5, 5), "5 to 5"), (("soon", 3), "soon")]:
        with pytest.raises(InputError, match=cause):
            Dataset([table], [spans((*bounds, "a"))])


def test_a_transposed_array_is_refused_by_the_channel_limit():
    with pytest.raises(InputError, match=r"20,000 channels.*16,384.*transpose"):
        Recording.from_array(np.zeros((20_000, 3)))

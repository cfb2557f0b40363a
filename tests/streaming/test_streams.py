"""`model.stream()` against the batch calls."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_rows, running, seasons, streamed, timed
from hypothesis import given, settings
from hypothesis import strategies as st

from patchloom import AnomalyDetector, Classifier, InputError, Regressor

KINDS = ["detector", "overlapping", "classifier", "causal classifier", "causal regressor"]
SIZES = st.lists(st.integers(1, 700), min_size=1, max_size=5).filter(lambda sizes: sum(sizes) > 30 * len(sizes))


def changing(rows=3000, seed=1):
    table = running(rows, seed)
    table["flow"] += 3 * (np.arange(rows) // 500 % 2)
    return table


@pytest.fixture(scope="module")
def models(detector):
    table, high = changing(), np.arange(3000) // 500 % 2
    drifting = running(3000).assign(flow=lambda own: own["flow"] + np.arange(3000) / 500)
    return {
        "detector": detector,
        "overlapping": AnomalyDetector(patch=12, stride=5, mix_channels=True, rate=100, steps=10).fit(drifting),
        "classifier": Classifier(64, hop=24, rate=100, steps=40).fit(table, np.array(["low", "high"])[high]),
        "causal classifier": Classifier(64, causal=True, rate=100, steps=60).fit(table, high),
        "causal regressor": Regressor(
            60, hop=10, patch=12, stride=5, causal=True, mix_channels=False, rate=100, steps=40
        ).fit(table, 1.5 * high),
    }


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=8)
@given(sizes=SIZES, form=st.sampled_from(["array", "holes", "gaps", "faster", "slower"]))
def test_a_stream_gives_the_rows_of_the_batch_call(models, kind, sizes, form):
    model, table = models[kind], changing(4000)
    assert len(table) > 7 * (model.history_ or 0)
    if form != "array":
        table.iloc[700:730], table.iloc[1500:1510, 1] = np.nan, np.nan
    data = timed(table, {"faster": 250, "slower": 40}.get(form, 100))
    data = table.to_numpy().T if form in ("array", "holes") else data.drop([*range(300, 304), *range(1800, 3300)])
    assert_same_rows(streamed(model.stream(), data, sizes), model.annotate(data))


@pytest.mark.parametrize("kind", KINDS)
def test_one_sample_at_a_time(models, kind):
    X = changing(900).to_numpy().T
    live = models[kind].stream()
    rows = [*map(live.push, X.T), live.flush()]
    assert_same_rows(pd.concat(rows, ignore_index=True), models[kind].annotate(X))


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=5)
@given(moment=st.integers(400, 1400), value=st.sampled_from([1e38, np.nan, 30.0]))
def test_a_future_sample_changes_nothing_before_it(models, kind, moment, value):
    X = changing(1500).to_numpy().T
    changed = X.copy()
    changed[:, moment] = value
    before, after = (models[kind].annotate(each) for each in (X, changed))
    sent = models[kind].stream().push(X[:, :moment])
    assert len(sent) == (before["end"] * 100 < moment + 0.5).sum()
    assert_same_rows(after[: len(sent)], sent)
    assert not after.equals(before)


def test_causal_window_models_learn(models):
    table = changing(seed=7)
    rows = models["causal classifier"].annotate(table).query("end % 5 > 0.7")
    assert (rows["label"] == rows["end"] // 5 % 2).mean() > 0.95
    rows = models["causal regressor"].annotate(table).query("end % 5 > 0.7")
    assert (rows["value"] - 1.5 * (rows["end"] // 5 % 2)).abs().mean() < 0.3


@settings(max_examples=5)
@given(sizes=SIZES)
def test_a_streamed_forecast_is_the_forecast_from_that_moment(forecaster, sizes):
    table = seasons(800, seed=3)
    rows = streamed(forecaster.stream(hop=50), table, sizes)
    assert rows["origin"].nunique() == (800 - forecaster.context_) // 50 + 1
    for origin, own in rows.groupby("origin"):
        expected = forecaster.predict(table[table["date"] <= origin])
        assert_same_rows(own[list(expected)].reset_index(drop=True), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_many_streams_as_a_batch(models, kind):
    X = np.stack([changing(1200, seed).to_numpy().T for seed in range(4)])
    X[1, :, 300:500] = np.nan
    rows = streamed(models[kind].stream(4), X, [130, 7])
    for index, own in rows.groupby("stream"):
        assert_same_rows(own.drop(columns="stream").reset_index(drop=True), models[kind].annotate(X[index]))
    assert index == 3


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=4)
@given(stop=st.integers(1, 1900), rate=st.sampled_from([100, 250]))
def test_a_saved_state_goes_on_as_an_unbroken_run(models, kind, tmp_path_factory, stop, rate):
    model, path = models[kind], tmp_path_factory.mktemp("state") / "state"
    table = timed(changing(2000), rate).drop(range(600, 650))
    first = streamed(live := model.stream(), table[:stop], flush=False)
    live.save(path)
    rest = streamed(model.stream(state=path), table[stop:])
    assert_same_rows(pd.concat([first, rest] if len(first) else [rest], ignore_index=True), model.annotate(table))


def test_a_damaged_or_foreign_state_is_refused(models, tmp_path):
    live, path = models["detector"].stream(), tmp_path / "state"
    live.push(running(100))
    live.save(path)
    with pytest.raises(InputError, match="another model"):
        models["classifier"].stream(state=path)
    content = path.read_bytes()
    for damaged in content[:200], content[:-1] + bytes([content[-1] ^ 1]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="state"):
            models["detector"].stream(state=path)


def test_a_short_gap_is_masked_and_a_long_one_is_a_reset(detector):
    table = timed(running(9000, 1))
    live = detector.stream()
    rows = streamed(live, table.drop([*range(1000, 1020), *range(2000, 7000)]))
    seconds = (rows["start"] - table["time"][0]).dt.total_seconds()
    assert (rows["alarm"].any(), live.counts["gaps"]) == (False, 2)
    assert not rows["warming_up"][seconds.between(2, 19)].any()
    assert rows["present"][seconds.between(9.8, 10.2)].min() < 1
    assert rows["warming_up"][seconds.between(70, 71)].all()
    assert not rows["warming_up"][seconds > 72].any()
    empty = rows[rows["present"] == 0]
    assert len(empty) and empty[["score", "alarm", "channel"]].isna().all(axis=None)


def test_late_and_repeated_rows_and_a_wild_timestamp(detector):
    table = timed(running(2000, 1))
    wild = table[1200:1201].assign(time=pd.Timestamp("2099-01-01"))
    parts = [table[:500], table[520:540], table[500:520], table[540:900], table[890:1200], wild, table[1200:]]
    live = detector.stream()
    assert_same_rows(streamed(live, pd.concat([*parts, table[5:8]]), [13]), detector.annotate(table))
    assert (live.counts["late"], live.counts["wild"]) == (13, 1)


def test_a_row_past_the_allowance_is_dropped_and_changes_nothing(detector):
    table, live = timed(running(2000, 1)), detector.stream()
    rows = streamed(live, pd.concat([table[:500], table[501:800], table[500:501], table[800:]]), [10])
    assert_same_rows(rows, detector.annotate(table.drop(500)))
    assert live.counts["late"] == 1


def test_a_spike_alarms_and_is_then_forgotten(detector):
    table = running(4000, 1)
    clean = detector.annotate(table)
    table.loc[1000, "flow"] = 1e38
    rows = streamed(detector.stream(), table)
    assert rows.loc[1000 // detector.stride_, ["alarm", "channel"]].tolist() == [True, "flow"]
    assert np.isfinite(rows["score"]).all()
    assert not rows["alarm"][rows["start"] > 15].any()
    assert_same_rows(rows[150:].reset_index(drop=True), clean[150:])


def test_the_state_stays_one_size_and_is_right_from_sample_two_to_the_forty(detector):
    X, live, late = running(40_000, 1).to_numpy().T, detector.stream(), detector.stream()
    live.push(X[:, :4000])
    state = live.state()
    late.restore(state | {"steps/place": state["steps/place"] + [2**40, 2**40, 2**40 // detector.stride_]}, "state")
    late.push(X[:, 4000:6000]), live.push(X[:, 4000:6000])  # until keys from before the jump are out of sight
    rows, expected = streamed(late, X[:, 6000:], [1000]), streamed(live, X[:, 6000:], [1000])
    np.testing.assert_allclose(rows["score"], expected["score"], atol=0.01)
    np.testing.assert_allclose(rows["start"] - 2**40 / 100, expected["start"], rtol=0, atol=1e-5)
    assert {name: array.shape for name, array in live.state().items()} == {
        name: array.shape for name, array in state.items()
    }


def test_chunks_by_name_in_other_units(detector):
    table, live = running(1000, 1), detector.stream()
    columns = {"pressure (kPa)": table["pressure (bar)"] * 100, "Flow": table["flow"], "shake (g)": table["shake (g)"]}
    times = np.arange(1000) / 100
    rows = [
        live.push({name: (values[part].to_numpy(), times[part]) for name, values in columns.items()})
        for part in (slice(400), slice(400, None))
    ]
    assert_same_rows(pd.concat(rows, ignore_index=True), detector.annotate(table))


def test_a_bad_chunk_is_refused_and_leaves_the_state_alone(detector):
    table, live = running(1000, 1), detector.stream()
    first = live.push(table[:500])
    for chunk, cause in [(np.zeros((10, 3)), r"\(channels, time\)"), (table[["flow"]], "no column"), ("a", "number")]:
        with pytest.raises(InputError, match=cause):
            live.push(chunk)
    assert_same_rows(pd.concat([first, live.push(table[500:])], ignore_index=True), detector.annotate(table))


def test_flush_answers_for_a_stream_shorter_than_a_window(models):
    X, live = changing(40).to_numpy().T, models["classifier"].stream()
    assert live.push(X).empty
    assert_same_rows(live.flush(), models["classifier"].annotate(X))
    assert live.flush().empty

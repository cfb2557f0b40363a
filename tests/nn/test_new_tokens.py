"""Value, adaptive and weight tokens."""

import numpy as np
import pytest
import torch
from helpers import assert_same_rows, seasons, streamed, waves
from hypothesis import given
from hypothesis import strategies as st

import patchloom
from patchloom import AdaptiveConfig, Classifier, Forecaster, InputError, ValuesConfig, nn


@given(st.integers(2, 4096), st.floats(-50, 50))
def test_a_value_comes_back_as_its_nearest_level(vocabulary, value):
    tokenizer = nn.ValueTokenizer(1, 4, vocabulary=vocabulary)
    levels = np.sinh(np.linspace(-np.arcsinh(50), np.arcsinh(50), vocabulary))
    np.testing.assert_allclose(tokenizer.decode(torch.arange(vocabulary)), levels, rtol=1e-4, atol=1e-5)
    assert torch.equal(tokenizer.encode(torch.tensor(levels)), torch.arange(vocabulary))
    distances = np.abs(np.arcsinh(levels) - np.arcsinh(value))
    assert distances[tokenizer.encode(torch.tensor(value, dtype=torch.float64))] <= distances.min() + 1e-9


@given(st.integers(1, 200), st.integers(2, 20), st.floats(0.1, 1), st.integers(0, 99))
def test_boundaries_share_the_activity_evenly_within_the_budget(length, patch, even, seed):
    x = np.random.default_rng(seed).standard_normal(length) * np.linspace(0, 2, length) ** 3
    tokenizer = nn.AdaptiveTokenizer(nn.LinearTokenizer(patch, 4), patch, 4, even=even)
    count, change = -(-length // patch), np.abs(np.diff(x, prepend=x[0]))
    busy = change / (change.mean() or 1) + 1e-3
    total = np.append(0, np.cumsum((1 - even) * busy / busy.sum() + even / length))
    expected = np.interp(np.arange(count + 1) / count, total, np.arange(length + 1))
    np.testing.assert_allclose(tokenizer.boundaries(torch.tensor(x)[None, None])[0, 0], expected, atol=0.02)
    assert tokenizer(torch.tensor(x).float()[None, None]).values.shape == (1, 1, count, 4)


def test_even_boundaries_are_fixed_patches():
    x, inner = torch.randn(2, 3, 64), nn.LinearTokenizer(16, 8)
    torch.testing.assert_close(nn.AdaptiveTokenizer(inner, 16, 8, even=1)(x).values, inner(x).values, atol=1e-3, rtol=0)


def test_learned_boundaries_can_be_trained_away_from_the_rule():
    torch.manual_seed(0)
    tokenizer = nn.AdaptiveTokenizer(nn.LinearTokenizer(4, 8), 4, 8, learned=True)
    x = torch.cat([torch.randn(16, 1, 32), 0.1 * torch.randn(16, 1, 32)], -1)
    optimiser = torch.optim.Adam(tokenizer.scorer.parameters(), 0.05)
    assert tokenizer.boundaries(x)[..., 8].mean() < 26
    for _ in range(40):
        optimiser.zero_grad()
        (tokenizer(x).time[..., 7] - 40).square().mean().backward()
        optimiser.step()
    assert abs(tokenizer.boundaries(x)[..., 8].mean() - 40) < 2


@pytest.mark.parametrize("tokenizer", [ValuesConfig(64), "adaptive", AdaptiveConfig(learned=True, even=0.7)], ids=str)
def test_estimators_learn_with_them_through_holes_and_reopen(tokenizer, tmp_path):
    (X, y), (new, truth) = waves(), waves(seed=1)
    X[::3, 0, 10:30], X[1, 1], new[0, 0, 5:9] = np.nan, 2.0, np.nan
    model = Classifier(tokenizer=tokenizer, members="transformer", steps=80).fit(X, y)
    assert model.score(new, truth) > 0.95
    np.testing.assert_allclose(model.predict_proba(new[1:2]), model.predict_proba(new)[1:2], atol=1e-4)
    model.save(tmp_path / "classifier")
    np.testing.assert_array_equal(patchloom.load(tmp_path / "classifier").predict_proba(new), model.predict_proba(new))

    table = seasons(700)
    forecaster = Forecaster(12, tokenizer=tokenizer, members="transformer", steps=150).fit(table[:600])
    assert forecaster.backtest(table)["mse"] < 0.1
    assert patchloom.export(forecaster, tmp_path / "forecaster.onnx") < 1e-3


def test_values_stream_and_adaptive_patches_say_why_they_cannot():
    X, y = waves()
    model, signal = Classifier(tokenizer="values", causal=True, steps=10).fit(X, y), np.hstack(X[:6])
    assert_same_rows(streamed(model.stream(), signal), model.annotate(signal))
    with pytest.raises(InputError, match="causal model cannot"):
        Classifier(tokenizer="adaptive", causal=True).fit(X, y)
    with pytest.raises(InputError, match="do not overlap"):
        Classifier(tokenizer="learned", patch=8, stride=4).fit(X, y)


@given(st.integers(1, 40), st.sampled_from([(), (3,), (2, 2)]))
def test_weights_come_back_bit_for_bit(chunk, batch):
    network = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 3), torch.nn.LayerNorm(5), torch.nn.Linear(7, 4, bias=False))
    network.gain = torch.nn.Parameter(torch.tensor(2.0))
    weights = {name: torch.randn(batch + own.shape) for name, own in network.named_parameters()}
    tokenizer = nn.WeightTokenizer(network, chunk, 8)
    rebuilt = tokenizer.join(tokenizer.cut(weights))
    assert list(rebuilt) == list(weights)
    assert all(torch.equal(rebuilt[name], weights[name]) for name in weights)
    assert len(tokenizer.places.unique(dim=0)) == len(tokenizer.places)


def test_a_weight_token_is_the_part_of_a_unit_that_its_place_names():
    network = torch.nn.Sequential(torch.nn.Linear(6, 3), torch.nn.Linear(3, 2))
    tokenizer = nn.WeightTokenizer(network, 4, 8)
    for chunk, (layer, unit, offset) in zip(
        tokenizer.cut(network.state_dict()), tokenizer.places.tolist(), strict=True
    ):
        row = [*network[layer].weight[unit].tolist(), network[layer].bias[unit].item(), 0]
        assert chunk.tolist() == row[4 * offset : 4 * offset + 4]
    batch = {name: own[None] for name, own in network.state_dict().items()}
    torch.testing.assert_close(nn.WeightTransformer(network, 4)(batch), batch)
    with pytest.raises(InputError, match=r"expected 1.bias of shape \(1, 2\), got \(2,\)"):
        tokenizer.cut(batch | {"1.bias": torch.zeros(2)})

"""Features and trees against scipy, numpy and scikit-learn."""

import numpy as np
import pytest
import torch
from scipy import signal, stats

from patchloom.features import spectra
from patchloom.features.summary import SUMMARY, summarise
from patchloom.members.trees import BoostedTrees, _rounded


@pytest.mark.parametrize("length", [12, 30, 257])
def test_summaries_are_the_usual_statistics(length):
    x = np.random.default_rng(length).normal(1, 2, (3, 2, length)).cumsum(-1) / 10
    found = summarise(torch.from_numpy(x)).numpy()
    usual = {"std": x.std(-1), "min": x.min(-1), "max": x.max(-1), "last": x[..., -1]}
    usual |= {"roughness": np.abs(np.diff(x)).mean(-1), "kurtosis": stats.kurtosis(x, -1, fisher=False)}
    for name, expected in usual.items():
        np.testing.assert_allclose(found[..., SUMMARY.index(name)], expected, rtol=1e-3, atol=1e-5)
    half = x[0, 0, -round(length / 2) :]
    slope, mean = np.polyfit(np.linspace(-1, 1, len(half)), half, 1)
    np.testing.assert_allclose(found[0, 0, len(SUMMARY) + 2 :][:2], [mean, slope], rtol=1e-3, atol=1e-5)


def test_the_envelope_spectrum_is_that_of_the_hilbert_transform():
    x = np.random.default_rng(0).standard_normal(1024)
    x = signal.sosfiltfilt(signal.butter(8, (0.2, 0.7), "band", output="sos"), x) * signal.windows.tukey(1024)
    found, _ = spectra.order_spectra(torch.tensor(x).float()[None, None], torch.tensor([[0.01]]), 2)
    envelope = np.abs(signal.hilbert(x))
    expected = np.abs(np.fft.rfft((envelope - envelope.mean()) * np.hanning(1026)[1:-1], 2048))
    np.testing.assert_allclose(2 * found[0, 0, 1], expected, atol=1e-3 * expected.max())


@pytest.mark.parametrize("seed", range(5))
def test_an_order_stays_one_sharp_peak_while_the_speed_changes(seed):
    random = np.random.default_rng(seed)
    order, speed = random.uniform(2, 12), np.linspace(0.004, 0.004 * random.uniform(1.3, 1.6), 8192)
    x = torch.tensor(np.sin(2 * np.pi * order * speed.cumsum())).float()[None, None]
    found, bins = spectra.order_spectra(x, torch.tensor(speed)[None], 2)
    assert found[0, 0, 0].argmax().item() / bins.item() == pytest.approx(order, abs=0.02)
    assert found[0, 0, 0].max() > 0.9 * 8192 / 4  # the whole amplitude, under a Hann taper
    assert spectra.order_spectra(x, torch.tensor([[speed.mean()]]), 2)[0][0, 0, 0].max() < 0.5 * 8192 / 4


@pytest.mark.parametrize("outputs", [1, 2, 4])
def test_trees_answer_as_scikit_learn_does(outputs):
    x = torch.randn(260, 5, generator=torch.Generator().manual_seed(outputs))
    value = (x[:200, 0] * x[:200, 1] + x[:200, 2]).numpy()
    targets = value if outputs == 1 else value.argsort().argsort() * outputs // 200
    grown = (trees := BoostedTrees(outputs)).fit(x[:200], targets, np.ones(200), 0)
    found, rounded = trees(x[200:]), _rounded(x[200:]).numpy()
    if outputs == 1:
        np.testing.assert_allclose(found[:, 0], grown.predict(rounded), atol=1e-4)
    else:
        np.testing.assert_allclose(found.softmax(1), grown.predict_proba(rounded), atol=1e-4)

"""Simulated data, and running Python in a process of its own."""

import io
import json
import subprocess
import sys
import time
from itertools import cycle
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

ROOT = Path(__file__).parent.parent


def python(code, *arguments, **options):
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, **options)


def waves(count=60, length=64, channels=2, seed=0):
    """Simulated cases of two classes that differ in frequency."""
    random = np.random.default_rng(seed)
    y = np.array(["slow", "fast"] * (count // 2))
    phase = random.uniform(0, 7, (count, channels, 1))
    X = np.sin(np.where(y == "slow", 0.2, 0.9)[:, None, None] * np.arange(length) + phase)
    return X + 0.1 * random.standard_normal(X.shape), y


def seasons(rows=600, freq="h", seed=0):
    """A simulated table with periods of 24 and 12 rows."""
    angle, noise = np.arange(rows) * np.pi / 12, np.random.default_rng(seed).normal(0, 0.05, (2, rows))
    columns = {"load (kW)": 50 + 10 * (np.sin(angle) + noise[0]), "flow": np.cos(2 * angle) + noise[1]}
    return pd.DataFrame({"date": pd.date_range("2024-01-01", periods=rows, freq=freq), **columns})


def picture(height=40, width=60):
    """A simulated photo with detail at every scale."""
    y, x = np.mgrid[:height, :width]
    return np.stack([(x * x + 3 * y) // 9 % 256, (x * y) // 31 % 256, (x // 20 + y // 20) % 2 * 200], -1).astype(
        np.uint8
    )


def running(rows=6000, seed=0):
    """A simulated machine at 100 Hz: a wave with a harmonic, white noise on a level, and a steady pressure."""
    random, angle = np.random.default_rng(seed), np.arange(rows) * 0.3 + seed
    noise = random.standard_normal((3, rows))
    wave = np.sin(angle) + 0.4 * np.sin(3 * angle) + 0.1 * noise[0]
    return pd.DataFrame({"shake (g)": wave, "flow": 20 + noise[1], "pressure (bar)": 5 + 0.02 * noise[2]})


def timed(table, rate=100):
    return table.assign(
        time=pd.Timestamp("2024-03-20") + pd.to_timedelta(np.arange(len(table)) / rate, "s").round("us")
    )


def streamed(live, data, sizes=(97,), flush=True):
    """All the rows of a table or an array pushed in chunks whose sizes repeat."""
    length = len(data) if isinstance(data, pd.DataFrame) else data.shape[-1]
    parts, start = [], 0
    for size in cycle(sizes):
        part = slice(start, start := start + size)
        parts.append(live.push(data.iloc[part] if isinstance(data, pd.DataFrame) else data[..., part]))
        if start >= length:
            break
    parts += [live.flush()] if flush else []
    return pd.concat([rows for rows in parts if len(rows)] or parts[-1:], ignore_index=True)


def assert_same_rows(got, expected):
    """Up to float32 rounding, which depends on how many steps share a matrix product."""
    assert len(expected)
    pd.testing.assert_frame_equal(got, expected.reset_index(drop=True), rtol=2e-4, atol=2e-4, check_dtype=False)


def marked(count, seed=0):
    """Simulated photos of noise with a red or a blue block somewhere, and their labels."""
    random, y = np.random.default_rng(seed), np.array(["red", "blue"] * (count // 2))
    X = random.integers(90, 160, (count, 40, 60, 3), np.uint8)
    for image, label, (top, left) in zip(X, y, random.integers(12, size=(count, 2)), strict=True):
        image[top : top + 28, left : left + 44] = (230, 30, 30) if label == "red" else (30, 30, 230)
    return X, y


def frame(text):
    return pd.read_csv(io.StringIO(text))


def write_runs(folder, count=6):
    """A labelled file for each of several simulated machines."""
    folder.mkdir(exist_ok=True)
    for machine in range(count):
        X, y = waves(8, 256, seed=machine)
        table = pd.DataFrame(np.hstack(X).T, columns=["x (g)", "y (g)"])
        timed(table, 50).assign(label=y.repeat(256), group=machine).to_csv(folder / f"{machine}.csv", index=False)


def write_photos(folder, count=12):
    for number, (image, label) in enumerate(zip(*marked(count), strict=True)):
        (folder / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / label / f"{number}.png")


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.02)
    return result


def save_tiny_chronos(folder, width=32):
    """A Chronos-2 with random weights, written by its own library."""
    import torch
    from chronos.chronos2 import Chronos2CoreConfig, Chronos2Model

    torch.manual_seed(0)
    lengths = {"context_length": 256, "max_output_patches": 4, "quantiles": [step / 10 for step in range(1, 10)]}
    patches = dict.fromkeys(["input_patch_size", "input_patch_stride", "output_patch_size"], 8)
    settings = lengths | patches | {"use_arcsinh": True, "use_reg_token": True}
    sizes = {"d_model": width, "d_kv": width // 2, "num_heads": 2, "d_ff": 2 * width, "num_layers": 2}
    about = {"chronos_config": settings, "chronos_pipeline_class": "Chronos2Pipeline", "initializer_factor": 0.15}
    Chronos2Model(Chronos2CoreConfig(**sizes, **about)).save_pretrained(folder)


def torch_free(code, *arguments):
    """Python in a process that can import neither torch nor scikit-learn, as on an edge box."""
    barred = "import sys; sys.modules.update(dict.fromkeys(['torch', 'sklearn', 'onnx', 'openvino']))\n"
    return python(barred + code, *arguments)


def parsed(lines):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    rows = pd.DataFrame([json.loads(line, parse_constant=refuse) for line in lines])
    return rows.assign(**{name: pd.to_datetime(rows[name], format="ISO8601") for name in ("start", "end")})


def as_json(table, **options):
    return table.to_json(orient="records", date_format="iso", double_precision=15, **options).encode()

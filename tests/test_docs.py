"""Every example in the manual runs, on simulated files, with a few training steps and a tiny checkpoint."""

import concurrent.futures
import re
import runpy
import shlex
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import typer
from helpers import ROOT, marked, save_tiny_chronos, seasons, timed, waves, write_photos
from PIL import Image

import patchloom
from patchloom.cli import app
from patchloom.store import hub
from patchloom.training import loop

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_A_SERVER = re.compile(
    r"^torchrun|--mqtt|--dask|patchloom serve|\| patchloom"
)  # tested against real ones elsewhere


def blocks(page):
    return re.findall(r"(?ms)^```(python|sh)\n(.*?)^```", page.read_text())


def write_files(folder):
    X, y = waves(24, 400)
    run = timed(pd.DataFrame(np.hstack(X).T, columns=["acc.x (g)", "acc.y (g)"]))
    run.assign(fault=y.repeat(400), machine=run.index // 1600).to_csv("runs.csv", index=False)
    run.assign(engine=run.index // 1600, life=1599 - run.index % 1600).to_csv("engines.csv", index=False)
    for name in "monday", "normal", "pump":
        run[:3000].to_csv(f"{name}.csv", index=False)
    for name, machines in ("fleet", "ab"), ("new_pumps", "c"):
        pd.concat(run[:3000].assign(machine=each) for each in machines).to_csv(f"{name}.csv", index=False)
    for name in "healthy", "bursts":
        (folder / name).mkdir()
        for number, case in enumerate(X):
            pd.DataFrame({"acc": case[0]}).to_csv(f"{name}/{number:02}.csv", index=False)
    seasons(1200).to_csv("load.csv", index=False)
    shop = seasons(624).set_axis(["date", "sales", "promo"], axis=1)
    shop[:600].to_csv("shop.csv", index=False), shop[600:].drop(columns="sales").to_csv("plan.csv", index=False)
    pd.DataFrame({"time": [0, 7, 9], "parameter": list("aba"), "value": [1.5, 2, 3]}).to_csv("stay.csv", index=False)
    for name in "photos", "defects", "today", "archive", "more_photos":
        write_photos(folder / name, 24 if name in ("photos", "defects") else 2)
    (folder / "good_parts").mkdir()
    for number, image in enumerate(marked(24)[0][::2]):
        Image.fromarray(image).save(f"good_parts/{number}.png")
    for name in "pump.jpg", "new.jpg":
        Image.fromarray(marked(2)[0][0]).save(name)
    return run[:3000]


def names_for(page, run):
    """What a page's examples take for granted."""
    (X, y), table, random = waves(24), seasons(1200), np.random.default_rng(0)
    data = patchloom.read_dataset("runs.csv", "fault", "machine")
    names = {"patchloom": patchloom, "torch": torch, "concurrent": concurrent, "X": X, "X_new": X, "y": y, "data": data}
    names |= {"groups": np.arange(24) // 6, "table": table, "times": np.arange(9.0) ** 1.5, "values": random.random(9)}
    stores = pd.concat([table[:400].assign(store=name) for name in "ab"])
    names |= {"stores": stores, "df": stores.set_axis(["ds", "y", "x", "unique_id"], axis=1), "x": X[0]}
    names |= {"batch": table.iloc[:, 1:].to_numpy().T[None], "recordings": list(X), "labels": y}
    names |= {"normal": run, "other_normal": run, "chunk": run[:300], "chunks": np.tile(X[:1], (40, 1, 1))}
    if page in ("scores", "reference", "machines", "streams", "optimize"):
        names["model"] = patchloom.Classifier(64).fit(data)
        names["model"].save("faults")
    if page in ("images", "image-classifier", "optimize"):
        names |= dict(zip(("images", "y"), marked(24), strict=True)) | {"image": marked(2)[0][0]}
        names["model"] = patchloom.load("some/checkpoint")
    if page == "images":
        patchloom.ImageClassifier().fit("defects").save("inspector")
    if page == "irregular":
        names |= {"motion": X[0], "pulse": X[0, 0, :16], "intervals": random.random(9), "seconds": np.arange(24) / 9}
        names |= {"x": np.arange(24), "y": np.arange(24) % 2, "polarity": np.ones(24)}
        names["cases"] = [patchloom.Recording.from_arrays({"a": (case, 1), "b": (case[0, ::4], 0.25)}) for case in X]
    if page == "torch":
        names |= {"image": np.ones((1, 8, 8, 3)), "patch_size": 4, "W_proj": np.ones((48, 5)), "bias": np.ones(5)}
        names |= {
            "patch": 16,
            "x": torch.randn(2, 3, 64),
            "channels": 3,
            "count": 4,
            "images": torch.randn(1, 3, 32, 48),
        }
        names |= {"network": patchloom.nn.NextPatchTransformer(3, 16), "pieces": torch.randn(2, 1, 3, 32)}
    return names


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.stem)
def test_the_examples_run(page, cli, tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny_chronos(chronos := tmp_path / "chronos")
    monkeypatch.setattr(hub, "_cached", lambda name: chronos if "chronos" in name else tiny_checkpoint)
    monkeypatch.setattr(loop.Plan, "among", lambda plan, workers: replace(plan, steps=3))
    names = names_for(page.stem, write_files(tmp_path))
    for language, text in blocks(page):
        if language == "python":
            exec(text, names)
            continue
        for line in text.replace(" && ", "\n").splitlines():
            words = shlex.split(line, comments=True)
            arguments = words[words.index("patchloom") + 1 :] if "patchloom" in words else None
            if arguments and NEEDS_A_SERVER.search(line):
                command = typer.main.get_command(app)
                while hasattr(command, "commands"):
                    command = command.commands[arguments.pop(0)]
                command.make_context("patchloom", arguments)  # refuses an unknown or a lacking option
            elif arguments:
                status, _, errors = cli(*arguments)
                assert status == 0, (line, errors)


def test_the_tutorial_shows_what_its_commands_print(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(ROOT / "examples" / "fans.py")
    text = (ROOT / "docs" / "tutorial.md").read_text()
    assert (tmp_path / "fans.csv").read_text().startswith(re.search(r"(?s)```text\n(.*?)```", text)[1])
    for command, shown in (sessions := re.findall(r"(?s)```console\n\$ patchloom (.*?)\n(.*?)```", text)):
        status, output, errors = cli(*shlex.split(command))
        # Figures depend on the processor's rounding, and so does the label of the window that spans the change.
        words = [
            re.findall(r"[A-Za-z_]{2,}", re.sub(r".*,1.5,2.5,.*|NaN", "", each)) for each in (errors + output, shown)
        ]
        assert (status, words[0]) == (0, words[1])
    assert len(sessions) == 3


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], heading


def test_the_reference_names_all_that_is_public():
    text = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in patchloom.__all__ if f"`{name}`" not in text] == []

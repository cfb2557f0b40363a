"""`patchloom serve` as a process on 127.0.0.1, with a real Mosquitto and a real browser."""

import base64
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from urllib.parse import quote

import pandas as pd
import pytest
from conftest import unavailable
from helpers import as_json, assert_same_rows, parsed, picture, running, timed, wait_for
from PIL import Image

import patchloom
from patchloom.service import desk
from patchloom.service.board import Board
from patchloom.service.journal import Entry, Journal

TABLE = timed(running(1600, 1))
TOKEN = "a secret of some length"


class Server:
    def __init__(self, *arguments, **environment):
        command = [sys.executable, "-m", "patchloom", "serve", "--port", "0", *map(str, arguments)]
        self.child = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | environment)
        line = next(line for line in self.child.stderr if line.startswith(("serving", "error")))
        self.port = int(re.search(r"127.0.0.1:(\d+)", line)[1])
        threading.Thread(target=self.child.stderr.read, daemon=True).start()

    def ask(self, path, body=None, **headers):
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            headers = {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request("GET" if body is None else "POST", path, body, headers)
            answer = connection.getresponse()
            content = answer.read()
        return answer.status, json.loads(content) if "json" in answer.getheader("content-type") else content.decode()

    def push(self, key, body, **headers):
        status, rows = self.ask(f"/streams/{quote(key)}", body, **headers)
        assert status == 200, rows
        return rows


@pytest.fixture
def serve():
    started = []
    yield lambda *arguments, **more: started.append(Server(*arguments, **more)) or started[-1]
    for server in started:
        server.child.kill()
        server.child.wait()


@pytest.fixture(scope="module")
def server(detector_folder):
    yield (started := Server(detector_folder))
    started.child.kill()
    started.child.wait()


def chunks(table, size=100):
    return [table[first : first + size] for first in range(0, len(table), size)]


def frame(rows):
    return parsed(map(json.dumps, rows))


def test_every_payload_and_every_way_in_gives_the_same_rows(server, detector, serve, tmp_path):
    def csv(number, rows):
        return rows.to_csv(index=False, header=not number)

    def columns(number, rows):
        return json.dumps(rows.assign(time=rows["time"].astype(str)).to_dict("list"), indent=1)

    forms = {"list": lambda _, rows: as_json(rows), "lines": lambda _, rows: as_json(rows, lines=True)}
    patchloom.export(detector, tmp_path / "m.onnx")
    ways = [(server, name, form) for name, form in (forms | {"csv": csv, "columns": columns}).items()]

    def send(own, name, form):
        return [row for part in enumerate(chunks(TABLE)) for row in own.push(f"plant/{name}", form(*part))]

    with ThreadPoolExecutor(5) as pool:
        for rows in pool.map(lambda way: send(*way), [*ways, (serve(tmp_path / "m.onnx"), "a", csv)]):
            assert_same_rows(frame(rows), detector.annotate(TABLE))
    assert re.search(r'patchloom_stream_rows_total\{stream="plant/csv"\} 100', server.ask("/metrics")[1])
    assert {"/predict", "/streams/{key}", "/health", "/metrics"} < set(server.ask("/openapi.json")[1]["paths"])
    assert "POST /predict" in server.ask("/docs")[1]


BAD = [
    b"",
    b"hello",
    b"\xff\xfe\x00\x01" * 50,
    b'{"flow": 1, "time": ',
    b'{"other": 1}',
    b'{"other": 1, "time": "2024-03-20T00:00:05"}',
    b"[1, 2, 3]",
    b"a,b\n1,2\n3,4\n",
    b'{"shake (g)": "x", "flow": "y", "pressure (bar)": "z"}',
    b'{"shake (g)": [1, 2], "flow": [1], "pressure (bar)": [1, 2]}',
    b"[" * 100_000,
]


@pytest.mark.parametrize("form", ["timed", "untimed", "csv"])
def test_a_bad_request_is_refused_with_its_cause_and_harms_no_stream(server, detector, form):
    table, rows = TABLE[:600] if form == "timed" else TABLE[:600].drop(columns="time"), []
    for number, chunk in enumerate(chunks(table, 200)):
        good = chunk.to_csv(index=False).encode() if form == "csv" else as_json(chunk)
        for bad in [*BAD, good + b"\n1,2,3,4,5,6,7\n"]:
            status, answer = server.ask(f"/streams/bad-{form}", bad)
            assert (status, len(answer["detail"]) > 10) == (422, True), (number, bad[:40])
        rows += server.push(f"bad-{form}", good)
    expected = detector.annotate(table)
    assert_same_rows(
        frame(rows) if form == "timed" else pd.DataFrame(rows)[["end", "score"]],
        expected if form == "timed" else expected[["end", "score"]],
    )


def test_limits_are_refused_before_the_body_is_read(server):
    for path in "/predict", "/streams/a":
        assert server.ask(path, b"", Content_Length=str(2**30))[0] == 413
    assert server.ask("/streams/" + "a" * 300, b"{}")[0] == 422
    assert server.ask("/streams/a", (b"1,2,3\n" * 10_000 for _ in range(75)))[0] == 413


def test_streams_and_queues_have_limits(detector, monkeypatch):
    from patchloom.models.loading import job_of
    from patchloom.streaming import fleet

    monkeypatch.setattr(fleet, "MAX_STREAMS", 2), monkeypatch.setattr(desk, "MOST_WAITING", 3)
    own = desk.Desk(job_of(detector).open_fleet(None, None), Board(10, None, None), None, None, None)
    answers = [own.submit(key, as_json(TABLE[:100]), None) for key in "abc"]
    with pytest.raises(desk.Busy):
        own.submit("a", b"", None)
    own.stop(), own.run()
    assert ([len(json.loads(answer.result())) for answer in answers[:2]], own.batches) == ([6, 6], 1)
    assert "over the limit of 2 streams" in str(answers[2].exception())


def test_files_of_every_kind_of_model(server, serve, detector_folder, tiny_checkpoint, cli, tmp_path):
    TABLE.to_csv(file := tmp_path / "a.csv", index=False)
    expected = pd.read_csv(io.StringIO(cli("predict", detector_folder, file, "--per", "step")[1]))
    head = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="../b.parquet"\r\n\r\n'
    form = head + TABLE.to_parquet() + b"\r\n--edge--\r\n", {"Content_Type": "multipart/form-data; boundary=edge"}
    for body, headers in (file.read_bytes(), {}), (TABLE.to_parquet(), {}), form:
        rows = pd.DataFrame(server.ask("/predict?per=step", body, **headers)[1])
        assert_same_rows(rows[["score", "alarm"]], expected[["score", "alarm"]])
    assert rows["path"].unique().tolist() == ["../b.parquet"]
    refusals = {
        f"path,label\n{file},a\n{file},b\n": "is a manifest",
        "a,b\n1,2\n3,4\n": "the file",
        "": "holds no file",
    }
    for body, cause in refusals.items():
        status, answer = server.ask("/predict", body)
        assert (status, cause in answer["detail"], "upload" in answer["detail"]) == (422, True, False)
    assert "is not taken" in server.ask("/predict?name=a.hea", b"a 1 100")[1]["detail"]

    Image.fromarray(picture()).save(photo := io.BytesIO(), "PNG")
    photos = serve(tiny_checkpoint)
    assert (
        photos.ask("/predict", photo.getvalue())[1][0]["label"] == patchloom.load(tiny_checkpoint).predict(picture())[0]
    )
    assert [photos.ask(path, b"a,b")[0] for path in ("/predict", "/streams/a")] == [422, 422]


@pytest.mark.parametrize("form", ["timed", "named"])
def test_answered_rows_survive_kills(serve, detector_folder, detector, form, tmp_path):
    tables = {f"m{seed}": timed(running(2400, seed)) for seed in range(4)}
    tables = tables if form == "timed" else {key: table.drop(columns="time") for key, table in tables.items()}
    rows, sent = {key: [] for key in tables}, dict.fromkeys(tables, 0)

    def send(own, key):
        with suppress(OSError, HTTPException):
            for chunk in chunks(tables[key], 40)[sent[key] :]:
                headers = {"Idempotency_Key": str(sent[key])} if form == "named" else {}
                rows[key] += own.push(key, as_json(chunk), **headers)
                sent[key] += 1

    for stop, after in (signal.SIGKILL, 30), (signal.SIGTERM, 90), (signal.SIGKILL, 150), (signal.SIGTERM, 240):
        own = serve(detector_folder, "--state", tmp_path / "state")
        with ThreadPoolExecutor(4) as pool:
            senders = [pool.submit(send, own, key) for key in tables]
            wait_for(lambda after=after: sum(sent.values()) >= after)
            own.child.send_signal(stop)
            assert own.child.wait() == (0 if stop == signal.SIGTERM else -stop)
        [sender.result() for sender in senders]
    for key, table in tables.items():
        assert_same_rows(pd.DataFrame(rows[key])[["score", "level"]], detector.annotate(table)[["score", "level"]])
    again = {"Idempotency_Key": "59"} if form == "named" else {}
    own = serve(detector_folder, "--state", tmp_path / "state")
    assert own.push("m0", as_json(tables["m0"][-40:]), **again) == rows["m0"][-3:]
    assert [each["rows"] for each in own.ask("/streams")[1]["streams"]] == [150] * 4


def test_a_journal_ends_at_an_entry_that_was_cut_short(tmp_path):
    journal, entries = Journal(tmp_path / "state"), [Entry("a", "1", b"x"), Entry("é", "2", b"yz" * 40)]
    journal.add("old", entries), journal.add("new", entries)
    assert list(journal.entries("new")) == entries
    whole = journal.size
    for size in range(whole - 1, whole - 100, -7):
        os.truncate(journal.path, size)
        assert list(journal.entries("new")) == entries[:1]


def test_only_this_machine_or_the_token_gets_in(server, serve, detector_folder, cli, monkeypatch):
    assert [
        server.ask("/streams", **own)[0] for own in ({}, {"Host": "other.test"}, {"Origin": "http://other.test"})
    ] == [200, 403, 403]
    monkeypatch.delenv("PATCHLOOM_TOKEN", raising=False)
    from patchloom.service.access import token_for

    with pytest.raises(patchloom.InputError, match="set PATCHLOOM_TOKEN"):
        token_for("0.0.0.0")
    assert "cannot listen" in cli("serve", detector_folder, "--port", server.port)[2]
    guarded, basic = serve(detector_folder, PATCHLOOM_TOKEN=TOKEN), base64.b64encode(f"me:{TOKEN}".encode()).decode()
    assert [guarded.ask(path)[0] for path in ("/health", "/", "/metrics", "/openapi.json", "/streams")] == [200] + [
        401
    ] * 4
    tries = f"Bearer {TOKEN}", f"Basic {basic}", "Bearer é", f"Bearer {TOKEN}x"
    assert [guarded.ask("/streams/a", as_json(TABLE[:50]), Authorization=own)[0] for own in tries] == [
        200,
        200,
        401,
        401,
    ]


def test_rows_from_a_broker_are_shown_and_published(serve, broker, detector_folder, detector, tmp_path):
    with broker.listening("results") as heard:
        own = serve(
            detector_folder, "--mqtt", f"{broker.url}/plant/+", "--publish", "results", "--state", tmp_path / "s"
        )
        broker.publish("plant/a", map(as_json, chunks(TABLE)))
        wait_for(lambda: len(heard) == 100)
    assert_same_rows(parsed(heard).drop(columns="topic"), detector.annotate(TABLE))
    assert [(each["name"], each["rows"]) for each in own.ask("/streams")[1]["streams"]] == [("plant/a", 100)]


def test_the_page_updates_itself_and_keeps_names_as_text(serve, detector_folder, tmp_path):
    if (browser := shutil.which("chromium")) is None:
        unavailable("needs Chromium")
    own, name = serve(detector_folder), "<img src=x onerror=document.title='ran'>"
    own.push(name, as_json(TABLE[:800])), own.push("loud", as_json(TABLE[:800].assign(flow=40 + TABLE["flow"])))
    options = ["--headless", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    options += ["--no-sandbox"] * (os.geteuid() == 0) + ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    options += [f"--user-data-dir={tmp_path}", "--virtual-time-budget=3500", "--dump-dom"]
    page = subprocess.run(
        [browser, *options, f"http://127.0.0.1:{own.port}/"], capture_output=True, text=True, timeout=120
    ).stdout
    assert ("&lt;img src=x" in page, "<img" in page, "2 streams, 1 in alarm" in page) == (True, False, True)
    assert page.index("loud") < page.index("&lt;img")
    polls = re.search(r'requests_total\{route="/streams",status="200"\} (\d+)', own.ask("/metrics")[1])
    assert int(polls[1]) >= 3

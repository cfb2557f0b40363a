"""`patchloom stream` as a process, on pipes and on a real Mosquitto at 127.0.0.1."""

import json
import queue
import signal
import subprocess
import sys
import threading
import time
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from helpers import as_json, assert_same_rows, parsed, running, timed, wait_for
from hypothesis import given
from hypothesis import strategies as st

import patchloom
from patchloom.streaming.lines import LineReader

TABLE = timed(running(1600, 1))
LINES = TABLE.to_csv(index=False).encode().splitlines(keepends=True)


class Process:
    def __init__(self, *arguments):
        command = [sys.executable, "-m", "patchloom", "stream", *map(str, arguments)]
        self.child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    def follow(self):
        self.output, self.errors = queue.Queue(), queue.Queue()
        for pipe, lines in (self.child.stdout, self.output), (self.child.stderr, self.errors):
            threading.Thread(target=lambda pipe=pipe, lines=lines: list(map(lines.put, pipe)), daemon=True).start()
        return self

    def rows(self, count):
        return [self.output.get(timeout=60) for _ in range(count)]

    def wait_for(self, text):
        while text.encode() not in self.errors.get(timeout=60):
            pass


@pytest.fixture
def start(detector_folder):
    started = []
    yield lambda *arguments: started.append(Process(detector_folder, *arguments)) or started[-1]
    for process in started:
        process.child.kill()
        process.child.wait()


def messages(table):
    return [as_json(table[first : first + 50]) for first in range(0, len(table), 50)]


@pytest.mark.parametrize(
    "content",
    [
        b"".join(LINES),
        b"\xef\xbb\xbfRig 4 export\r\n\r\n"
        + TABLE.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n").encode(),
        as_json(TABLE, lines=True),
    ],
    ids=["csv", "european", "json"],
)
def test_standard_input_gives_the_rows_of_the_batch_call(piped, detector, content):
    status, output, errors = piped(content)
    assert (status, errors) == (0, "")
    assert_same_rows(parsed(output.splitlines()), detector.annotate(TABLE))


def test_bad_lines_are_skipped_and_noted_sparingly(piped, detector):
    bad = [b"1.0,2\n", LINES[0], b"\xff\x00garbage\n", b'1,"2\n', b"a,b,c,d\n"] * 40
    status, output, errors = piped(b"".join([*LINES[:500], *bad, *LINES[500:], LINES[-1][:9]]))
    assert_same_rows(parsed(output.splitlines()), detector.annotate(TABLE))
    # The 40 repeated headers are no fault.
    assert (status, "161 malformed" in errors, len(errors.splitlines()) < 6) == (0, True, True)


@given(
    st.lists(st.integers(0, 3000), max_size=30),
    st.sampled_from([b"".join(LINES[:40]), as_json(TABLE[:20], lines=True)]),
)
def test_bytes_may_be_cut_anywhere(cuts, content):
    reader, bounds = LineReader(lambda count: None), [0, *sorted(cuts), None]
    parts = [own.cells for low, high in pairwise(bounds) for own in reader.read(content[low:high], last=high is None)]
    (whole,) = LineReader(lambda count: None).read(content, last=True)
    assert_same_rows(pd.concat(parts, ignore_index=True), whole.cells)


def test_no_data_is_null(piped):
    rows = parsed(piped(b"".join(LINES[:500] + LINES[900:]))[1].splitlines())
    assert rows.loc[rows["present"] == 0, ["score", "alarm"]].isna().all(axis=1).tolist() == [True] * 24


def test_the_wrong_columns_are_refused(piped):
    status, output, errors = piped(b"a,b\n1,2\n3,4\n")
    assert (status, output, "no channel shake (g)" in errors) == (2, "", True)


def test_a_restart_with_a_state_gives_the_rows_of_an_unbroken_run(piped, start, detector, tmp_path):
    process = start("--state", tmp_path / "state").follow()
    process.child.stdin.write(b"".join(LINES[:810]))
    process.child.stdin.flush()
    rows = process.rows(50)
    process.child.send_signal(signal.SIGTERM)
    assert process.child.wait(60) == 130
    for again in [LINES[0], *LINES[700:1203]], [LINES[0], *LINES[1203:]]:  # with some rows sent twice
        rows += piped(b"".join(again), "--state", tmp_path / "state")[1].splitlines()
    assert_same_rows(parsed(rows), detector.annotate(TABLE))


def test_silence_is_reported(start):
    process = start("--silence", "0.3s").follow()
    report = json.loads(process.rows(1)[0])
    assert (report["event"], report["seconds"] >= 0.3, "alarm" in report) == ("silent", True, False)


def test_a_slow_reader_loses_nothing_and_a_closed_pipe_ends_quietly(start):
    child, block = start().child, running(16_000, 1).to_csv(index=False, header=False).encode()

    def write():
        try:
            while True:
                child.stdin.write(block)
        except BrokenPipeError:
            pass

    threading.Thread(target=write, daemon=True).start()
    lines = [child.stdout.readline()]
    time.sleep(1)  # both pipes fill up
    lines += [child.stdout.readline() for _ in range(4999)]
    assert [round(json.loads(line)["start"] * 100) for line in lines] == list(range(0, 80_000, 16))
    child.stdout.close()
    assert (child.wait(60), child.stderr.read()) == (0, b"")


def test_mqtt_through_a_broker_restart(broker, start, detector):
    process = start("--mqtt", f"{broker.url}/plant/+", "--silence", "1h").follow()
    process.wait_for("listening")
    broker.publish("plant/pump", messages(TABLE[:800]))
    broker.publish("plant/door", [b'{"open": true}'] * 3 + [b"\xff"])
    lines = process.rows(50)
    broker.stop()
    broker.start()
    process.wait_for("listening")
    broker.publish("plant/pump", messages(TABLE[750:]))  # QoS 1 may deliver twice
    broker.publish("plant/fan", [LINES[0], b"".join(LINES[1:])])
    rows = parsed(lines + process.rows(150))
    for topic in "plant/pump", "plant/fan":
        assert_same_rows(
            rows[rows["topic"] == topic].drop(columns="topic").reset_index(drop=True), detector.annotate(TABLE)
        )


def test_the_broker_keeps_messages_between_runs_with_a_state(broker, start, detector, tmp_path):
    arguments = "--mqtt", f"{broker.url}/pump", "--state", tmp_path / "state", "--silence", "1h"
    process = start(*arguments).follow()
    process.wait_for("listening")
    broker.publish("pump", messages(TABLE[:800]))
    lines = process.rows(50)
    process.child.send_signal(signal.SIGINT)
    assert process.child.wait(60) == 130
    broker.publish("pump", messages(TABLE[800:]))
    assert_same_rows(
        parsed(lines + start(*arguments).follow().rows(50)).drop(columns="topic"), detector.annotate(TABLE)
    )


def test_a_state_that_is_in_use_is_refused(piped, start, tmp_path):
    process = start("--state", tmp_path / "state", "--silence", "0.1s").follow()
    process.rows(1)
    status, _, errors = piped(b"".join(LINES), "--state", tmp_path / "state")
    assert (status, "in use" in errors) == (2, True)
    process.child.kill(), process.child.wait()
    assert piped(b"".join(LINES), "--state", tmp_path / "state")[0] == 0


@pytest.mark.parametrize("with_times", [True, False])
def test_a_kill_loses_no_message_and_changes_no_row(broker, start, detector, tmp_path, with_times):
    table = timed(running(4800, 1)).iloc[:, : 3 + with_times]
    table.loc[700:, "flow"] += 3
    arguments, lines = ("--mqtt", f"{broker.url}/pump", "--state", tmp_path / "state", "--silence", "1h"), {}
    expected = detector.annotate(table)
    for part, pause in (slice(800), 0), (slice(800, 2400), 1.5), (slice(2400, 2800), 0), (slice(2800, None), 0):
        process = start(*arguments).follow()
        process.wait_for("listening")
        broker.publish("pump", messages(table[part]))
        while len(lines) < len(table[: part.stop]) // 16:
            row = json.loads(process.rows(1)[0])
            assert lines.setdefault(row["start"], row) == pytest.approx(row, abs=1e-3)
        time.sleep(pause)
        process.child.kill(), process.child.wait()
    columns = ["score", "alarm", "present"]
    assert_same_rows(pd.DataFrame(lines.values())[columns], expected[columns])


def test_a_message_that_was_saved_but_not_acknowledged_counts_once(broker):
    from patchloom.streaming.mqtt import Subscription

    def taken(subscription, count):
        numbers = []
        wait_for(lambda: numbers.extend(subscription.take(0.05).get("t", b"").split()) or len(numbers) >= count)
        return list(map(int, numbers))

    first = Subscription(f"{broker.url}/t", "client")
    broker.publish("t", ["1", "2", "3"])
    assert taken(first, 3) == [1, 2, 3]
    session = first.session()
    broker.publish("t", ["3"])
    list(first.close())
    second = Subscription(f"{broker.url}/t", "client", session)
    broker.publish("t", ["5"])
    assert taken(second, 2) == [3, 5]
    list(second.close())


def test_another_topic_with_the_same_state_gets_each_sample_once(broker, start, detector, tmp_path):
    table, lines = TABLE.drop(columns="time"), []
    for topic, part in ("plant/pump", table[:800]), ("plant/+", table[800:]):
        process = start("--mqtt", f"{broker.url}/{topic}", "--state", tmp_path / "state", "--silence", "1h").follow()
        process.wait_for("listening")
        broker.publish("plant/pump", messages(part))
        lines += process.rows(50)
        process.child.send_signal(signal.SIGTERM), process.child.wait(60)
    assert_same_rows(pd.DataFrame(map(json.loads, lines))[["score"]], detector.annotate(table)[["score"]])


def test_the_queue_is_bounded_and_drops_are_reported(broker, caplog):
    from patchloom.streaming.mqtt import Subscription

    subscription = Subscription(f"{broker.url}/t", queue_bytes=2100)
    broker.publish("t", [f"{number:010}" for number in range(30)])
    deadline = time.monotonic() + 30
    while subscription.tally["dropped"] < 20 and time.monotonic() < deadline:
        time.sleep(0.02)
    assert [list(map(int, rest["t"].split())) for rest in subscription.close()] == [list(range(20, 30))]
    assert "messages were dropped" in caplog.text


def test_a_bad_url_or_login_is_refused_with_no_password_shown(cli, broker, detector_folder):
    def check(url, cause):
        status, output, errors = cli("stream", detector_folder, "--mqtt", url.replace("//", "//me:hunter2@", 1))
        assert (status, cause in errors, "hunter2" in output + errors) == (2, True, False), errors

    for url in broker.url, "mqtt://127.0.0.1:port/t", f"{broker.url.replace('mqtt', 'http')}/t", "mqtt:///t":
        check(url, "the MQTT URL must be")
    check(f"{broker.url}/a/#/b", "# comes last")
    broker.stop()
    check(f"{broker.url}/t", "cannot reach the broker")
    broker.start(anonymous="false")
    check(f"{broker.url}/t", "refused the connection")


def test_a_date_in_parts_streams_as_it_predicts(tmp_path):
    stamps = pd.date_range("2023-12-31", periods=600, freq="h")
    parts = {"Year": stamps.year, "Month": stamps.month, "Day": stamps.day, "Hour": stamps.hour}
    pd.DataFrame({**parts, "wind": np.sin(np.arange(600) / 3)}).to_csv(tmp_path / "a.csv", index=False)
    model = patchloom.AnomalyDetector(steps=5).fit(tmp_path / "a.csv")
    rows = model.stream().push(pd.read_csv(tmp_path / "a.csv"))
    assert len(rows) and rows["start"].iloc[0] == stamps[0]
    assert_same_rows(rows, model.annotate(tmp_path / "a.csv").head(len(rows)))


@pytest.mark.parametrize("form", ["csv", "json"])
def test_a_stream_for_each_machine_goes_on_from_its_state(piped, detector, form, tmp_path):
    tables = {name: timed(running(800, seed)) for seed, name in enumerate(["007", "7", "=b"])}
    mixed = pd.concat(table.assign(Machine=name) for name, table in tables.items()).sort_values("time", kind="stable")
    lines = []
    for half in mixed[:1001], mixed[1001:]:
        content = half.to_csv(index=False).encode() if form == "csv" else as_json(half, lines=True)
        lines += piped(content, "--group", "machine", "--state", tmp_path / "state")[1].splitlines()
    for name, table in tables.items():
        rows = (found := parsed(lines))[found["machine"] == name].drop(columns="machine").reset_index(drop=True)
        assert_same_rows(rows, detector.annotate(table))
    assert "with --group machine" in piped(b"", "--state", tmp_path / "state")[2]
    assert "no column pump" in piped(content, "--group", "pump")[2]


def test_a_fleets_rows_find_their_own_normal_and_a_new_machine_costs_only_itself(tmp_path):
    def machines(seed, names):
        tables = (timed(running(2400, seed) * (1 + 4 * at)).assign(pump=name) for at, name in enumerate(names))
        return pd.concat(tables).sort_values("time", kind="stable")

    (model := patchloom.AnomalyDetector(group="pump", steps=20).fit(machines(0, "ab"))).save(tmp_path / "m")
    command = [sys.executable, "-m", "patchloom", "stream", tmp_path / "m"]
    done = subprocess.run(command, input=machines(1, "abc").to_csv(index=False), capture_output=True, text=True)
    rows = parsed(done.stdout.splitlines()).sort_values("pump", kind="stable", ignore_index=True)
    assert_same_rows(rows[(expected := model.annotate(machines(1, "ab"))).columns], expected)
    assert (done.returncode, "pump c is new" in done.stderr) == (1, True)


def test_rows_are_published_to_the_broker(start, broker, detector, piped):
    with broker.listening("results/#") as heard:
        process = start("--mqtt", f"{broker.url}/plant/+", "--publish", "results/pumps").follow()
        process.wait_for("listening")
        broker.publish("plant/a", messages(TABLE))
        wait_for(lambda: len(heard) == 100)
    assert_same_rows(parsed(heard).drop(columns="topic"), detector.annotate(TABLE))
    assert [line.strip() for line in process.rows(100)] == heard
    assert "would come back as input" in piped(b"", "--mqtt", f"{broker.url}/#", "--publish", "results")[2]
    assert "give that too" in piped(b"", "--publish", "results")[2]

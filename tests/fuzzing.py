"""The parsers written here, as functions of bytes that may raise InputError and nothing else.

test_fuzzing.py feeds them seeded mutations. For a search guided by coverage, install atheris and run:

    python tests/fuzzing.py TARGET -max_total_time=300
"""

import json
import logging
import sys
import tempfile
import warnings
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path

MODELS = Path(__file__).parent / "models"
TABLES = [
    b"time,x (g),y\n0.0,1,2\n0.1,2,-9999\n0.2,3,NA\n0.3,1e3,4\n",
    b"Rig\nRate: 50 Hz\n\nDatum;Zeit;Druck\n;;bar\n01.02.2024;10:00:00;1,5\n13.02.2024;10:00:01;2,5\nTotal;;4\n",
    b'date,label,group,v\n2024-03-30T00:00+01:00,"a,b",1,"1,000.5"\n2024-03-31T00:00+01:00,c,2,(3)\n',
    b"ts\tsensor\tvalue\tunit\n1700000000\ta\t1\tg\n1700000001\ta\t2\tg\n1700000001\tb\toff\tm\n",
    b"#YY MM DD hh mm WSPD\n2020 01 01 00 00 1.5\n2020 01 01 01 00 2.5\n2020 01 01 02 00 3\n",
    b"Jan 2020,1\nFeb 2020,2\nMar 2020,3\n",
    b"LabVIEW Measurement\t\nDelta_X\t0.001\n***End_of_Header***\nX_Value\tV\tComment\n\t1\n\t2\tok\n",
    b"t,a\n00:00:01.5,1\n00:00:02.5,2\n23:59:59,3\n",
]


@cache
def folder():
    scratch = tempfile.TemporaryDirectory()
    Path(scratch.name, "a.csv").write_bytes(b"time,x\n" + b"".join(b"2024-01-01 00:00:%02d,1\n" % n for n in range(9)))
    return scratch


def written(name, content):
    (path := Path(folder().name, name)).write_bytes(content)
    return path


def table(content):
    from patchloom import read_dataset

    for recording in read_dataset(written("table.csv", content)).recordings:
        recording.to_pandas()


def manifest(content):
    table(b"path,label," + content)


def archive(content):
    from patchloom import read_dataset

    read_dataset(written("cases.ts", content))


@cache
def detector():
    import patchloom

    return patchloom.load(MODELS / "1-detector")


def stream(content):
    from patchloom.streaming.lines import LineReader

    reader, live, cut = LineReader(lambda count: None), detector().stream(), 2 * len(content) // 3
    for rows in chain(reader.read(content[:cut]), reader.read(content[cut:], last=True)):
        live.push(rows)
    live.flush()


def lengths(content):
    from patchloom import InputError
    from patchloom.data.lengths import to_samples
    from patchloom.data.units import conversion, split_unit
    from patchloom.detection.thresholds import Tolerance

    text = content.decode(errors="replace")
    conversion(split_unit(text)[1] or text, "g")
    with suppress(InputError):
        Tolerance.parse(text, 0.1)
    assert to_samples("patch", text, 100.0, 1500.0) >= 1


def settings(content):
    import patchloom

    for file in (MODELS / "2-forecaster-known").glob("*.safetensors"):
        written(file.name, file.read_bytes())
    patchloom.load(written("patchloom.json", content).parent)


def seeds(target):
    if target is settings:
        return [json.dumps(json.loads((MODELS / "2-forecaster-known" / "patchloom.json").read_text())).encode()]
    rows = [b"2024-01-01 00:00:00.%02d,%d,2.5,5\n" % (n, n % 3) for n in range(12)]
    return {
        table: TABLES,
        manifest: [b"start,end,rate,rpm\na.csv,x,0,4,1,60\na.csv,y,2s,2024-01-01 00:00:08,1,60\n", b"at\na.*,x,3\n"],
        archive: [b"#c\n@classLabel true a b\n@data\n1,2,?:3,4,5:a\n1,2:3,4:b\n"],
        stream: [
            b"time,shake (g),flow,pressure (bar)\n" + b"".join(rows),
            b'{"t": 1.5, "shake": 1, "flow": 2, "pressure": 3}\n{"t": [1.51, 1.52], "shake": [1, null], "flow": 2}\n',
        ],
        lengths: [b"2.56s", b"0.25rev", b"1e3 ms", b"1/day", b"0.01", "acc (m/s²)".encode()],
    }[target]


TARGETS = {target.__name__: target for target in (table, manifest, archive, stream, lengths, settings)}


def attempt(target, content):
    """Whether it was accepted."""
    from patchloom import InputError

    try:
        with warnings.catch_warnings(action="ignore"):
            target(content)
    except InputError:
        return False
    return True


if __name__ == "__main__":
    import atheris

    chosen = TARGETS[sys.argv.pop(1)]
    logging.disable()
    with tempfile.TemporaryDirectory() as corpus:
        with atheris.instrument_imports(
            include=["patchloom.data", "patchloom.store", "patchloom.detection.thresholds"]
        ):
            for number, seed in enumerate(seeds(chosen)):
                Path(corpus, str(number)).write_bytes(seed)
                attempt(chosen, seed)
        atheris.Setup([*sys.argv, corpus], lambda content: attempt(chosen, content))
        atheris.Fuzz()

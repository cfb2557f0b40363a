"""The rows of `predict` for a file that a client sent."""

import io
import tempfile
from pathlib import Path, PurePath
from typing import Any

from patchloom.errors import InputError, listed
from patchloom.models.job import Job, Request
from patchloom.reading.labelled.datasets import without_manifests
from patchloom.scoring.tables import Rows, json_lines
from patchloom.store.paths import IMAGE_SUFFIXES, TABLE_SUFFIXES

_LINKING = (".hea", ".h5", ".hdf5", ".mat")  # these formats can lead to other files on this machine
SUFFIXES = (*(suffix for suffix in TABLE_SUFFIXES if suffix not in _LINKING), ".json", *IMAGE_SUFFIXES)
_OPENINGS = {
    b"PAR1": ".parquet",
    b"RIFF": ".wav",
    b"fLaC": ".flac",
    b"\x93NUM": ".npy",
    b"TDSm": ".tdms",
    b"PK": ".xlsx",
}


def suffix_of(name: str | None, content: bytes) -> str:
    """A photo's format is read from its content, whatever its suffix."""
    if not (suffix := PurePath(name or "").suffix.lower()):
        found = (suffix for opening, suffix in _OPENINGS.items() if content.startswith(opening))
        return next(found, ".json" if content[:64].lstrip()[:1] in (b"{", b"[") else ".csv")
    if suffix not in SUFFIXES:
        raise InputError(f"a {suffix} file is not taken; these are: {listed(SUFFIXES, 60)}")
    return suffix


def predict_upload(job: Job[Any], content: bytes, name: str | None, reading: dict[str, Any], **options: Any) -> bytes:
    """A JSON list. `options` are those of a `Request`."""
    if not content:
        raise InputError("the request holds no file")
    suffix, shown = suffix_of(name, content), name or "the file"
    job.check(request := Request(dict(reading), progress=False, **options))
    with tempfile.TemporaryDirectory() as folder, without_manifests():
        (path := Path(folder, f"upload{suffix}")).write_bytes(content)
        answer = io.StringIO()
        try:
            for table in job.tables([path], request, None, None):
                if isinstance(table, Rows):
                    if cause := table.rows[0][list(table.columns).index("error")]:
                        raise InputError(cause)
                    table = table._replace(rows=[(shown, *row[1:]) for row in table.rows])
                elif "path" in table:
                    table = table.assign(path=table["path"].str.replace(str(path), shown))
                answer.writelines(f",{line}" for line in json_lines(table))
        except InputError as error:
            raise InputError(str(error).replace(str(path), shown)) from error
    return f"[{answer.getvalue()[1:]}]".encode()

"""Damaged input is read or refused with an InputError, never with another error."""

import random
import re

import pytest
from fuzzing import TARGETS, attempt, seeds

WORDS = [
    b"",
    b"0",
    b"-1",
    b"1e308",
    b"1e999",
    b"9" * 20,
    b"nan",
    b"inf",
    b"null",
    b"true",
    b"[]",
    b"{}",
    b'"x"',
    b"0.5",
]
WORDS += [b",", b";", b"\n", b'"', b" ", b":", b"\xff", b"\0", "²".encode(), b"2024", b"9999-12-31", b"time", b"label"]


def mutated(content, rng):
    """With a few of its words, numbers or marks replaced, dropped or repeated."""
    parts = re.findall(rb"[\w.]+|\W", content)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(parts))
        parts[at] = rng.choice([rng.choice(WORDS), rng.choice(WORDS), rng.choice(parts), parts[at] * 2])
    return b"".join(parts)


@pytest.mark.parametrize("name", TARGETS)
def test_mutations_are_read_or_refused(name):
    rng, target = random.Random(0), TARGETS[name]
    accepted = [attempt(target, mutated(rng.choice(seeds(target)), rng)) for _ in range(250)]
    assert 5 < sum(accepted) < 245


@pytest.mark.parametrize(
    ("name", "content", "accepted"),
    [
        ("lengths", b"\x1d5", True),
        ("table", b"Jan 2020,1\nFeb 2020,2\n9999-12-31 2020,3\n", True),
        ("manifest", b"start\na.csv,x," + b"9" * 20, False),
        ("stream", b"time,shake,flow,pressure\n2024-01-01,1,2,3\n2024-02-01,1,2,3\n", False),
    ],
)
def test_what_fuzzing_found(name, content, accepted):
    assert attempt(TARGETS[name], content) == accepted

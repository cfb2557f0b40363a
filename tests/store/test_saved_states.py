"""A stream state saved in any format so far goes on with the rows that it gave then."""

import shutil

import pytest
from helpers import assert_same_rows
from saved_states import FOLDER, as_table, recipes, rows

RECIPES = {name: rest for name, *rest in recipes()}


@pytest.mark.parametrize("saved", sorted(FOLDER.glob("*.state")), ids=lambda path: path.stem)
def test_it_goes_on_as_it_did_and_again_after_saving(saved, tmp_path):
    model, data, stop = RECIPES[saved.stem.partition("-")[2]]
    expected, state = as_table(saved.with_suffix(".csv").read_text()), shutil.copy(saved, tmp_path)
    first, second = (rows(model, data, part, state, True) for part in (slice(stop, stop + 17), slice(stop + 17, None)))
    got = as_table(first + second.partition("\n")[2] if first.count("\n") > 1 else second)
    assert_same_rows(got[list(expected)], expected)

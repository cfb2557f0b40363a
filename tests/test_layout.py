from collections import Counter

from helpers import ROOT


def test_no_folder_has_more_than_fifteen_modules():
    counts = Counter(path.parent for path in (ROOT / "src").rglob("[a-z]*.py"))
    assert {folder.name: count for folder, count in counts.items() if count > 15} == {}

"""Saving a figure so that users' names in it can be read, whatever their script."""

import io
import re
import warnings

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

from patchloom.feedback import note


def rendered(figure: Figure, kind: str, dpi: int) -> bytes:
    """Letters that the usual font lacks are taken from another that is installed."""
    content, lacking = _drawn(figure, kind, dpi)
    if lacking and (families := _families_with(lacking)):
        for text in figure.findobj(Text):
            text.set_fontfamily([*text.get_fontfamily(), *families])
        content, lacking = _drawn(figure, kind, dpi)
    if lacking:
        some = "".join(map(chr, sorted(lacking)[:8]))
        note(
            f"no installed font has the letters {some}, so the picture shows boxes; install one, such as Noto Sans CJK"
        )
    return content


def _drawn(figure: Figure, kind: str, dpi: int) -> tuple[bytes, set[int]]:
    with warnings.catch_warnings(record=True, action="always") as caught:
        figure.savefig(picture := io.BytesIO(), format=kind, dpi=dpi)
    found = (re.match(r"Glyph (\d+) .*missing", str(warning.message), re.DOTALL) for warning in caught)
    return picture.getvalue(), {int(match[1]) for match in found if match and chr(int(match[1])).isprintable()}


def _families_with(letters: set[int]) -> list[str]:
    families: list[str] = []
    # matplotlib's own list is cached, and lacks the fonts that were installed since.
    for path in sorted(font_manager.findSystemFonts(), key=lambda path: ("Bold" in path, "Sans" not in path, path)):
        try:
            font = font_manager.get_font(path)
            if covered := letters & font.get_charmap().keys():
                font_manager.fontManager.addfont(path)
                letters, families = letters - covered, [*families, font.family_name]
        except (OSError, RuntimeError, NotImplementedError):  # a font that it cannot scale
            continue
        if not letters:
            break
    return families

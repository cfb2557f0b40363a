"""An evaluation as one HTML file that needs nothing else. Users' text is escaped, and the page may run no script."""

import base64
from html import escape
from pathlib import Path

import pandas as pd

from patchloom.errors import InputError
from patchloom.scoring.plots import Picture, new_figure
from patchloom.store.atomic import check_writable, publishing

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2rem; font-size: 1.15rem }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .9rem; border-bottom: 1px solid #d5dae1; text-align: right }
th:first-child, td:first-child { text-align: left }
img { max-width: 100% }
.note { background: #fff6dd; border-left: 4px solid #e0a800; padding: .4rem .8rem }
"""


def check_report(path: Path | None) -> None:
    if path is not None:
        if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
            raise InputError(f"--report {path} must be a file that ends in .html")
        check_writable(path)


def write_report(
    path: Path,
    title: str,
    opening: str,
    notes: list[str],
    tables: dict[str, pd.DataFrame],
    pictures: list[Picture],
    details: pd.DataFrame | None,
) -> None:
    """The pictures of the `details` go after the first table."""
    from patchloom.scoring.fonts import rendered

    sections = []
    for heading, rows in tables.items():
        cells = rows.reset_index().to_html(index=False, border=0, float_format="{:.4g}".format, na_rep="-", escape=True)
        sections.append(f"<h2>{heading}</h2><div>{cells}</div>")
    for place, picture in enumerate(pictures, 1):
        with new_figure(9, 5) as figure:
            picture.draw(figure, details)
            source = "data:image/png;base64," + base64.b64encode(rendered(figure, "png", 110)).decode()
        sections.insert(place, f'<h2>{picture.heading}</h2><img alt="{picture.heading}" src="{source}">')
    name, _, about = title.partition(": ")
    parts = [f"<h1>{escape(name)}</h1><p>{escape(about)}</p><p>{escape(opening)}</p>"]
    parts += [f'<p class="note">{escape(note)}</p>' for note in notes] + sections
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    head = (
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}">'
        f'<meta name="viewport" content="width=device-width"><title>{escape(title)}</title><style>{_STYLE}</style>'
    )
    with publishing(path) as draft:
        page = f'<!doctype html><html lang="en"><head>{head}</head><body>{"".join(parts)}</body></html>'
        draft.write_text(page, encoding="utf-8", errors="backslashreplace")

"""An evaluation as one HTML file that needs nothing else. Users' text is escaped, and the page may run no script."""

import base64
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from patchloom.scoring.fonts import rendered
from patchloom.scoring.plots import draw_details, plain_text
from patchloom.store.atomic import publishing

if TYPE_CHECKING:
    from patchloom.scoring.evaluation import Evaluation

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


def write_report(result: "Evaluation", path: Path, title: str) -> None:
    def table(heading: str, rows: pd.DataFrame) -> str:
        cells = rows.reset_index().to_html(index=False, border=0, float_format="{:.4g}".format, na_rep="-", escape=True)
        return f"<h2>{heading}</h2><div>{cells}</div>"

    name, _, about = title.partition(": ")
    parts = [
        f"<h1>{escape(name)}</h1><p>{escape(about)}</p>",
        f"<p>Scored on {result.count:,} {result.unit}: {escape(result.split or 'the data given')}.</p>",
        *(f'<p class="note">{escape(note)}</p>' for note in result.notes + result.unread[:20]),
        table("Beside the baseline", result.summary().T.rename_axis("score")),
    ]
    if result.details is not None:
        with plain_text():
            heading, figure = draw_details(result.details)
            encoded = base64.b64encode(rendered(figure, "png", 110)).decode()
        parts.append(f'<h2>{heading}</h2><img alt="{heading}" src="data:image/png;base64,{encoded}">')
    parts += [table(name.replace("_", " ").capitalize(), rows) for name, rows in result.tables().items()]
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    head = (
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}">'
        f'<meta name="viewport" content="width=device-width"><title>{escape(title)}</title><style>{_STYLE}</style>'
    )
    with publishing(path) as draft:
        page = f'<!doctype html><html lang="en"><head>{head}</head><body>{"".join(parts)}</body></html>'
        draft.write_text(page, encoding="utf-8", errors="backslashreplace")

"""The normal distribution. SciPy is imported on first use, since most answers do without it."""

from typing import Any


def ndtr(scores: Any) -> Any:
    from scipy import special

    return special.ndtr(scores)


def ndtri(levels: Any) -> Any:
    from scipy import special

    return special.ndtri(levels)

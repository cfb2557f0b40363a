"""The levels of quantiles, as a user gives them."""

from typing import Any

import numpy as np
import pandas as pd

from patchloom.errors import InputError, listed


def as_levels(quantiles: Any) -> np.ndarray:
    levels = pd.to_numeric(pd.Series(np.ravel(quantiles)), errors="coerce").to_numpy(float)
    if not len(levels) or not ((levels > 0) & (levels < 1)).all():
        raise InputError(f"quantiles are {listed(np.ravel(quantiles))}; each must lie between 0 and 1, such as 0.9")
    return levels

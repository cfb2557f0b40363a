"""How well an image classifier labels photos."""

from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.labels import label_key
from patchloom.scoring.evaluation import Evaluation
from patchloom.scoring.metrics import score_labels
from patchloom.scoring.operating_point import add_trade_off
from patchloom.vision.model import ImageModel


def answer_columns(model: ImageModel, chances: np.ndarray) -> dict[str, Any]:
    """What `score_photos` needs of a model's probabilities."""
    chosen, normal = model.choose(chances), model.checkpoint.normal
    columns = {"label": model.classes_[chosen], "probability": chances[np.arange(len(chances)), chosen]}
    return columns if normal is None else columns | {"normal": chances[:, normal], "good": model.classes_[normal]}


def score_photos(answers: pd.DataFrame) -> Evaluation:
    """Score a table of `answer_columns`, `truth`, `baseline` and `group`."""
    result = score_labels(answers, "images")
    if "normal" in answers and answers["good"].notna().all():
        truth, label, usual = (
            (answers[name].map(label_key) == answers["good"].map(label_key)).to_numpy()
            for name in ("truth", "label", "baseline")
        )
        add_trade_off(result, ~truth, label, answers["normal"].to_numpy())
        result.baseline |= {
            "missed_faults": pd.Series(usual[~truth]).mean(),
            "false_alarms": pd.Series(~usual[truth]).mean(),
        }
    return result

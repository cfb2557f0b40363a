"""Bringing a model or a stream's state that was saved in an earlier format up to the present one."""

from typing import Any

import numpy as np

from patchloom.store.state import State

STATE_FORMAT = 3  # states with no number are of formats 1 and 2

# A stream's state knows its model by a digest of the settings, which these must not change.
ADDED_IN_FORMAT_3 = ("holds", "longest_missing", "longest_flat", "label_varies_", "fitted_on_", "trained_roles")


def upgraded(config: dict[str, Any]) -> dict[str, Any]:
    if config["format"] < 2 and config["kind"] == "forecaster":
        # Every channel was a target, and intervals followed the root of the context's spread.
        state, everything = config["state"], list(range(len(config["schema"]["channels"])))
        state["roles_"] = {"targets": everything, "past": [], "known": []}
        state["intervals_"] |= {"lag": 1, "powers": [0.5, 0.0]}
    if config["format"] < 3 and config["kind"] == "image":
        config["problem"] = "multi_label" if len(config["labels"]) == 1 else "single_label"
    elif config["format"] < 3:
        # Pauses were not measured. A channel that had values can be seen to die, but none to stick.
        schema = config["schema"]
        schema["longest_missing"] = [0 if spread else None for spread in schema["spread"]]
        schema["longest_flat"] = [None] * len(schema["spread"])
        config["state"] |= {"label_varies_": False, "fitted_on_": None}
        if config["kind"] == "regressor":
            config["params"]["target"] = "mean"
    return config


def upgraded_stream(state: State) -> State:
    if "format" in state:
        return state
    (count, made), last = state["feed/accepted"], next(iter(state.get("feed/order/last", ())), np.nan)
    added = {"grid": np.array([count, last]), "made": np.array(made), "lead": np.array(0.0)}
    if "feed/order/last" in state:
        waiting = np.vstack([state["feed/order/times"], state["feed/order/values"]])
        previous = np.array([[last], *[[np.nan]] * (len(waiting) - 1)])[:, : int(np.isfinite(last))]
        added |= {
            "order/numbers": np.array([last, 0, 0, 0, np.nan]),
            "order/waiting": waiting,
            "order/previous": previous,
        }
        added |= {"order/open_tick": waiting[:, :0], "order/behind": waiting[:, :0]}
        added |= {"order/history": np.empty((2, 0)), "order/setbacks": np.empty((0, 2))}
    # Whether the last row ended on the newest sample is not known, so `flush` gives that row only once more have come.
    answered = (
        state["steps/place"][0]
        if state["steps/place"][0] >= state.get("steps/recent", np.empty(0)).shape[-1] + 1
        else 0
    )
    return state | {f"feed/{name}": array for name, array in added.items()} | {"steps/answered": np.array(answered)}

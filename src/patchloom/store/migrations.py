"""Bringing the settings of a model saved in an earlier format up to the present one."""

from typing import Any


def upgraded(config: dict[str, Any]) -> dict[str, Any]:
    if config["format"] < 2 and config["kind"] == "forecaster":
        # Every channel was a target, and intervals followed the root of the context's spread.
        state, everything = config["state"], list(range(len(config["schema"]["channels"])))
        state["roles_"] = {"targets": everything, "past": [], "known": []}
        state["intervals_"] |= {"lag": 1, "powers": [0.5, 0.0]}
    return config

"""Bringing a model or a stream's state that was saved in an earlier format up to the present one."""

import json
import re
from typing import Any

import numpy as np

from patchloom.store.state import State, as_array, digest

STATE_FORMAT = 3  # states with no number are of formats 1 and 2

_ADDED_IN_FORMAT_3 = ("holds", "longest_missing", "longest_flat", "label_varies_", "fitted_on_")
Arrays = dict[str, np.ndarray]


def upgraded(config: dict[str, Any]) -> dict[str, Any]:
    """An image model's settings, and a sensor model's up to format 3."""
    if config["format"] < 6 and config["kind"] == "image":
        config |= {"taps": [], "threshold": None, "normal": None, "least_normal": 0.0}
        if config["seen"]:  # it was fitted with 65,535 as white
            config["preprocessing"]["levels"] = [0, 65_535]
    if config["format"] < 2 and config["kind"] == "forecaster":
        # Every channel was a target, and intervals followed the root of the context's standard deviation.
        state, everything = config["state"], list(range(len(config["schema"]["channels"])))
        state["roles_"] = {"targets": everything, "past": [], "known": []}
        state["intervals_"] |= {"lag": 1, "powers": [0.5, 0.0]}
    if config["format"] < 3 and config["kind"] == "image":
        config["problem"] = "multi_label" if len(config["labels"]) == 1 else "single_label"
    elif config["format"] < 3:
        # Pauses were not measured. A channel that had values can be seen to die, but none to stick.
        schema = config["schema"]
        schema["longest_missing"] = [0 if std else None for std in schema["spread"]]
        schema["longest_flat"] = [None] * len(schema["spread"])
        config["state"] |= {"label_varies_": False, "fitted_on_": None}
        if config["kind"] == "regressor":
            config["params"]["target"] = "mean"
    return config


def upgraded_sensor_model(config: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    if config["format"] < 4:
        config, arrays = _with_layout(config, arrays)
    if config["format"] < 5 and config["kind"] == "forecaster":
        # Every member read the whole context, and only series with ids were scaled.
        layout = config["state"]["layout"]
        layout |= {"lags": layout["context"], "fingerprinted": layout["context"]}
        layout["roles"]["many"] = bool(layout["roles"].get("stds"))
    return config, arrays


def _with_layout(config: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """From format 3 to format 4, which has a layout, members, and its identity written down."""
    settings = {
        part: {name: value for name, value in config[part].items() if name not in _ADDED_IN_FORMAT_3}
        for part in ("schema", "state")
    }
    identity = digest(arrays | {"settings": as_array(json.dumps(settings).encode())}).tobytes().hex()
    old, schema, sizes = config["state"], config["schema"], config["state"]["architecture_"]
    # Unknown keys are ignored when a state is read, so those that moved need not be removed.
    layout = sizes | {"schema": schema | {"std": schema["spread"]}, "architecture": sizes}
    state = {"layout": layout, "seen": old["seen_"], "labelling": old.get("label_options_", {})}
    upgrade = {"forecaster": _forecaster, "detector": _detector}.get(config["kind"], _window_model)
    arrays, weights = upgrade(config, state, dict(arrays))
    state["members"] = {name: {"weight": weight} for name, weight in weights.items()}
    return config | {"state": state, "identity": identity, "stopped": old["stopped_"]}, arrays


def _window_model(config: dict[str, Any], state: dict[str, Any], arrays: Arrays) -> tuple[Arrays, dict[str, float]]:
    old, layout, weights = config["state"], state["layout"], {"transformer": 1.0}
    layout |= {"type": "patches", "hop": old["hop_"], "whole_cases": old["whole_cases_"]}
    if encoding := config["schema"]["coding"]:
        layout |= {"type": "events" if "max_tokens" in layout else "bins", "encoding": encoding}
        layout["architecture"] |= {"tokenizer": layout["type"], "mix_channels": config["params"]["mix_channels"]}
    state |= {"groups": old["groups_"], "target": {"outputs": layout["outputs"]}} | (old["fitted_on_"] or {})
    if config["kind"] == "regressor":
        at_end = old["label_varies_"] and config["params"]["target"] == "end"
        state["target"] |= {"mean": old["target_mean_"], "std": old["target_spread_"], "at_end": at_end}
    if config["kind"] == "classifier":
        temperature, count = 1 / old["sharpness_"], layout["outputs"]
        if layout.get("readout"):  # the ridge's outputs went into the head, scaled by their weight over their size
            size, head = float(np.eye(count).std(1).mean()), arrays["head.weight"]
            weights["ridge"] = round(float(head[0, -count]) * size, 6)
            weights["transformer"] = 1 - weights["ridge"]
            gain, temperature = size / (weights["transformer"] or 1), temperature * size
            arrays |= {"head.weight": head[:, :-count] * gain, "head.bias": arrays["head.bias"] * gain}
        state["target"] |= {"labels": old["class_list_"], "counts": old["class_counts_"], "temperature": temperature}
    moved = {f"readout.{name}": f"ridge.features.{name}" for name in ("kernels", "levels")}
    moved |= {f"readout.{name}": f"ridge.{name}" for name in ("weight", "bias")}
    arrays = {moved.get(name, f"transformer.network.{name}"): array for name, array in arrays.items()}
    return {name: array for name, array in arrays.items() if weights.get("ridge") or "ridge." not in name}, weights


def _forecaster(config: dict[str, Any], state: dict[str, Any], arrays: Arrays) -> tuple[Arrays, dict[str, float]]:
    old = config["state"]
    roles = old["roles_"] | {"stds": old["roles_"].get("spreads", {})}
    state["layout"] |= {"roles": roles, "series": config["params"].get("series")}
    state |= {"season": old["season_"], "intervals": old["intervals_"]}
    arrays = {name.removeprefix("own."): array for name, array in arrays.items()}
    share, arrays["blend.ridge.weight"] = float(arrays.pop("share")), arrays.pop("linear")
    if share == 1:
        del arrays["blend.ridge.weight"]
    arrays = {re.sub(r"^transformer\.", "blend.transformer.network.", name): array for name, array in arrays.items()}
    return arrays, {"transformer": share, "ridge": 1 - share}


def _detector(config: dict[str, Any], state: dict[str, Any], arrays: Arrays) -> tuple[Arrays, dict[str, float]]:
    old = config["state"]
    state["layout"]["short_term_std"] = old["units_"]
    state |= {"profile": old["profile_"], "threshold": old["threshold_"], "supported": old["supported_"]}
    return arrays, {"transformer": 1.0, "level": 1.0}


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
    seen = state["steps/place"][0]
    answered = seen if seen > state.get("steps/recent", np.empty(0)).shape[-1] else 0
    return state | {f"feed/{name}": array for name, array in added.items()} | {"steps/answered": np.array(answered)}

"""The settings of Chronos-2, and how it reads a series. They need no torch, so a cached graph runs without it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from patchloom.errors import InputError
from patchloom.store.configs import EncoderConfig
from patchloom.store.tensors import read_json


def is_chronos(folder: Path) -> bool:
    """Whether it holds a checkpoint of any model of the chronos-forecasting package."""
    return (folder / "config.json").is_file() and "chronos_config" in read_json(folder / "config.json")


@dataclass(frozen=True)
class Chronos2Config:
    """The defaults are those of amazon/chronos-2."""

    width: int = 768
    depth: int = 12
    heads: int = 12
    hidden: int = 3072
    patch: int = 16
    context: int = 8192  # the most samples that it reads
    horizon: int = 1024  # the most that it forecasts at once
    levels: tuple[float, ...] = (0.01, *(step / 20 for step in range(1, 20)), 0.99)  # of its quantiles
    time_scale: float = 8192  # a sample's place is divided by this
    rotary_base: float = 10_000
    norm_eps: float = 1e-6

    @property
    def encoder(self) -> EncoderConfig:
        return EncoderConfig(self.width, self.depth, self.heads, self.hidden, self.norm_eps, rotary=True)

    @classmethod
    def published(cls, config: Mapping[str, Any], source: object) -> "Chronos2Config":
        """From a checkpoint's config.json."""
        forecasting = config["chronos_config"]
        patch, context = forecasting["input_patch_size"], forecasting["context_length"]
        needed = {
            "patches of one length": forecasting["input_patch_stride"] == forecasting["output_patch_size"] == patch,
            "use_arcsinh": forecasting.get("use_arcsinh"),
            "use_reg_token": forecasting.get("use_reg_token"),
            "a ReLU": config["feed_forward_proj"] == "relu",
            "heads that fill its width": config["d_kv"] * config["num_heads"] == config["d_model"],
        }
        if lacking := [name for name, present in needed.items() if not present]:
            raise InputError(f"{source} is a variant of Chronos-2 without {lacking[0]}, which patchloom cannot run")
        return cls(
            config["d_model"],
            config["num_layers"],
            config["num_heads"],
            config["d_ff"],
            patch,
            context,
            patch * forecasting.get("max_output_patches", 1),
            tuple(forecasting["quantiles"]),
            forecasting.get("time_encoding_scale") or context,
            config.get("rope_theta", 10_000),
            config["layer_norm_epsilon"],
        )

    def patches(self, past: np.ndarray, future: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The patches of (..., context) and (..., horizon) samples, and the mean and std that they are scaled by.

        NaN is missing, or not known ahead. A patch holds its samples' places, values, and whether each is present.
        """
        past = past[..., -self.context :].astype(np.float64)
        count = (~np.isnan(past)).sum(-1, keepdims=True).clip(min=1)
        # Measuring from one of the samples makes a constant's deviations exactly zero.
        anchor = np.nan_to_num(np.fmax.reduce(past, -1, keepdims=True))
        mean = anchor + np.nansum(past - anchor, -1, keepdims=True) / count
        std = np.sqrt(np.nansum(np.square(past - mean), -1, keepdims=True) / count)
        before, after = -past.shape[-1] % self.patch, -future.shape[-1] % self.patch
        samples = np.full((*past.shape[:-1], before + past.shape[-1] + future.shape[-1] + after), np.nan, np.float32)
        origin = before + past.shape[-1]
        samples[..., before : samples.shape[-1] - after] = (np.concatenate([past, future], -1) - mean) / (
            std + ~(std > 0)
        )
        present = ~np.isnan(samples)
        places = np.broadcast_to((np.arange(samples.shape[-1]) - origin) / self.time_scale, samples.shape)
        parts = places, np.arcsinh(np.where(present, samples, 0)), present
        cut = [part.reshape(*part.shape[:-1], -1, self.patch) for part in parts]
        seen, coming = np.split(np.concatenate(cut, -1, dtype=np.float32), [origin // self.patch], -2)
        return seen, coming, mean, std

"""The shaft speed that a channel of a recording gives."""

import numpy as np

from patchloom.data.holding import readings
from patchloom.data.recording import Recording
from patchloom.data.units import conversion
from patchloom.errors import InputError
from patchloom.reading.options import require_channels


def find_speed_channel(recording: Recording, name: str) -> tuple[str, float]:
    """The channel's full name, and the factor from its unit to rpm. A channel with no unit is taken to be in rpm."""
    channel = require_channels(name, recording.channels, f"for rpm, {recording.source}")[0]
    unit = recording.units[channel] or "rpm"
    per_second = unit.casefold() in ("hz", "rps", "1/s")
    factors = (60.0, 0) if per_second else (1.0, 0) if unit.casefold() in ("rpm", "1/min") else conversion(unit, "rpm")
    if factors is None:
        raise InputError(f"rpm is the channel {channel}, but {unit} is no unit of speed; use rpm, Hz or rad/s")
    return channel, factors[0]


def speed_in_rpm(recording: Recording, name: str) -> np.ndarray:
    """At each sample of the recording's fastest clock."""
    channel, factor = find_speed_channel(recording, name)
    times, values = readings(next(track for track in recording.tracks if channel in track.names), channel)
    if not np.any(values):
        raise InputError(f"rpm is the channel {channel}, but in {recording.source} it shows no speed")
    return factor * np.abs(np.interp(recording.main.seconds(np.arange(len(recording))), times, values))

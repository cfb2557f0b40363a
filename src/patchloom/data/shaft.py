"""A machine's shaft speed, and the fault frequencies of its bearing."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from patchloom.errors import InputError, check_positive

FAULTS = {"bpfo": "outer race", "bpfi": "inner race", "bsf": "rolling element", "ftf": "cage"}
FAULT_MULTIPLES = {"bpfo": 1.0, "bpfi": 1.0, "bsf": 2.0, "ftf": 1.0}  # a rolling element's flaw strikes both races
SPEED_ERROR = 0.035  # how far a stated speed may be off, as a nameplate's is
_MOST_ORDERS = {"bpfo": 50, "bpfi": 50, "bsf": 25, "ftf": 1}  # a cage turns more slowly than its shaft


class Shaft(NamedTuple):
    """The fault frequencies are multiples of the shaft's speed. 0 stands for unknown."""

    rpm: float = 0.0
    bpfo: float = 0.0
    bpfi: float = 0.0
    bsf: float = 0.0
    ftf: float = 0.0

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Shaft":
        given = {name: check_positive(name, options[name]) for name in cls._fields if options.get(name) is not None}
        for name, most in _MOST_ORDERS.items():
            if given.get(name, 0) > most:
                advice = "divide a frequency in Hz by rpm / 60"
                raise InputError(
                    f"{name} is a multiple of the shaft's speed, and {given[name]:g} is too high; {advice}"
                )
        return cls(**given)

    def over(self, usual: "Shaft") -> "Shaft":
        """With `usual` values in place of the unknown ones."""
        return Shaft(*(value or other for value, other in zip(self, usual, strict=True)))


# What an order spectrum is taken of. Whitening flattens the spectrum, which lifts faint impacts above strong tones.
FORMS = (
    "signal",
    "envelope",
    "whitened envelope",
    "low band's envelope",
    "middle band's envelope",
    "high band's envelope",
)

"""A machine's shaft speed, and the fault frequencies of its bearing."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from patchloom.errors import check_positive

FAULTS = {"bpfo": "outer race", "bpfi": "inner race", "bsf": "rolling element", "ftf": "cage"}
FAULT_MULTIPLES = {"bpfo": 1.0, "bpfi": 1.0, "bsf": 2.0, "ftf": 1.0}  # a rolling element's flaw strikes both races


class Shaft(NamedTuple):
    """The fault frequencies are multiples of the shaft's speed. 0 stands for unknown."""

    rpm: float = 0.0
    bpfo: float = 0.0
    bpfi: float = 0.0
    bsf: float = 0.0
    ftf: float = 0.0

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Shaft":
        return cls(
            **{name: check_positive(name, options[name]) for name in cls._fields if options.get(name) is not None}
        )

    def over(self, usual: "Shaft") -> "Shaft":
        """With `usual` values in place of the unknown ones."""
        return Shaft(*(value or other for value, other in zip(self, usual, strict=True)))

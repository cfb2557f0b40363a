"""Units in column names, and conversion between the ones that sensors commonly mix."""

import math
import re
from functools import lru_cache
from unicodedata import normalize

from patchloom.errors import InputError

_BRACKETED = re.compile(r"(.*?\S)\s*[(\[]([^()\[\]]+)[)\]]")
_PREFIXES = {"n": 1e-9, "u": 1e-6, "m": 1e-3, "c": 1e-2, "k": 1e3, "M": 1e6, "G": 1e9}


def _prefixed(unit: str, prefixes: str) -> dict[str, tuple[float, float]]:
    return {unit: (1, 0)} | {prefix + unit: (_PREFIXES[prefix], 0) for prefix in prefixes}


# For each quantity, unit: (scale, offset) to the first one. Case matters only where it tells milli from mega.
_QUANTITIES: list[dict[str, tuple[float, float]]] = [
    {"m/s2": (1, 0), "m/s/s": (1, 0), "g": (9.80665, 0), "G": (9.80665, 0), "mg": (9.80665e-3, 0), "mm/s2": (1e-3, 0)},
    {"rad/s": (1, 0), "deg/s": (math.pi / 180, 0), "dps": (math.pi / 180, 0), "rpm": (math.pi / 30, 0)},
    {"m/s": (1, 0), "mm/s": (1e-3, 0), "in/s": (0.0254, 0), "km/h": (1 / 3.6, 0), "mph": (0.44704, 0)},
    _prefixed("m", "cmunk"),
    _prefixed("V", "munk"),
    _prefixed("A", "munk"),
    _prefixed("N", "mk"),
    _prefixed("Ohm", "umkMG") | _prefixed("ohm", "umkMG") | _prefixed("Ω", "umkMG"),
    *(_prefixed(unit, "mkMG") for unit in ("W", "Wh", "VA", "var", "Hz", "J")),
    _prefixed("s", "mun") | {"min": (60, 0), "h": (3600, 0)},
    _prefixed("B", "kMG") | {"KiB": (2**10, 0), "MiB": (2**20, 0), "GiB": (2**30, 0)},
    {"Pa": (1, 0), "hPa": (100, 0), "mbar": (100, 0), "kPa": (1e3, 0), "bar": (1e5, 0), "MPa": (1e6, 0)}
    | {"psi": (6894.757, 0)},
    {"K": (1, 0), "degC": (1, 273.15), "C": (1, 273.15), "degF": (5 / 9, 255.37222), "F": (5 / 9, 255.37222)},
]
_SPELLINGS = str.maketrans({"²": "2", "^": None, "*": None, " ": None, "°": "deg", "µ": "u", "μ": "u", "\u2126": "Ω"})
_WORDS = {"volt": "V", "amp": "A", "ampere": "A", "watt": "W", "pascal": "Pa", "celsius": "C", "kelvin": "K"}
_OTHERS = {"%", "%rh", "%h", "deg", "hz", "n", "kn", "nm", "db", "dbm", "ppm", "ppb", "lux", "lx", "ohm", "kg", "l"}
_OTHERS |= {"l/min", "m3", "m3/h", "ug/m3", "w/m2", "bpm", "ut", "us", "$", "€", "£"}


def _plain(unit: str) -> str:
    return _WORDS.get(unit.casefold().removesuffix("s"), unit.translate(_SPELLINGS))


@lru_cache(4096)
def split_unit(header: str) -> tuple[str, str | None]:
    """ "acc x (g)" -> ("acc x", "g")."""
    match = _BRACKETED.fullmatch(header.strip())
    return (match[1], match[2].strip()) if match else (header.strip(), None)


@lru_cache(4096)
def name_key(name: str) -> str:
    """The same for a channel's name in any letter case, spacing or unit."""
    return re.sub(r"[\s_]+", " ", normalize("NFC", split_unit(name)[0])).casefold()


@lru_cache(4096)
def is_known(unit: str) -> bool:
    return _plain(unit).casefold() in _OTHERS or any(_plain(unit) in quantity for quantity in _QUANTITIES)


def conversion(given: str, wanted: str) -> tuple[float, float] | None:
    """The scale and offset that take values from one unit to another; None where that is not known."""
    given, wanted = _plain(given), _plain(wanted)
    for quantity in _QUANTITIES:
        if given in quantity and wanted in quantity:
            (scale, offset), (wanted_scale, wanted_offset) = quantity[given], quantity[wanted]
            return scale / wanted_scale, (offset - wanted_offset) / wanted_scale
    # Letter case is only spelling, unless it may tell milli from mega. A name all in capitals tells nothing.
    m_differs = {given[:1], wanted[:1]} == {"m", "M"} and given[1:2].isalpha()
    prefixed = m_differs and not (given.isupper() or wanted.isupper())
    return (1.0, 0.0) if given.casefold() == wanted.casefold() and not prefixed else None


def required_conversion(channel: str, given: str | None, wanted: str | None) -> tuple[float, float]:
    """The scale and offset to a model's unit. Where either is not stated, they are taken to agree."""
    if (factor := conversion(given, wanted) if given and wanted else (1.0, 0.0)) is None:
        raise InputError(f"{channel} is in {given}, but the model takes {wanted}; convert or rename it")
    return factor

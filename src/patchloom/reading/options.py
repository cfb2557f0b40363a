"""The options that every reader takes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from functools import cached_property

from patchloom.data.account import Fate
from patchloom.data.units import name_key, split_unit
from patchloom.errors import InputError, check_positive, listed


@dataclass(frozen=True)
class ReadOptions:
    channels: str | Sequence[str] | Mapping[str, str] | None = None  # names or globs; {new name: glob} also renames
    exclude: str | Sequence[str] | None = None
    missing: float | str | Sequence[float | str] | None = None  # None: the conventional sentinels
    time: str | None = None  # the time column
    rate: float | None = None  # Hz, where the data does not say
    dayfirst: bool | None = None  # settles dates such as 01/02/2024
    variable: str | None = None  # of a long table: the column that names each reading
    value: str | None = None  # of a long table: the column that holds each reading
    series: str | None = None  # for a forecaster: the column that says which series a row is of
    categories: Mapping[str, Sequence[str]] | None = None  # for a forecaster: columns of words, and any known words
    assumed_rate: float | None = None  # the model's rate, for data that gives no rate or no unit of time
    trained_roles: Mapping[str, str] | None = None  # the role that each column had when the model was trained

    def __post_init__(self) -> None:
        if self.rate is not None:
            check_positive("rate", self.rate)

    def lasting(self) -> dict[str, object]:
        """The options that a model applies to later files too. Channels are then matched by its own names."""
        names = (field.name for field in fields(self) if field.name not in ("rate", "assumed_rate", "trained_roles"))
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @cached_property
    def _roles(self) -> dict[str, str]:
        return {name_key(name): role for name, role in (self.trained_roles or {}).items()}

    def trained_role(self, name: str) -> str | None:
        return self._roles.get(name_key(name))

    @staticmethod
    def left_out(names: Iterable[str]) -> list[Fate]:
        return [Fate(name, "ignored", "channels or exclude leave it out") for name in names]

    def excludes(self, name: str) -> bool:
        return any(matching(pattern, [name]) for pattern in as_list(self.exclude))

    def names_channel(self, name: str) -> bool:
        """Whether `channels` asks for this column by its name, and not just by a glob."""
        asked = self.channels.values() if isinstance(self.channels, Mapping) else as_list(self.channels)
        return any(name_key(str(pattern)) == name_key(name) for pattern in asked)

    def named_columns(self) -> list[str]:
        """The label, key and series columns, in lower case. They are read as text, so that 007 does not become 7."""
        trained = [name for name, role in (self.trained_roles or {}).items() if role != "channel"]
        return [name.casefold() for name in (*trained, *as_list(self.series))]

    def choose(
        self, names: Sequence[str], default: Sequence[str], source: str, required: bool = True
    ) -> dict[str, str]:
        """The channel name for each chosen column. `default` is chosen if `channels` is not given."""
        if not required and isinstance(self.channels, list | tuple):  # a variable need not occur in every file
            chosen = {name: name for pattern in self.channels for name in matching(pattern, names)}
        elif self.channels is None:
            chosen = {name: name for name in default}
        elif isinstance(self.channels, Mapping):
            chosen = {}
            for new, pattern in self.channels.items():
                found = matching(pattern, names) or require_channels(new, names, source, pattern)
                if len(found) > 1:
                    raise InputError(f"{pattern!r} is to name one channel of {source}, but matches {listed(found)}")
                chosen[found[0]] = new
        else:
            patterns = as_list(self.channels)
            chosen = {name: name for pattern in patterns for name in require_channels(pattern, names, source)}
        excluded = {name for pattern in as_list(self.exclude) for name in matching(pattern, names)}
        return {name: new for name, new in chosen.items() if name not in excluded}


def as_list(value: object) -> list:
    return [] if value is None else list(value) if isinstance(value, list | tuple | set) else [value]


def find_column(name: str, names: Sequence[str]) -> str | None:
    """The column of that name, in any letter case."""
    if name in names:
        return name
    alike = [other for other in names if other.strip().casefold() == str(name).strip().casefold()]
    return alike[0] if len(alike) == 1 else None


def require_column(role: str, name: str, names: Sequence[str], source: str) -> str:
    found = find_column(name, names)
    if found is None:
        raise InputError(f"{source} has no {role} column {name!r}; its columns are {listed(names, 30)}")
    return found


def matching(pattern: str, names: Sequence[str]) -> list[str]:
    if exact := find_column(pattern, names):
        return [exact]
    bare = [name for name in names if split_unit(name)[0].casefold() == str(pattern).casefold()]
    return bare or [name for name in names if fnmatchcase(name.casefold(), str(pattern).casefold())]


def require_channels(pattern: str, names: Sequence[str], source: str, asked: str | None = None) -> list[str]:
    found = matching(pattern, names)
    if not found:
        raise InputError(f"{source} has no channel {asked or pattern!r}; it has {listed(names, 30)}")
    return found

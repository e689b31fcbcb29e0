"""Reads a Hugging Face config, however it is given, and names the key of whatever is wrong."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from perfd._interrupts import reraise_interrupt

COUNT_INSTEAD = "Count one step of it with perfd.flops.count(step_fn)"
_LARGEST_FILE_BYTES = 16 << 20  # anything larger is weights, given by mistake
_LARGEST_SIZE = 1 << 31


class ConfigError(ValueError):
    """A config cannot be read, or does not describe a model that can be counted."""


class NoFormulaError(ConfigError):
    """A config describes a model that has no formula. Running the model may still count it."""


class Config:
    """As in transformers, a key that is absent takes its default, and one that is null does not."""

    def __init__(self, values: Mapping[str, Any], where: str, path: str = "") -> None:
        self._values, self._where, self._path = values, where, path

    @classmethod
    def load(cls, source: object, file_name: str) -> "Config":
        if isinstance(source, str | os.PathLike):
            path = Path(source).expanduser()
            path = path / file_name if os.path.isdir(path) else path
            return cls(_read(path), str(path))
        return cls(_as_mapping(source, file_name), file_name.removesuffix(".json"))

    def error(self, key: str, problem: str) -> ConfigError:
        return ConfigError(f"{self._where}: {self._path}{key} {problem}")

    def _wrong(self, key: str, wanted: str) -> ConfigError:
        return self.error(key, f"must be {wanted}, not {self._values[key]!r:.60}")

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def has(self, key: str) -> bool:
        """Return whether the key is there, even as null."""
        return key in self._values

    def to_dict(self) -> dict[str, Any]:
        return dict(self._values)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        return Config({**defaults, **self._values}, self._where, self._path)

    def with_values(self, **values: Any) -> "Config":
        return Config({**self._values, **values}, self._where, self._path)

    def renamed(self, names: Mapping[str, str]) -> "Config":
        """Let each of `names`' keys stand in for its value, where that is absent."""
        return self.with_defaults(
            {
                new: self.size(old, least=0 if "expert" in old else 1)
                for old, new in names.items()
                if self.get(old) is not None
            }
        )

    def part(self, key: str) -> "Config | None":
        if self.get(key) is None:
            return None
        if not isinstance(self._values[key], Mapping):
            raise self._wrong(key, "an object")
        return Config(self._values[key], self._where, f"{self._path}{key}.")

    def size(self, key: str, otherwise: int | None = None, least: int = 1) -> int:
        """A whole number. `otherwise` is what null stands for, where it may be null."""
        value = self.get(key)
        if value is None:
            if otherwise is None:
                raise self.error(key, "is missing or null")
            return otherwise
        if not _is_whole(value) or not least <= value < _LARGEST_SIZE:
            raise self._wrong(key, f"a whole number, {least} or more")
        return int(value)

    def indices(self, key: str) -> list[int]:
        """A list of whole numbers, or one alone. Null is none."""
        value = self.get(key)
        values = [] if value is None else value if isinstance(value, list | tuple) else [value]
        if not all(map(_is_whole, values)):
            raise self._wrong(key, "a list of whole numbers")
        return [int(each) for each in values]

    def texts(self, key: str) -> list[str]:
        value = self.get(key) or []
        if not isinstance(value, list | tuple | set) or not all(isinstance(v, str) for v in value):
            raise self._wrong(key, "a list of strings")
        return list(value)

    def text(self, key: str) -> str:
        if self.get(key) is None:
            raise self.error(key, "is missing or null")
        if not isinstance(self._values[key], str):
            raise self._wrong(key, "a string")
        return str(self._values[key])

    def switch(self, key: str) -> bool:
        if self.get(key) not in (None, False, True):
            raise self._wrong(key, "true or false")
        return bool(self.get(key))

    def unsupported(self, key: str, value: str) -> ConfigError:
        problem = f"is {value}, which perfd has no formula for. {COUNT_INSTEAD}"
        return NoFormulaError(*self.error(key, problem).args)

    def unknown_type(self, advice: str = "") -> ConfigError:
        problem = f"is {self.get('model_type')!r:.60}, which has no formula. {COUNT_INSTEAD}"
        return NoFormulaError(*self.error("model_type", problem + advice).args)

    def expect(self, **values: Any) -> None:
        """Raise if one of these keys asks for other work than transformers does, which ignores it.

        Other trainers may follow the key, so neither count is safe.
        """
        for key, value in values.items():
            if (given := self.get(key)) is not None and (given or None) != (value or None):
                raise self.error(
                    key,
                    f"is {given!r:.60}. transformers ignores this value, but other code may use "
                    "it, so perfd cannot tell the FLOPs",
                )

    def refuse(self, *keys: str) -> None:
        """Raise if one of these keys is set. They change the FLOPs in ways that are not counted."""
        for key in keys:
            if self.get(key):
                raise self.unsupported(key, "set")


def _is_whole(value: object) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())


def _as_mapping(source: Any, file_name: str) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    if callable(getattr(source, "to_dict", None)):
        return dict(source.to_dict())
    if hasattr(source, "config"):
        raise ConfigError(f"pass the {type(source).__name__}'s .config, not the model")
    if hasattr(source, "__dict__") and not isinstance(source, type):
        return {"model_type": getattr(source, "model_type", None), **vars(source)}
    raise ConfigError(
        f"a config must be an object, a dict, or the path of a {file_name} or of its folder, "
        f"not {type(source).__name__}"
    )


def _read(path: Path) -> Mapping[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        reraise_interrupt(error)
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(
            f"cannot read {path}: {cause}. perfd does not download a model by its name, so give a "
            "local path"
        ) from None
    if len(data) > _LARGEST_FILE_BYTES:
        raise ConfigError(f"{path} is too large to be a config")
    try:
        # Odd bytes can only be in strings, such as a path, and those do not matter here.
        values = json.loads(data.decode(json.detect_encoding(data), errors="replace"))
    except (ValueError, RecursionError) as error:
        reraise_interrupt(error)
        raise ConfigError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return values

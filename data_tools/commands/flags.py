"""Turns absl flags into frozen settings, and errors into one message and an exit status."""

import atexit
import errno
import gc
import importlib.metadata
import inspect
import io
import logging
import os
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, get_args, get_origin

from absl import flags

from data_tools.commands.help import help_text
from data_tools.errors import InputError, reading
from data_tools.io.text import read_text

PACKAGE = "prostate-biopsy-models"
_OBJECTS_PER_COLLECTION = 30_000
_LISTS = (tuple[Path, ...], tuple[str, ...], tuple[int, ...])  # Their flags may be repeated.
_UNSET = (None, "", [""])
_NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


def command(action: Callable[..., None]) -> Callable[..., int]:
    """Makes `main(argv=None)` from a function whose parameters are `Settings` dataclasses.

    Its docstring says what it does and then, after a blank line, gives an example.
    """
    kinds = [parameter.annotation for parameter in inspect.signature(action).parameters.values()]

    def main(argv: Sequence[str] | None = None) -> int:
        for stream in (sys.stdout, sys.stderr):
            # A Windows code page has no letters for most names.
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        arguments = list(sys.argv[1:] if argv is None else argv)
        values = _define(kinds)
        if {"-h", "--help", "--helpfull"} & set(arguments):
            print(help_text(inspect.getdoc(action) or "", kinds))
            return 0
        if "--version" in arguments:
            print(PACKAGE, importlib.metadata.version(PACKAGE))
            return 0
        _show_progress_messages()
        # Imports and tracing make many lasting objects, which would be scanned over and over.
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        if argv is None:
            atexit.register(gc.freeze)
        try:
            action(*_parse(kinds, values, arguments))
        except Exception as error:
            # Each library reports a full disk as an error of its own.
            if cause := next((one for one in _NO_ROOM if one in str(error)), None):
                print(f"{cause}. Make room, and run the command again.", file=sys.stderr)
            elif isinstance(error, InputError | OSError | flags.Error):
                print(error, file=sys.stderr)
            else:
                raise
            return 1
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            return 130
        return 0

    return main


def parse_flags(kinds: Sequence[type], arguments: Sequence[str]) -> list[Any]:
    return _parse(kinds, _define(kinds), arguments)


def _define(kinds: Sequence[type]) -> flags.FlagValues:
    values = flags.FlagValues()
    values.set_gnu_getopt()
    definers: dict[Any, Callable[..., Any]] = {
        bool: flags.DEFINE_bool,
        int: flags.DEFINE_integer,
        float: flags.DEFINE_float,
        tuple: flags.DEFINE_list,
    }
    for item in (item for kind in kinds for item in fields(kind)):
        kind = _without_none(item.type)
        if kind in _LISTS:
            define: Callable[..., Any] = flags.DEFINE_multi_string
        else:
            define = definers.get(get_origin(kind) or kind, flags.DEFINE_string)
        define(item.name, None, item.metadata["help"], flag_values=values)
    return values


def _parse(kinds: Sequence[type], values: flags.FlagValues, arguments: Sequence[str]) -> list[Any]:
    lists = {item.name for kind in kinds for item in fields(kind) if item.type in _LISTS}
    values(["", *(one for each in _by_flag(arguments, values, lists).values() for one in each)])
    needed = (item for kind in kinds for item in fields(kind) if item.default is MISSING)
    if missing := [item for item in needed if values[item.name].value in _UNSET]:
        lines = (f"--{item.name} is required: {item.metadata['help']}" for item in missing)
        raise InputError("\n".join(lines))
    return [kind(**{item.name: _value(item, values) for item in fields(kind)}) for kind in kinds]


def _by_flag(
    arguments: Sequence[str],
    values: flags.FlagValues,
    lists: set[str],
    opened: tuple[Path, ...] = (),
) -> dict[str, list[str]]:
    """The arguments that set each flag. Those given directly overrule those of any flag file."""
    inherited: dict[str, list[str]] = {}
    own: dict[str, list[str]] = {}
    for name, value in _names_and_values(arguments, values):
        if name == "flagfile":
            path = Path(value.strip()).expanduser()
            if path.resolve() in opened:
                raise InputError(f"{path}: includes itself.")
            inherited |= _by_flag(_flag_file(path), values, lists, (*opened, path.resolve()))
        elif (argument := f"--{name}={value}") not in own.setdefault(name, []):
            if own[name] and name not in lists:
                place = f"{opened[-1]}: " if opened else ""
                raise InputError(f"{place}{own[name][0]} and {argument} are both given. Keep one.")
            own[name].append(argument)
    return inherited | own


def _names_and_values(
    arguments: Sequence[str], values: flags.FlagValues
) -> Iterator[tuple[str, str]]:
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, value = argument.lstrip("-").partition("=")
        if not argument.startswith("-") or not name:
            raise InputError(f"Unexpected argument {argument!r}. Write flags as --name=value.")
        switch = name if name in values else name.removeprefix("no")
        if equals:
            yield name, value
        elif switch in values and values[switch].boolean:
            yield switch, str(switch == name).lower()
        elif (following := next(remaining, None)) is not None or name not in values:
            yield name, following or ""
        else:
            raise InputError(f"--{name}: needs a value.")


def _flag_file(path: Path) -> list[str]:
    """As absl reads it, but whichever editor saved it."""
    with reading(path, "a flag file"):
        lines = [line.strip() for line in read_text(path, "a flag file", 2**20).splitlines()]
    return [line for line in lines if line and not line.startswith(("#", "//"))]


def _value(item: Any, values: flags.FlagValues) -> Any:
    value = values[item.name].value
    if value in _UNSET:
        return item.default
    try:
        return _convert(_without_none(item.type), value)
    except ValueError as error:
        raise InputError(f"--{item.name}: {error}.") from error


def _convert(kind: Any, value: Any) -> Any:
    if kind is Path:
        return Path(value).expanduser()
    if kind in _LISTS:
        # A comma separates paths unless it is part of the name of one.
        whole = [one for one in value if kind == tuple[Path, ...] and one and Path(one).exists()]
        split = flags.ListParser().parse
        value = [part for one in value for part in ([one] if one in whole else split(one))]
    if get_origin(kind) is tuple:
        parts = get_args(kind)
        if Ellipsis not in parts and len(value) != len(parts):
            raise ValueError(f"needs {len(parts)} values, separated by commas")
        return tuple(_convert(parts[0], one) for one in value)
    return kind(value)


def _without_none(kind: Any) -> Any:
    return get_args(kind)[0] if isinstance(kind, types.UnionType) else kind


def _show_progress_messages() -> None:
    handler = logging.StreamHandler(sys.stderr)
    for package in ("data_tools", "cganmotion", "landmark_net"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)

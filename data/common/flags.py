"""Flag parsing: one dataclass defines command-line flags, recipe files and Python keywords."""

import argparse
import dataclasses
import io
import numbers
import os
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NoReturn, Self

import pydantic
from absl.flags import argparse_flags

from data.common.files import get_type_adapter, read_text
from data.common.flag_files import split_arguments
from data.errors import InputError, format_suggestions, prefix_errors

REQUIRED: Any = dataclasses.MISSING


def flag(default: Any, help: str, **settings: Any) -> Any:
    """Declares a field of a `Flags` dataclass.

    Args:
        settings: `aliases` (alternative flag names), `positional`, `repeated` (one value per
            occurrence of the flag), `local` (specific to the host, and not serialized),
            `legacy_value` (see `visrel.stored_options`), and `former_default` (see
            `visrel.training.resuming.keep_former_defaults`).
    """
    return dataclasses.field(default=default, metadata={"help": help, **settings})


def format_flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


class _ValidatedType(type):
    """Makes the constructor, and therefore `dataclasses.replace`, validate as `Flags.of` does."""

    def __call__(cls: Any, /, **flags: Any) -> Any:
        # Pydantic creates the instance without calling its class, so this does not recurse.
        return cls.of(**flags)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(metaclass=_ValidatedType):
    """The options of one command. Subclasses validate combinations in `__post_init__`.

    Attributes:
        released_aliases: maps command-line arguments of a paper's released code to their
            equivalents here.
        rejected_flags: maps the released flags that have no equivalent to advice for the user.
    """

    recipe_directory: ClassVar[Path | None] = None
    released_aliases: ClassVar[Mapping[str, str]] = {}
    rejected_flags: ClassVar[Mapping[str, str]] = {}
    __pydantic_config__: ClassVar = pydantic.ConfigDict(allow_inf_nan=False)

    @classmethod
    def of(cls, **flags: Any) -> Self:
        """Validates and converts keyword `flags`, which override those of the optional `recipe`."""
        flags = cls.expand_flag_files(flags)
        while cls.recipe_directory and (recipe := flags.pop("recipe", None)):
            flags = cls._read_flag_file(cls.list_recipes()[recipe]) | flags
        type_hints = {
            field.name: _unwrap_type_hint(field.type) for field in dataclasses.fields(cls)
        }
        for name, value in flags.items():
            if name not in type_hints:
                raise InputError(f"Unknown option {name!r}. {format_suggestions(name, type_hints)}")
            if typing.get_origin(type_hints[name]) is tuple and isinstance(
                value, str | Path | numbers.Real
            ):
                flags[name] = (value,)
            elif type_hints[name] is str and isinstance(value, Path):
                flags[name] = str(value)
        try:
            return get_type_adapter(cls).validate_python(flags)
        except pydantic.ValidationError as error:
            first_error = error.errors()[0]
            if not first_error["loc"]:
                raise first_error["ctx"]["error"] from None
            name = format_flag_name(str(first_error["loc"][0]))
            if first_error["type"] == "missing":
                raise InputError(f"{name} is required.") from None
            value = " ".join(str(first_error["input"]).splitlines())
            raise InputError(f"{name} {value}: {first_error['msg']}.") from None

    @classmethod
    def validate_early(cls, flags: dict[str, Any]) -> None:
        """Raises `InputError` for invalid `flags`, before a command starts its slow imports."""
        cls.of(**flags)

    @classmethod
    def start_preloading(cls, flags: dict[str, Any]) -> None:
        """May start to load, in the background, what a command needs after its slow imports."""

    @classmethod
    def list_recipes(cls) -> dict[str, Path]:
        paths = sorted(cls.recipe_directory.glob("*.flags")) if cls.recipe_directory else []
        return {path.stem: path for path in paths}

    @classmethod
    def expand_flag_files(cls, flags: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the explicit flags: `flags`, and those of the user's files that `recipe` names.

        In the result, `recipe` is absent or names one of the package's own recipes. A file's
        `--recipe` path is relative to that file, or else to the working directory.
        """
        flags = dict(flags)
        paths: list[Path] = []
        while cls.recipe_directory and (recipe := flags.pop("recipe", None)):
            if str(recipe) in cls.list_recipes():
                return flags | {"recipe": str(recipe)}
            candidates = [*(path.parent / str(recipe) for path in paths[-1:]), Path(str(recipe))]
            path = next(filter(os.path.isfile, candidates), None)
            if path is None:
                location = f"{paths[-1]}: " if paths else ""
                raise InputError(
                    f"{location}--recipe {recipe} is neither a file nor one of "
                    f"{', '.join(cls.list_recipes())}."
                )
            if any(map(path.samefile, paths)):
                raise InputError(f"{path} includes itself through --recipe.")
            paths.append(path)
            flags = cls._read_flag_file(path) | flags
        return flags

    @classmethod
    def _read_flag_file(cls, path: Path) -> dict[str, Any]:
        text = read_text(path)
        with prefix_errors(path):
            flags = cls.parse(split_arguments(text), add_help=False)
        if not flags:
            raise InputError(f"{path} contains no flags.")
        return flags

    @classmethod
    def parse(
        cls, arguments: Sequence[str], description: str | None = None, add_help: bool = True
    ) -> dict[str, Any]:
        """Returns the flags that `arguments` set explicitly, without defaults."""
        parser = _Parser(
            prog=_get_command_name(),
            usage="%(prog)s [flags]",
            description=description,
            argument_default=argparse.SUPPRESS,
            add_help=add_help,
            allow_abbrev=False,
            inherited_absl_flags=None,
        )
        if cls.recipe_directory:
            names = ", ".join(cls.list_recipes())
            parser.add_argument(
                "--recipe", help=f"{names}, or a flag file; explicit flags override it"
            )
        for field in dataclasses.fields(cls):
            _add_flag(parser, field)
        arguments = cls.translate_released_arguments(list(map(_normalize_flag_name, arguments)))
        return vars(parser.parse_intermixed_args(arguments))

    @classmethod
    def translate_released_arguments(cls, arguments: Sequence[str]) -> list[str]:
        """Applies `released_aliases`, or raises one `InputError` for all `rejected_flags`."""
        partitions = [argument.partition("=") for argument in arguments]
        names_by_advice: dict[str, list[str]] = {}
        for name in dict.fromkeys(name for name, _, _ in partitions):
            if name in cls.rejected_flags:
                names_by_advice.setdefault(cls.rejected_flags[name], []).append(name)
        if names_by_advice:
            sentences = (f"{', '.join(names)}: {text}." for text, names in names_by_advice.items())
            raise InputError(f"Unsupported flags of the released code. {' '.join(sentences)}")
        return [
            cls.released_aliases.get(name, name) + equals + value
            for name, equals, value in partitions
        ]

    def serialize_options(self) -> dict[str, Any]:
        """Returns the values of all fields that are not `local`, as JSON types."""
        local_names = {
            field.name for field in dataclasses.fields(self) if field.metadata.get("local")
        }
        return get_type_adapter(type(self)).dump_python(self, mode="json", exclude=local_names)

    def _set_defaults(self, **values: Any) -> None:
        """Sets the fields that are None to `values`. Call it from `__post_init__`."""
        for name, value in values.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, value)


class _Parser(argparse_flags.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")


def _get_command_name() -> str | None:
    if command_name := getattr(sys.modules["__main__"], "__command_name__", None):
        return command_name  # Set by the `visrel` command.
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return f"python -m {spec.name.removesuffix('.__main__')}" if spec else None


def _normalize_flag_name(argument: str) -> str:
    name, equals, value = argument.partition("=")
    return name.replace("_", "-") + equals + value if argument.startswith("--") else argument


def _unwrap_type_hint(type_hint: Any) -> Any:
    """Strips `Annotated[...]` and `| None`."""
    if typing.get_origin(type_hint) in (typing.Annotated, typing.Union, types.UnionType):
        return _unwrap_type_hint(typing.get_args(type_hint)[0])
    return type_hint


def _add_flag(parser: argparse.ArgumentParser, field: dataclasses.Field[Any]) -> None:
    type_hint = _unwrap_type_hint(field.type)
    metadata: Mapping[str, Any] = field.metadata
    text = metadata["help"].replace("%", "%%")
    if field.default is REQUIRED:
        text += " (required)"
    elif field.default not in (None, ()):
        default_values = field.default if isinstance(field.default, tuple) else [field.default]
        text += f" (default: {' '.join(map(str, default_values))})"
    if metadata.get("positional"):
        parser.add_argument(field.name, nargs="*", help=text)
        return

    settings: dict[str, Any] = {"metavar": "PATH" if type_hint is Path else "X"}
    if type_hint is bool:
        settings = {"action": argparse.BooleanOptionalAction}
    elif typing.get_origin(type_hint) is Literal:
        choices = typing.get_args(type_hint)
        settings = {"choices": choices, "type": type(choices[0])}
    elif typing.get_origin(type_hint) is tuple:
        settings |= {"action": "append"} if metadata.get("repeated") else {"nargs": "+"}
    parser.add_argument(
        format_flag_name(field.name), *metadata.get("aliases", ()), help=text, **settings
    )


def run_command(command: Callable[..., object], options_type: type[Flags]) -> None:
    """Calls `command` with the explicit flags as keywords. Invalid input exits with one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        summary = (command.__doc__ or "").partition("\n")[0]
        command(**options_type.parse(sys.argv[1:], summary))
    except (InputError, ImportError) as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(
            f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}"
        )
    except KeyboardInterrupt:
        sys.exit(130)

"""Rewrites the generated part of each reference page: `python docs/generate.py`."""

import ast
import enum
import inspect
import json
import typing
from collections.abc import Iterator
from pathlib import Path

import msgspec
import typer.main
from msgspec import inspect as types

from clearline.cli.app import app
from clearline.site import config

REFERENCE = Path(__file__).parent / "reference"
MARK = "<!-- Everything below is written by docs/generate.py. -->\n"
TYPE_WORDS = {
    types.StrType: "text",
    types.IntType: "whole number",
    types.FloatType: "number",
    types.BoolType: "true or false",
    types.CustomType: "path",
    types.DictType: "table of text",
}
NAMED_TYPES = {"Secret": "secret", "DecisionRules": "decision rules"}
SITE_OPTIONS = {"--site", "--address", "--name"}
LARGEST_NUMBER = 1e9


def table(columns, rows):
    lines = [columns, ["---"] * len(columns), *rows]
    return "".join(
        "| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines
    )


def field_comments():
    """The comment that ends each field's line, by class and field."""
    source = inspect.getsource(config)
    lines = source.splitlines()
    return {
        (struct.name, field.target.id): lines[field.end_lineno - 1].partition("  # ")[2]
        for struct in ast.parse(source).body
        if isinstance(struct, ast.ClassDef)
        for field in struct.body
        if isinstance(field, ast.AnnAssign)
    }


def type_words(kind):
    match kind:
        case types.UnionType():
            words = (type_words(one) for one in kind.types if not isinstance(one, types.NoneType))
            return " or ".join(dict.fromkeys(words))
        case types.LiteralType():
            return ", ".join(f"`{value}`" for value in kind.values)
        case types.VarTupleType():
            return f"list of {type_words(kind.item_type)}".replace("of table", "of tables")
        case types.StructType():
            return NAMED_TYPES.get(kind.cls.__name__, "table")
        case types.StrType() if kind.pattern:
            return "digest" if "sha256" in kind.pattern else "token"
        case types.IntType() | types.FloatType():
            bounds = {">": kind.gt, "≥": kind.ge, "≤": kind.le}
            limits = [
                f"{s} {n:g}" for s, n in bounds.items() if n is not None and n < LARGEST_NUMBER
            ]
            return f"{TYPE_WORDS[type(kind)]} {', '.join(limits)}".strip()
    return TYPE_WORDS[type(kind)]


def default_words(field):
    default = field.default
    if field.required:
        return "required"
    if default in (None, (), "", msgspec.NODEFAULT) or isinstance(default, msgspec.Struct):
        return ""
    return f"`{json.dumps(default, default=str)}`"


def tables_within(kind, key) -> Iterator[tuple[str, types.StructType]]:
    if isinstance(kind, types.VarTupleType):
        yield from tables_within(kind.item_type, f"{key}[]")
    elif isinstance(kind, types.UnionType):
        for one in kind.types:
            yield from tables_within(one, key)
    elif isinstance(kind, types.StructType) and kind.cls.__name__ not in NAMED_TYPES:
        yield key, kind


def key_sections(key, struct, comments) -> Iterator[str]:
    title = f"`{key}`" if key else "Top level"
    rows = []
    if struct.tag:
        title += f", a {struct.tag}"
        rows.append([f"`{struct.tag_field}`", f"`{struct.tag}`", "required", ""])
    for field in struct.fields:
        inherited = (comments.get((owner.__name__, field.name)) for owner in struct.cls.__mro__)
        meaning = next(filter(None, inherited), "")
        row = [f"`{field.encode_name}`", type_words(field.type), default_words(field), meaning]
        if row[1:] != ["table", "", ""]:  # it has a section of its own, and nothing to add here
            rows.append(row)
    yield f"### {title}\n\n" + table(["Key", "Type", "Default", "Meaning"], rows)
    for field in struct.fields:
        for inner in tables_within(field.type, f"{key}.{field.encode_name}".lstrip(".")):
            yield from key_sections(*inner, comments)


def written(parameter):
    """As it is typed: `SITE_FILE`, `--force` or `--output, -o OUTPUT`."""
    value = parameter.metavar or parameter.name.rstrip("_").upper()
    if parameter.param_type_name != "option":
        return value
    names = ", ".join(parameter.opts + parameter.secondary_opts)
    return names if parameter.is_flag else f"{names} {value}"


def choices_of(kind):
    if typing.get_origin(kind) is typing.Literal:
        return list(typing.get_args(kind))
    if isinstance(kind, enum.EnumType):
        return [member.value for member in kind]
    return [choice for inner in typing.get_args(kind) for choice in choices_of(inner)]


def parameter_line(parameter, kind):
    words = [parameter.help]
    if any(choice not in parameter.help for choice in choices_of(kind)):
        words.append("One of " + ", ".join(f"`{choice}`" for choice in choices_of(kind)) + ".")
    if default := getattr(parameter.default, "value", parameter.default):
        words.append(f"Default: `{default}`.")
    return f"- `{written(parameter)}`: {' '.join(words)}\n"


def usage(name, parameters):
    words = [name]
    for one in parameters:
        if one.required:
            words.append(written(one).rpartition(", ")[2])
        elif one.param_type_name != "option" or one.name == "as_json":
            words.append(f"[{written(one)}]")
    return " ".join(words)


def command_sections(name, command) -> Iterator[str]:
    if hasattr(command, "commands"):
        for word, inner in command.commands.items():
            if not inner.hidden:
                yield from command_sections(f"{name} {word}", inner)
        return
    parameters = [one for one in command.params if not one.hidden]
    finds_a_site = SITE_OPTIONS.issubset(one.opts[0] for one in parameters)
    if finds_a_site:
        parameters = [one for one in parameters if one.opts[0] not in SITE_OPTIONS]
    title = usage(name, parameters) + (" [SITE OPTIONS]" if finds_a_site else "")
    yield f"### `{title}`\n\n{inspect.cleandoc(command.help or '')}\n"
    kinds = typing.get_type_hints(command.callback)
    if explained := [one for one in parameters if one.help and one.name != "as_json"]:
        yield "".join(parameter_line(one, kinds[one.name]) for one in explained)


def pages():
    """Each page as it should be: its own opening, and the rest from the code."""
    sections = {
        REFERENCE / "site-file.md": key_sections(
            "", types.type_info(config.SiteConfig), field_comments()
        ),
        REFERENCE / "commands.md": command_sections("clearline", typer.main.get_command(app)),
    }
    return {
        path: "\n".join([path.read_text("utf-8").partition(MARK)[0] + MARK, *parts])
        for path, parts in sections.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")

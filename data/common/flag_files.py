"""Splits the text of a flag file into command-line arguments."""

import re

from data.errors import InputError

_LINE_CONTINUATION = re.compile(r"\\[ \t]*$", re.MULTILINE)
# A backslash before a flag or a comment ends a Windows path, and does not escape the space.
_QUOTED = re.compile(r""""([^"\n]*)"|'([^'\n]*)'|\\( )(?!\s*(?:--|#))""")
_TOKEN = re.compile(
    rf"""#.*|(?P<argument>(?:{_QUOTED.pattern}|[^\s"'])+)|(?P<unclosed_quote>["'].*)"""
)


def split_arguments(text: str) -> list[str]:
    """Splits at whitespace, except within quotes or after a backslash.

    As in a shell, `#` starts a comment only at the start of an argument, and a line may end with a
    backslash. Any other backslash is literal, which `shlex` cannot combine with those rules.
    """
    if "\0" in text:
        raise InputError("The file contains a NUL character. Save it as UTF-8 text.")
    arguments = []
    for token in _TOKEN.finditer(_LINE_CONTINUATION.sub("", text)):
        if token["unclosed_quote"]:
            raise InputError(f"The quotation mark in {token['unclosed_quote']!r} is not closed.")
        if token["argument"]:
            arguments.append(_QUOTED.sub(r"\1\2\3", token["argument"]))
    return arguments

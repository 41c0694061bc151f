"""Formatting text for messages."""

import re


def pluralize(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def escape_lines(text: str) -> str:
    """Escape every control character but the newline."""
    return "\n".join(map(escape_control_characters, text.split("\n")))


def escape_control_characters(text: str) -> str:
    """File names and ids are untrusted, so a terminal must show their control codes and not execute them."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which JSON allows and UTF-8 does not."""
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)

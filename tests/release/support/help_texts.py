"""Reads a program's subcommands and options from its --help."""

import re
import subprocess
from pathlib import Path

SUBCOMMANDS = re.compile(r"^Commands:\n((?: .*\n)+)", re.MULTILINE)
SUBCOMMAND = re.compile(r"^  (\S+)", re.MULTILINE)
# An option's line, and the lines up to the next option. A description is indented further than an option.
OPTION = re.compile(r"^ {2,6}(-[\w-]+(?:, -[\w-]+)*)(.*\n(?:(?! {2,6}-).*\n)*)", re.MULTILINE)


def describe(folder: Path, words: list[str]) -> set[str]:
    """The subcommands below `words`, and all their options, each with its variable and its possible values."""
    command = [str(folder / words[0]), *words[1:], "--help"]
    text = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    prefix = " ".join(words)
    parts = {prefix}
    for flags, description in OPTION.findall(text):
        for flag in flags.split(", "):
            parts.add(f"{prefix} {flag}")
            parts.update(f"{prefix} {flag} {value}" for value in possible_values(description))
            parts.update(f"{prefix} {flag} ${name}" for name in re.findall(r"\[env: (\w+)", description))
    for listing in SUBCOMMANDS.findall(text):
        for name in SUBCOMMAND.findall(listing):
            if name != "help":
                parts |= describe(folder, [*words, name])
    return parts


def possible_values(description: str) -> list[str]:
    """clap lists them on one line, or one a line if they have descriptions."""
    if one_line := re.search(r"\[possible values: (.*?)\]", description):
        return one_line[1].split(", ")
    _, _, listing = description.partition("Possible values:")
    return re.findall(r"^ +- ([\w-]+)", listing, re.MULTILINE)

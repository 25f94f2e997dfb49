"""The signatures and flags in docs/reference.md, as the code gives them. `python -m tests.reference` rewrites them."""

import textwrap
from itertools import groupby
from pathlib import Path

import typer

from headwise.cli import app
from tests.checkpoints.interface import MODULES, bare_signature, public_callables

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
START = "## Signatures\n"
CALLED_BY_LIBRARIES = (".extra_repr", ".is_custom_code")


def signature_line(name, thing):
    """A method is shown without `self`."""
    signature = bare_signature(thing)
    parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "self"]
    return f"{name}{signature.replace(parameters=parameters)}".replace("'", '"').replace(", ", ",\n")


def usage_line(name, command):
    words = [f"headwise {name}"]
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            word = parameter.name.upper() + "..." * (parameter.nargs == -1)
        else:
            word = " | ".join([*parameter.opts, *parameter.secondary_opts])
            if not parameter.is_flag:
                word += " VALUE" if parameter.default in (None, "") else f" {parameter.default}"
        words.append(word if parameter.required else f"[{word}]")
    return "\n".join(words)


def block(language, entries):
    """An entry's lines are joined, and broken again only where one of them ended."""
    unbreakable = (entry.replace(" ", "\0").replace("\n", " ") for entry in entries)
    lines = (textwrap.fill(entry, 112, subsequent_indent="    ", break_on_hyphens=False) for entry in unbreakable)
    return "\n".join([f"```{language}", *lines, "```\n"]).replace("\0", " ")


def home_of(name):
    return max((module for module in MODULES if name.startswith(f"{module}.")), key=len)


def generated():
    parts = [START]
    for home, found in groupby(public_callables(), lambda pair: home_of(pair[0])):
        shown = ((name.removeprefix(f"{home}."), thing) for name, thing in found)
        entries = [signature_line(name, thing) for name, thing in shown if not name.endswith(CALLED_BY_LIBRARIES)]
        parts += [f"### {home}\n", block("py", entries)]
    commands = typer.main.get_command(app).commands
    parts += ["## Flags\n", "A flag is shown with its default, where it has one.\n"]
    return "\n".join([*parts, block("text", (usage_line(*pair) for pair in commands.items()))])


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(START)[0].rstrip() + "\n\n" + generated())

"""The signatures and flags in docs/reference.md, as the code gives them. `python -m tests.reference` rewrites them."""

import importlib
import inspect
import textwrap
from itertools import groupby
from pathlib import Path

import typer

from headwise.cli import app

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
START = "## Signatures\n"
MODULES = ("headwise", "headwise.masks", "headwise.compat", "headwise.mlx", "headwise.distributed")
CALLED_BY_LIBRARIES = (".extra_repr", ".is_custom_code")


def public_callables():
    """Each public function, class and method of ours, by its dotted name."""
    for home in MODULES:
        module = importlib.import_module(home)
        for name in module.__all__:
            if callable(thing := getattr(module, name)):
                yield f"{home}.{name}", thing
            if isinstance(thing, type):
                for member, _ in inspect.getmembers(thing, inspect.isroutine):
                    is_ours = str(getattr(getattr(thing, member), "__module__", "")).startswith("headwise")
                    if is_ours and (member == "__call__" or not member.startswith("_")):
                        yield f"{home}.{name}.{member}", getattr(thing, member)


def bare_signature(thing):
    """With no annotations."""
    parameters = inspect.signature(thing).parameters.values()
    return inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])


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

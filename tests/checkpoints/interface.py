"""The public interface as plain values: signatures, command-line flags and operator schemas."""

import importlib
import inspect

import torch
import typer

import headwise as hw
from headwise.cli import app

MODULES = ("headwise", "headwise.masks", "headwise.compat", "headwise.mlx", "headwise.distributed")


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


def commands():
    """Each command's arguments by position, and its flags by every spelling."""
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        keys = {f"argument {number}": parameter for number, parameter in enumerate(arguments)}
        for option in (parameter for parameter in command.params if parameter not in arguments):
            keys |= dict.fromkeys([*option.opts, *option.secondary_opts], option)
        found[name] = {key: _describe(parameter) for key, parameter in keys.items()}
    return found


def _describe(parameter):
    values = "switch" if getattr(parameter, "is_flag", False) else "many" if parameter.multiple else parameter.nargs
    return f"takes {values}, " + ("required" if parameter.required else f"default {parameter.default}")


def operators():
    hw.explain(*[torch.ones(1, 2, 4)] * 3)
    importlib.import_module("headwise.backends.flex")
    return sorted(str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("headwise::"))


def describe_interface():
    signatures = {name: str(bare_signature(thing)) for name, thing in public_callables()}
    return {"signatures": signatures, "commands": commands(), "operators": operators()}

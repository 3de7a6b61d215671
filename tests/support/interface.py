"""The public interface as plain data, in the form of samples/release-0.1/interface.json."""

import argparse
import inspect
import typing

from pydantic import BaseModel

from vit2d import models
from vit2d.engine import cli
from vit2d.engine.config import shipped_configs
from vit2d.engine.config.schema import Config


def parameters(function):
    return [
        {"name": p.name, "kind": p.kind.name, "default": None if p.default is p.empty else repr(p.default)}
        for p in inspect.signature(function).parameters.values()
    ]


def signatures():
    """Of every public name, and of the documented methods."""
    found = {name: getattr(models, name) for name in models.__all__ if name != "InputError"}
    for name, kind in list(found.items()):
        if hasattr(kind, "forward"):
            found[f"{name}.forward"] = kind.forward
    found |= {f"Grid.{name}": getattr(models.Grid, name) for name in ("split", "shard")}
    for name in ("forward_features", "no_weight_decay", "group_matcher"):
        found[f"VisionTransformer2D.{name}"] = getattr(models.VisionTransformer2D, name)
    found["cli.main"] = cli.main
    return {name: parameters(function) for name, function in found.items()}


def _choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for inner in typing.get_args(annotation) for choice in _choices(inner)]


def config_keys(section=Config, prefix=""):
    keys = {}
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            keys |= config_keys(type(field.default), f"{name}.")
        else:
            keys[prefix + name] = {"default": repr(field.default), "choices": _choices(field.annotation)}
    return keys


def flags():
    commands = next(
        action for action in cli.options.build_parser()._actions if isinstance(action, argparse._SubParsersAction)
    )
    return {
        f"{command} {flag}": {
            "default": repr(action.default),
            "nargs": action.nargs,
            "required": action.required,
            "choices": list(action.choices or []),
        }
        for command, parser in commands.choices.items()
        for action in parser._actions
        for flag in action.option_strings or [action.dest]
    }


def architectures():
    return {name: vars(models.registry.outline(name).architecture) for name in models.list_models()}


def interface():
    return {
        "signatures": signatures(),
        "config": config_keys(),
        "flags": flags(),
        "configs": shipped_configs(),
        "models": architectures(),
        "defaults": vars(models.architecture.Architecture()),
    }

"""Options from the shell, from Python, from --config and from a run that resumes, by one set of rules."""

import argparse
import difflib
import json
import numbers
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml

from ppo_support.errors import UserError, explained
from ppo_support.options import Options, flag

SOURCES = ("model", "reward", "reward_base", "prompts", "eval_prompts")  # their content decides a resume
RATES = ("lr", "critic_lr", "kl_coef")
# These change only a run's length, its watching, or its rounding.
CHANGEABLE = {"out", "resume", "steps", "eval_every", "save_every", "report_to", "device", "precision"}
CHANGEABLE |= {"micro_batch_tokens", "gradient_checkpointing", "compile", "plain", *SOURCES, *RATES}
RECORDS = ("versions", "algorithm", "started")  # in a run's config.json, beside the options
OBJECT = "<object>"  # stands there for what was handed to train()
TRUTH = {"true": True, "yes": True, "t": True, "y": True, "1": True}
TRUTH |= {"false": False, "no": False, "f": False, "n": False, "0": False}


def add_options(parser: Any, options_class: type[Options], names: Iterable[str] | None = None) -> None:
    """Only what is given will be in the result, as text: `resolve_options` does the rest."""
    section = parser
    for item in (item for item in fields(options_class) if names is None or item.name in names):
        if item.metadata["group"] and names is None:
            section = parser.add_argument_group(item.metadata["group"])
        default, kind = item.metadata["default"], get_origin(item.type) or item.type
        shown = (
            "" if default in (None, "", [], {}) else f" (default: {default[0] if kind is list else default})"
        )
        kwargs: dict[str, Any] = {"help": item.metadata["help"] + shown, "default": argparse.SUPPRESS}
        if kind is bool:
            section.add_argument(flag(item.name), nargs="?", const=True, metavar="BOOL", **kwargs)
            kwargs |= {"dest": item.name, "help": "turns it off" if default else argparse.SUPPRESS}
            section.add_argument(flag(f"no_{item.name}"), action="store_false", **kwargs)
        else:
            kwargs |= {"nargs": "+", "action": "extend"} if kind is list else {}
            kwargs |= {"choices": get_args(item.type)} if kind is Literal else {}
            section.add_argument(flag(item.name), **kwargs)


def parse_arguments(options_class: type[Options] = Options, argv: list[str] | None = None) -> dict[str, Any]:
    description = "Without --prompts and --reward this runs the built-in task: see docs/usage.md."
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument(
        "--config", default=argparse.SUPPRESS, help="options in JSON or YAML; flags override it"
    )
    add_options(parser, options_class)
    return vars(parser.parse_args(argv))


def as_type(value: Any, kind: Any) -> Any:
    origin, members = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        for member in members:
            with suppress(ValueError, TypeError):
                return as_type(value, member)
    elif origin is list:
        return [as_type(each, members[0]) for each in (value if isinstance(value, list | tuple) else [value])]
    elif origin is dict:
        return as_type(json.loads(value if isinstance(value, str) else json.dumps(value)), dict)
    elif kind is bool:
        return TRUTH[str(value).lower()]
    elif kind in (int, float) and isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        if isinstance(value, str) or kind is float or value == int(value):  # type: ignore[call-overload]
            return kind(value)
    elif kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    elif value in members or type(value) is kind:
        return value
    raise ValueError


def checked(options_class: type[Options], given: dict[str, Any], where: str = "") -> dict[str, Any]:
    kinds, values = {item.name: item.type for item in fields(options_class)}, {}
    for key, value in given.items():
        if (name := str(key).lstrip("-").replace("-", "_")) not in kinds:
            nearest = difflib.get_close_matches(name.replace("learning_rate", "lr"), kinds, 1, 0)[0]
            raise UserError(f"{where}there is no option {key!r}. The nearest is {nearest!r}")
        try:
            values[name] = as_type(value, kinds[name])
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            kind = str(kinds[name]).replace("typing.", "").removeprefix("<class '").removesuffix("'>")
            raise UserError(f"{where}{flag(name)} must be {kind}, not {value!r:.200}") from error
    return values


def read_config(path: Path) -> dict[str, Any]:
    with explained(f"cannot read {path}"):
        data = path.read_bytes()
        config = json.loads(data) if path.suffix.lower() == ".json" else yaml.safe_load(data)
    if not isinstance(config, dict):
        raise UserError(f"{path} must map options to values")
    if "versions" in config and "normalize" not in config:  # format 1, whose runs had these settings
        config |= {"normalize": "advantages", "critic_layers": "all", "reward": [config["reward"]]}
    return config


def options_in(path: Path, options_class: type[Options]) -> dict[str, Any]:
    config = read_config(path)
    dropped = (*RECORDS, "out", "resume") if "versions" in config else ()  # a run's own
    return checked(options_class, {key: config[key] for key in config if key not in dropped}, f"{path}: ")


def resolve_options(options_class: type[Options], given: dict[str, Any]) -> tuple[Options, dict[str, Any]]:
    """The options, and the objects that stand in for some of them."""
    given, objects = dict(given), {}
    for name in ("model", "tokenizer", "prompts", "eval_prompts"):
        if not isinstance(given.get(name), str | os.PathLike | None):
            objects[name], given[name] = given[name], OBJECT
    if given.pop("tokenizer", None) not in (None, OBJECT) or (
        "model" in objects and "tokenizer" not in objects
    ):
        raise UserError("a model that is handed in needs its tokenizer, as an object too")
    if (rewards := given.get("reward")) is not None:
        rewards = rewards if isinstance(rewards, list | tuple) else [rewards]
        objects["reward"] = {i: each for i, each in enumerate(rewards) if callable(each)}
        given["reward"] = [OBJECT if callable(each) else each for each in rewards]
    config = given.pop("config", None)
    given = (options_in(Path(config), options_class) if config else {}) | checked(options_class, given)
    for name in given.keys() & SOURCES:
        given[name] = list(map(absolute, given[name])) if name == "reward" else absolute(given[name])

    if given.get("resume"):
        if not (path := Path(given.get("out", ""), "config.json")).exists() or "out" not in given:
            raise UserError(f"--resume needs --out with a run's folder, but {path} does not exist")
        saved = vars(options_class(**options_in(path, options_class)))
        if conflicts := [name for name in given if name not in CHANGEABLE and given[name] != saved[name]]:
            was = ", ".join(f"{flag(name)} {saved[name]}" for name in conflicts)
            raise UserError(f"the run was started with {was}, which --resume cannot change")
        options = options_class(**saved | given)
    else:
        options = options_class(**options_class.defaults_for(given) | given)
    needed = [name for name in SOURCES if getattr(options, name) == OBJECT and name not in objects]
    if needed := needed + ["reward"] * (options.reward.count(OBJECT) > len(objects.get("reward", ()))):
        raise UserError(f"that run was handed its {' and '.join(needed)} in Python: give the same to train()")
    return options, objects


def absolute(source: str | None) -> str | None:
    """Local paths become absolute, so that a run resumes from any folder. Hub ids stay."""
    path, colon, function = source.rpartition(":") if source and ".py:" in source else (source, "", "")
    return f"{Path(path).resolve()}{colon}{function}" if path and os.path.exists(path) else source

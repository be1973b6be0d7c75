"""An MkDocs hook that writes `docs/settings.md` from the methods' settings classes and their docstrings."""

import json
from collections import defaultdict
from pathlib import Path

import griffe

from pyro_vt.algorithms.inference import InferenceSettings
from pyro_vt.core.method import Method
from pyro_vt.experiments.experiment import METHODS

PAGE = Path(__file__).parents[1] / "settings.md"
OPENING = """# Settings

<!-- `make docs` writes this page from the docstrings of the settings classes. Edit those. -->

Pass a setting as a keyword of `vt.Agent`, in a configuration, or with `--set`. Sources from a built-in
family bring that family's own values for the paper's methods and the baselines, which replace the defaults
below. `agent.settings` shows those in force. [Choosing a method](methods.md) says which ones to try first.
"""


def meanings(settings_type):
    found = {}
    for base in reversed(settings_type.__mro__):
        if base.__module__.startswith("pyro_vt"):
            for section in griffe.Docstring(base.__doc__).parse("google", warnings=False):
                if section.kind is griffe.DocstringSectionKind.attributes:
                    found |= {entry.name: " ".join(entry.description.split()) for entry in section.value}
    return {name: found[name].replace("``", "`") for name in settings_type.model_fields}


def defaults_cell(by_method):
    """Give the commonest value, and then the exceptions."""
    groups = defaultdict(list)
    for name, value in by_method.items():
        groups["none" if value is None else f"`{json.dumps(value)}`"].append(f"`{name}`")
    usual, *others = sorted(groups, key=lambda value: -len(groups[value]))
    return "; ".join([usual, *(f"{value} for {', '.join(groups[value])}" for value in others)])


def section(methods):
    values = {name: dict(method.settings({})) for name, method in methods.items()}
    lines = [f"## {', '.join(methods)}", "", "| Setting | Default | Meaning |", "|---|---|---|"]
    described = {
        k: x for method in methods.values() for k, x in meanings(method.learner.settings_type).items()
    }
    for setting, meaning in described.items():
        own = {name: x[setting] for name, x in values.items() if setting in x}
        only = "" if len(own) == len(methods) else f" (only {', '.join(f'`{name}`' for name in own)})"
        lines.append(f"| `{setting}` | {defaults_cell(own)} | {meaning}{only} |")
    return "\n".join(lines) + "\n"


def on_pre_build(config):
    kin = defaultdict(
        dict
    )  # Methods whose settings share a first field, past the common ones, share a table.
    common = {"replay_size", *InferenceSettings.model_fields}
    for name in METHODS:
        method = Method.named(name, METHODS)
        own = [setting for setting in method.setting_names if setting not in common]
        if own:
            kin[name if name == "fvt" else own[0]]["C-mgvt" if name == "mgvt" else name] = method
    text = "\n".join([OPENING, *map(section, kin.values())])
    if not PAGE.exists() or PAGE.read_text(encoding="utf-8") != text:
        PAGE.write_text(text, encoding="utf-8")

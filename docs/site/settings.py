"""An MkDocs hook that writes `docs/settings.md` from the methods' settings classes and their docstrings."""

import json
from collections import defaultdict
from pathlib import Path

import griffe

from pyro_vt.core.method import Method
from pyro_vt.experiments.experiment import METHODS

PAGE = Path(__file__).parents[1] / "settings.md"
OPENING = """# Settings

<!-- `make docs` writes this page from the settings classes. -->

Pass a setting as a keyword of the agent, in a configuration, or with `--set`. Each is listed with its
default, under the methods that take it. Built-in sources bring their own defaults for the paper's methods and
the baselines; `agent.settings` shows those in force.
"""


def meanings(settings_type):
    found = {}
    for base in reversed(settings_type.__mro__):
        if base.__module__.startswith("pyro_vt"):
            for section in griffe.Docstring(base.__doc__).parse("google", warnings=False):
                if section.kind is griffe.DocstringSectionKind.attributes:
                    found |= {entry.name: " ".join(entry.description.split()) for entry in section.value}
    return {name: found[name].replace("``", "`") for name in settings_type.model_fields}


def entry(setting, meaning, defaults):
    """Give a setting with its commonest default, and then the exceptions."""
    groups = defaultdict(list)
    for name, value in defaults.items():
        groups[json.dumps(value) if isinstance(value, str) else repr(value)].append(f"`{name}`")
    usual, *others = sorted(groups, key=lambda value: -len(groups[value]))
    exceptions = "".join(f" (`{value}` for {', '.join(groups[value])})" for value in others)
    return f"- `{setting}={usual}`{exceptions}: {meaning}\n"


def on_pre_build(config):
    defaults = defaultdict(dict)
    for name in METHODS:
        method = Method.named(name, METHODS)
        values = dict(method.settings({}))
        for setting, meaning in meanings(method.learner.settings_type).items():
            defaults[setting, meaning]["C-mgvt" if name == "mgvt" else name] = values[setting]

    sections = defaultdict(str)
    for (setting, meaning), by_method in defaults.items():
        sections[", ".join(by_method)] += entry(setting, meaning, by_method)
    text = "\n".join([OPENING, *(f"## {methods}\n\n{entries}" for methods, entries in sections.items())])
    if not PAGE.exists() or PAGE.read_text(encoding="utf-8") != text:
        PAGE.write_text(text, encoding="utf-8")

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import pyro_vt as vt

ROOT = Path(__file__).parents[1]

LAYERS = [
    {"envs", "models", "guides", "core", "presets"},
    {"families", "inference", "logs"},
    {"sources", "theory"},
    {"learners"},
    {"agents"},
    {"inspection"},
    {"plots"},
    {"hierarchy"},
    {"experiments"},
    {"report", "reproduce"},
    {"cli"},
]

# The public classes' convenience methods, and the table of methods, import these when they are called.
DELEGATIONS = {
    "core/history.py": {"inspection", "plots"},
    "sources/sources.py": {"agents", "inspection"},
    "agents/agent.py": {"inspection"},
    "agents/base.py": {"inspection"},
    "agents/methods.py": {"hierarchy"},
    "experiments/results.py": {"report"},
}


def imported_packages(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.split(".")[0]


@pytest.mark.parametrize(
    ("folder", "libraries"),
    [("envs", {"numpy", "gymnasium"}), ("models", {"torch", "pyro"}), ("guides", {"torch", "pyro"})],
)
def test_the_outer_folders_import_only_their_own_libraries(folder, libraries):
    assert set(imported_packages(folder)) - sys.stdlib_module_names == libraries


def named_sub_packages(nodes):
    """Name the sub-packages that imports among `nodes`, and strings like ``module:name``, refer to."""
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [prefix + alias.name for alias in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names = [node.value]
        else:
            continue
        yield from (found[1] for name in names if (found := re.match(r"pyro_vt\.(\w+)", name)))


def upward_imports(nodes_of):
    height = {name: level for level, layer in enumerate(LAYERS) for name in layer}
    upward = {}
    for package in (ROOT / "pyro_vt").iterdir():
        for path in package.rglob("*.py"):
            named = named_sub_packages(nodes_of(ast.parse(path.read_text(encoding="utf-8"))))
            if above := {x for x in named if x != package.name and height[x] >= height[package.name]}:
                upward[path.relative_to(package.parent).as_posix()] = above
    return upward


def test_sub_packages_load_only_layers_below_their_own():
    assert upward_imports(lambda module: module.body) == {}


def test_only_the_listed_modules_delegate_upward_when_called():
    assert upward_imports(ast.walk) == DELEGATIONS


def test_type_checkers_see_the_names_that_load_lazily():
    tree = ast.parse(Path(vt.__file__).read_text(encoding="utf-8"))
    shown = {
        alias.asname: node.module
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if alias.asname
    }

    assert shown == {name: getattr(vt, name).__module__ for name in vt.__all__} | {"plots": "pyro_vt"}


def test_importing_the_package_and_its_command_line_loads_nothing_heavy():
    script = "import sys, pyro_vt, pyro_vt.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)

    assert not {"torch", "pyro", "pandas", "matplotlib", "arviz"} & set(loaded.stdout.split())

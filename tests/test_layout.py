import ast
import subprocess
import sys
from pathlib import Path

import pytest

import pyro_vt as vt

ROOT = Path(__file__).parents[1]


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

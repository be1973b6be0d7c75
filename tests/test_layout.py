import ast
import subprocess
import sys
from graphlib import TopologicalSorter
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


LAYERS = [
    "envs models guides presets",
    "core",
    "logs algorithms",
    "theory",
    "sources",
    "analysis",
    "agent",
    "plots",
    "hierarchy",
    "experiments",
    "reproduce",
    "cli",
    "__main__",
]


def own_imports():
    """Map each module of the package to those that it imports, lazily or for types too."""
    files = {}
    for folder in ("pyro_vt", "envs", "models", "guides"):
        for path in (ROOT / folder).rglob("*.py"):
            parts = path.relative_to(ROOT).with_suffix("").parts
            files[".".join(("pyro_vt",) * (folder != "pyro_vt") + parts).removesuffix(".__init__")] = path
    del files["pyro_vt"]  # It only names what it loads on demand.
    graph = {name: set() for name in files}
    for name, path in files.items():
        package = name if path.name == "__init__.py" else name.rpartition(".")[0]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names} & files.keys()
            elif isinstance(node, ast.ImportFrom):
                module = ".".join(filter(None, [package if node.level else "", node.module]))
                inner = {f"{module}.{alias.name}" for alias in node.names} & files.keys()
                graph[name] |= inner or {module} & files.keys()
    return graph


def test_imports_run_one_way():
    graph, level = own_imports(), {name: i for i, names in enumerate(LAYERS) for name in names.split()}

    def part(module):
        return module.split(".")[1]

    pairs = [(a, b) for a, imported in graph.items() for b in imported if part(a) != part(b)]
    assert len(pairs) > 100
    assert [(a, b) for a, b in pairs if level[part(a)] <= level[part(b)]] == []
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)  # A circle would raise.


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

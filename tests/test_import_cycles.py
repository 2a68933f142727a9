"""No module imports another that imports it back, not even inside a function or for type checking."""

import ast
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

ImportGraph = dict[str, set[str]]


def modules_of(package: Path) -> dict[str, Path]:
    modules = {}
    for path in sorted(package.rglob("*.py")):
        parts = path.relative_to(package.parent).with_suffix("").parts
        modules[".".join(parts).removesuffix(".__init__")] = path
    return modules


def imported_by(module: str, modules: dict[str, Path]) -> Iterator[str]:
    """`from package import submodule` names the submodule, as it needs nothing of the package's `__init__`."""
    path = modules[module]
    package = module.split(".") if path.name == "__init__.py" else module.split(".")[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            source = ".".join([*base, node.module] if node.module else base)
            for alias in node.names:
                submodule = f"{source}.{alias.name}"
                yield submodule if submodule in modules else source


def import_graph(package: Path) -> ImportGraph:
    modules = modules_of(package)
    return {module: set(imported_by(module, modules)) & modules.keys() for module in modules}


def cycles_in(graph: ImportGraph) -> list[str]:
    """Each as "a -> b -> a", where a imports b. Cycles that share an import may show as one."""
    remaining = {module: sorted(imports) for module, imports in graph.items()}
    cycles = []
    while True:
        try:
            TopologicalSorter(remaining).prepare()
        except CycleError as error:
            cycle = error.args[1][::-1]  # graphlib lists each module before the one that imports it.
            cycles.append(" -> ".join(cycle))
            remaining[cycle[0]].remove(cycle[1])
        else:
            return cycles


def made_up_package(folder: Path, **sources: str) -> Path:
    package = folder / "made"
    package.mkdir()
    for name, source in ({"__init__": ""} | sources).items():
        (package / f"{name}.py").write_text(source, encoding="utf-8")
    return package


@pytest.mark.parametrize("package", ["src/kerbitat", "fit"])
def test_no_modules_import_each_other(package):
    graph = import_graph(ROOT / package)
    assert any(graph.values())
    assert cycles_in(graph) == []


@pytest.mark.parametrize(
    "import_back",
    [
        "import made.first",
        "from made import first",
        "from made.first import name",
        "from . import first",
        "from .first import name",
        "def later():\n    from made.first import name",
        "if TYPE_CHECKING:\n    from made.first import name",
    ],
)
def test_a_cycle_is_noticed_however_it_is_written(tmp_path, import_back):
    package = made_up_package(tmp_path, first="import made.second", second=import_back)
    assert cycles_in(import_graph(package)) == ["made.first -> made.second -> made.first"]


def test_taking_a_name_from_the_package_that_imports_the_module_is_a_cycle(tmp_path):
    package = made_up_package(tmp_path, __init__="from made import first\nname = 1", first="from made import name")
    assert cycles_in(import_graph(package)) == ["made -> made.first -> made"]


def test_a_package_may_import_submodules_that_import_their_siblings(tmp_path):
    package = made_up_package(tmp_path, __init__="from made import first", first="from made import second", second="")
    assert cycles_in(import_graph(package)) == []

"""Imports run one way, and torch is loaded only by what needs it."""

import ast
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

from kerbitat.cli.app import COMMANDS

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src"
OPEN_TO_ALL = {"errors", "common", "configs", "quantisation", "files", "display", "notices", "precision", "version"}
BASE = {"record", "gpus", "ops"}
LIBRARY = BASE | {
    "readers",
    "capture",
    "cost",
    "simulate",
    "prediction",
    "transformer",
    "cluster",
    "serving",
    "measure",
}
MAY_IMPORT = {
    "errors": set(),
    "files": set(),
    "common": set(),
    "configs": set(),
    "quantisation": set(),
    "display": set(),
    "notices": set(),
    "precision": set(),
    "version": set(),
    "record": set(),
    "gpus": set(),
    "ops": {"record", "gpus"},
    "readers": BASE,
    "cost": BASE,
    "capture": BASE | {"readers"},
    "simulate": BASE | {"cost"},
    "prediction": BASE | {"cost", "simulate", "readers"},
    "transformer": {"capture"},
    "cluster": BASE | {"cost", "readers", "transformer"},
    "serving": BASE | {"cost", "transformer", "cluster"},
    "measure": BASE | {"cost", "readers", "capture"},
    "report": LIBRARY - {"readers", "capture"},
    "cli": LIBRARY | {"report"},
    "compat": LIBRARY,
    "__init__": {"report"},
    "__main__": {"cli"},
}
ONLY_INSIDE_FUNCTIONS = {("__init__", "report"), ("transformer", "capture")}
NEED_TORCH = {"torch", "torchvision", "timm", "transformers", "triton"}


def imports_of(tree, package, deferred=False):
    """Each imported module, and whether importing this one leaves it unloaded."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, deferred) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) - node.level + 1] if node.level else ()
            module = ".".join(filter(None, [*parents, node.module]))
            yield from ((f"{module}.{alias.name}", deferred) for alias in node.names)
        else:
            for_types = isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)
            yield from imports_of(node, package, deferred or for_types or isinstance(node, ast.FunctionDef))


def violations(path, text):
    """`path` is relative to src/."""
    owner = Path(path.parts[1]).stem
    for module, deferred in imports_of(ast.parse(text), path.parent.parts):
        top, _, rest = module.partition(".")
        used = rest.partition(".")[0]
        if top in NEED_TORCH and owner != "capture":
            yield f"{path} imports {top}, which only capture may"
        elif top == "kerbitat" and used and used not in {owner, "__version__", *OPEN_TO_ALL}:
            if used not in MAY_IMPORT[owner]:
                yield f"{path} imports {module}"
            elif (owner, used) in ONLY_INSIDE_FUNCTIONS and not deferred:
                yield f"{path} imports {module} at the top"


def test_imports_run_one_way():
    files = sorted(SOURCE.glob("kerbitat/**/*.py"))
    assert {Path(file.relative_to(SOURCE).parts[1]).stem for file in files} == set(MAY_IMPORT)
    assert [found for file in files for found in violations(file.relative_to(SOURCE), file.read_text("utf-8"))] == []


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("kerbitat/cost/x.py", "from kerbitat.simulate import predict"),
        ("kerbitat/cost/x.py", "from ..simulate import predict"),
        ("kerbitat/gpus/x.py", "from kerbitat import cost"),
        ("kerbitat/cli/x.py", "def f():\n    import torch.cuda"),
        ("kerbitat/__init__.py", "import kerbitat.report.html"),
    ],
)
def test_a_wrong_import_is_noticed(path, text):
    assert len(list(violations(Path(path), text))) == 1


@pytest.mark.parametrize("folder", ["benchmarks", "fit"])
def test_scripts_that_no_test_runs_import_only_what_is_there(folder):
    trees = [ast.parse(file.read_text("utf-8")) for file in (ROOT / folder).glob("**/*.py")]
    names = {name for tree in trees for name, _ in imports_of(tree, ()) if name.startswith("kerbitat.")}
    assert names
    for name in names:
        pkgutil.resolve_name(name)


def loaded_by(code):
    """The packages that `code` tries to import in a new interpreter, whether or not they are installed."""
    spy = (
        "import sys\n"
        "tried = set()\n"
        "class Spy:\n"
        "    def find_spec(name, path=None, target=None):\n"
        "        tried.add(name.partition('.')[0])\n"
        "sys.meta_path.insert(0, Spy)\n"
    )
    script = f"{spy}from kerbitat.cli import run\n{code}\nprint(*tried)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, encoding="utf-8", errors="replace")
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


def test_help_loads_neither_torch_nor_numpy():
    code = f"assert run(['--help']) == 0\nfor name in {list(COMMANDS)}: assert run([name, '--help']) == 0"
    loaded = loaded_by(code + "\nimport kerbitat.capture")
    assert "typer" in loaded
    assert not loaded & {*NEED_TORCH, "numpy", "jinja2"}


def test_predicting_from_a_recording_never_loads_torch(tmp_path):
    lines = [
        f"assert run({['predict', str(ROOT / 'examples' / name), '--why', '--html', str(tmp_path / 'r.html')]}) == 0"
        for name in ("resnet50.kerbitat", "resnet18_trace.json.gz")
    ]
    loaded = loaded_by("\n".join(lines))
    assert "numpy" in loaded
    assert not loaded & NEED_TORCH


def test_the_public_names_load_without_torch():
    loaded = loaded_by("import kerbitat\nfor name in kerbitat.__all__: getattr(kerbitat, name)")
    assert "numpy" in loaded
    assert not loaded & NEED_TORCH

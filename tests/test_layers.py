"""Imports point down only, and importing the package stays light."""

import ast
import importlib.util
from pathlib import Path

from support import run_python

import stridewise

# From the bottom up. Packages on one level do not import each other.
LEVELS = [
    {"errors", "_version"},
    {"ir"},
    {"lang", "primitives"},
    {"backends"},
    {"graph"},
    {"ops"},
    {""},
    {"models", "onnx", "torch", "jax"},
    {"cli"},
    {"__main__"},
]
LEVEL = {name: level for level, names in enumerate(LEVELS) for name in names}


def layer(module):
    """Whatever the top-level package exports counts as the package itself."""
    name = [*module.split("."), ""][1]
    return "" if name == "__init__" or name in stridewise.__all__ else name


def upward_imports(module, source):
    for node in ast.walk(ast.parse(source)):
        targets = (
            [alias.name for alias in node.names] if isinstance(node, (ast.Import, ast.ImportFrom)) else []
        )
        if isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), module.rpartition(".")[0]
            )
            targets = [f"{base}.{name}" for name in targets]
        for target in targets:
            crosses = target.split(".")[0] == "stridewise" and layer(target) != layer(module)
            if crosses and LEVEL[layer(target)] >= LEVEL[layer(module)]:
                yield f"{module} imports {target}"


def test_layers_import_downward_only():
    root = Path(stridewise.__file__).parent
    modules = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts): path for path in root.rglob("*.py")
    }
    assert {layer(module) for module in modules} <= set(LEVEL)
    assert [
        fault for name, path in modules.items() for fault in upward_imports(name, path.read_text("utf-8"))
    ] == []


def test_the_check_sees_each_way_to_import_upward():
    for line in (
        "from ..graph import fuse",
        "from .. import lang",
        "import stridewise",
        "def f(): from .. import conv",
    ):
        assert list(upward_imports("stridewise.primitives.pad", line))


def test_importing_loads_nothing_but_numpy_and_the_standard_library():
    code = """
    import sys
    print(*{name.split(".")[0] for name in sys.modules if not name.startswith("_")} - sys.stdlib_module_names)
    """
    assert set(run_python(code).stdout.split()) - {"sitecustomize"} == {"numpy", "stridewise"}

"""Imports point down only and form no circle, and importing the package stays light."""

import ast
import graphlib
import importlib.util
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import stridewise
from stridewise import frontend

# From the bottom up. Packages on one level do not import each other.
LEVELS = [
    {"errors", "_version", "_pickles"},
    {"ir"},
    {"lang", "primitives"},
    {"backends"},
    {"interop"},
    {"trace"},
    {"passes"},
    {"runtime"},
    {"autodiff"},
    {"graph"},
    {"ops"},
    {""},
    {"frontend"},
    {"models", "onnx", "torch", "jax"},
    {"cli"},
    {"__main__"},
]
LEVEL = {name: level for level, names in enumerate(LEVELS) for name in names}

# What each front end may import, beside the public names, `frontend`, `_pickles` and its own package.
FRONT_ENDS = {"models": (), "onnx": (), "torch": (), "jax": (), "cli": ("models", "onnx")}

PACKAGE = Path(stridewise.__file__).parent
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path.read_text("utf-8")
    for path in PACKAGE.rglob("*.py")
}


def layer(module):
    name = module.split(".")[1]
    return "" if name == "__init__" else name


def imports(module, source):
    """The package's modules that it imports anywhere, inside functions and for types too."""
    for node in ast.walk(ast.parse(source)):
        names = [alias.name for alias in node.names] if isinstance(node, (ast.Import, ast.ImportFrom)) else []
        if isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), module.rpartition(".")[0]
            )
            names = [f"{base}.{name}" for name in names]
        for name in names:
            parent = name.rpartition(".")[0]
            candidates = name, f"{name}.__init__", parent, f"{parent}.__init__"
            yield from [candidate for candidate in candidates if candidate in SOURCES][:1]


def upward_imports(module, source):
    crossing = (target for target in imports(module, source) if layer(target) != layer(module))
    return [f"{module} imports {x}" for x in crossing if LEVEL[layer(x)] >= LEVEL[layer(module)]]


def private_imports(module, source):
    """What a front end imports that is not meant for it."""
    shared = {f"stridewise.{name}" for name in ("__init__", "frontend", "_pickles")}
    shared |= {f"stridewise.{name}.__init__" for name in FRONT_ENDS[layer(module)]}
    faults = [x for x in imports(module, source) if x not in shared and layer(x) != layer(module)]
    names = re.findall(r"\bfrontend\.(\w+)", source)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and (node.module or "").endswith("frontend"):
            names += [alias.name for alias in node.names]
    return faults + [f"frontend.{name}" for name in names if name not in frontend.__all__]


def check_no_circle(sources):
    graphlib.TopologicalSorter({name: set(imports(name, text)) for name, text in sources.items()}).prepare()


def test_layers_import_downward_only():
    assert {layer(module) for module in SOURCES} <= set(LEVEL)
    assert [fault for name, source in SOURCES.items() for fault in upward_imports(name, source)] == []


@pytest.mark.parametrize(
    "line",
    ["from ..passes import fuse", "from .. import lang", "import stridewise", "def f(): from .. import conv"],
)
def test_the_check_sees_each_way_to_import_upward(line):
    assert upward_imports("stridewise.primitives.pad", line)


def test_front_ends_import_only_the_public_names_and_their_interface():
    faults = {name: private_imports(name, s) for name, s in SOURCES.items() if layer(name) in FRONT_ENDS}
    assert {name: found for name, found in faults.items() if found} == {}


@pytest.mark.parametrize(
    "line",
    [
        "from stridewise.ir.node import Array",
        "def f(): from ..backends import cache",
        "from stridewise.onnx._graph import Node",
        "from stridewise.frontend import apply",
        "from stridewise import frontend; frontend.Argument",
    ],
)
def test_the_check_sees_a_front_end_reach_inside(line):
    assert private_imports("stridewise.cli._info", line)


def test_no_modules_import_each_other_in_a_circle():
    check_no_circle(SOURCES)
    with pytest.raises(graphlib.CycleError):
        check_no_circle(SOURCES | {"stridewise.lang.program": "def f(): from .builder import Builder"})


def test_importing_loads_little_and_changes_nothing_of_the_interpreter():
    code = """
    import sys, os, numpy
    before = list(sys.meta_path), dict(os.environ), set(sys.modules)
    import stridewise
    assert (sys.meta_path, os.environ) == before[:2]
    print(*{name.split(".")[0] for name in set(sys.modules) - before[2]} - sys.stdlib_module_names)
    """
    loaded = subprocess.check_output([sys.executable, "-c", textwrap.dedent(code)], text=True)
    assert set(loaded.split()) - {"threadpoolctl"} == {"stridewise"}


def test_operations_load_at_their_first_use_even_while_tracing():
    code = """
    import pickle, sys, numpy, stridewise as sw
    assert "stridewise.ops.pooling" not in sys.modules and "max_pool" in dir(sw) and not hasattr(sw, "pool")
    pooled, x = sw.compile(lambda x: sw.max_pool(x, 2), reference=True), numpy.arange(4.0).reshape(1, 1, 4)
    assert pooled(x).tolist() == [[[1, 3]]]
    functions = [getattr(sw, name) for name in sw.__all__ if name.islower() and name != "__version__"]
    assert {function.__module__ for function in functions} == {"stridewise"}
    assert pickle.loads(pickle.dumps(functions)) == functions
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(code)], check=True)

"""What import-linter cannot hold: no circle inside a layer, and a small `import devmem`."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

from probes import run_script

import devmem

ROOT = Path(devmem.__file__).parent


def run_time_imports(node):
    """Also those inside functions, but not those for type checkers."""
    if isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from run_time_imports(child)


def test_no_modules_import_each_other_in_a_circle():
    paths = {x: x.relative_to(ROOT.parent).with_suffix("").parts for x in ROOT.rglob("*.py")}
    files = {".".join(parts).removesuffix(".__init__"): path for path, parts in paths.items()}
    graph = {}
    for module, path in files.items():
        names = run_time_imports(ast.parse(path.read_text(encoding="utf-8")))
        graph[module] = {x if x in files else x.rpartition(".")[0] for x in names} & files.keys()
    graph["devmem.memory.tensor"] -= {x for x in files if x.startswith("devmem.ops")}
    assert len([*TopologicalSorter(graph).static_order()]) == len(files) > 100


def test_importing_devmem_loads_nothing_after_the_runtime_and_no_kernel_language():
    loaded = run_script("import devmem; print(*sys.modules)").split()
    layers = {name.split(".")[1] for name in loaded if name.startswith("devmem.")}
    assert layers == {"errors", "spec", "lru", "hal", "memory", "runtime"}
    assert not {"devmem_shaders.ir", "devmem_shaders.language"} & set(loaded)

"""Which module may import which. Each rule yields its breaches, found from the source without running it."""

import ast
from fnmatch import fnmatch
from importlib.util import resolve_name
from typing import NamedTuple

import warpwave

# A package may import only those in later groups. `masks` and `parallel` are public faces of `attn`.
LAYERS = ["__main__", "cli", "bench", "llm", "compat", "masks parallel", "attn quant", "layers", "runtime"]
DEPTH = {name: depth for depth, group in enumerate(LAYERS) for name in group.split()}
# Modules that compute a whole name to import, and what that can be.
COMPUTED = {"warpwave.compat.flash_attn._install": "warpwave.compat.flash_attn.*"}


class Module(NamedTuple):
    imports: set[str]  # Anywhere in the file. A `*` stands for a part that is computed.
    loads: set[str]  # Those of them that run as the module is imported.
    has_kernels: bool


def read(files):
    """From the text of each file, by its path in the package, to a `Module` for each dotted name."""
    package = {}
    for path, text in files.items():
        parts = ["warpwave", *path.removesuffix(".py").split("/")]
        name, parent, tree = ".".join(parts).removesuffix(".__init__"), ".".join(parts[:-1]), ast.parse(text)
        nodes = list(ast.walk(tree))
        imports = {found for node in nodes for found in _imported(node, name, parent)} | _through_the_top(nodes)
        loads = {found for node in _run_at_import(tree) for found in _imported(node, name, parent)}
        decorators = [x for node in nodes if isinstance(node, ast.FunctionDef) for x in node.decorator_list]
        package[name] = Module(imports, loads, any(".jit" in ast.unparse(x) for x in decorators))
    return package


def imports_point_down(package):
    for name, module in package.items():
        own = _part(name, 1)
        if own and own not in DEPTH:
            yield f"{name} is in no layer"
        elif own:
            forbidden = [other for other in DEPTH if other != own and DEPTH[other] <= DEPTH[own]]
            yield from (f"{name} imports {x}" for x in module.imports if _lies_in(x, 1, forbidden))


def backends_stay_apart(package):
    """Both may import `plan`, which reads the tiles of both to choose between them."""
    package = {name: module for name, module in package.items() if _part(name, -1) != "plan"}
    for name, module in package.items():
        if other := {"hopper": "portable", "portable": "hopper"}.get(_part(name, 2)):
            reached = _with_all_they_load(package, module.imports)
            yield from (f"{name} reaches {x}" for x in reached if _lies_in(x, 2, [other]))


def kernels_and_plans_need_no_torch(package):
    """So that JAX can launch them."""
    for name, module in package.items():
        plans, kernels = _part(name, -1) in ("plan", "problem"), _part(name, 2) in ("hopper", "portable", "tiles")
        if not (plans or kernels or module.has_kernels):
            continue
        if any(_part(x, 0) == "torch" for x in _with_all_they_load(package, {name, *module.imports})):
            yield f"{name} reaches torch"


def top_level_names_are_lazy(package):
    for name in {"warpwave", "warpwave.compat"} & package.keys():
        yield from (f"{name} loads {x}" for x in package[name].loads if _part(x, 0) in ("warpwave", "torch", "triton"))


RULES = [imports_point_down, backends_stay_apart, kernels_and_plans_need_no_torch, top_level_names_are_lazy]


def _part(name, index):
    return (name.split(".")[index:] or [""])[0]


def _lies_in(name, index, packages):
    return _part(name, 0) == "warpwave" and any(fnmatch(package, _part(name, index)) for package in packages)


def _with_all_they_load(package, names):
    reached, waiting = set(), list(names)
    while waiting:
        if (name := waiting.pop()) and name not in reached:
            reached.add(name)
            waiting += [name.rpartition(".")[0], *(package[name].loads if name in package else ())]
    return reached


def _run_at_import(node):
    for child in ast.iter_child_nodes(node):
        for_types = isinstance(child, ast.If) and ast.unparse(child.test).endswith("TYPE_CHECKING")
        if not for_types and not isinstance(child, ast.FunctionDef | ast.Lambda):
            yield child
            yield from _run_at_import(child)


def _imported(node, name, parent):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        base = resolve_name("." * node.level + (node.module or ""), parent)
        return [_at_home(alias.name) if base == "warpwave" else f"{base}.{alias.name}" for alias in node.names]
    if isinstance(node, ast.Call) and _part(ast.unparse(node.func), -1) in ("import_module", "__import__"):
        pieces = node.args[0].values if isinstance(node.args[0], ast.JoinedStr) else node.args[:1]
        spelt = "".join(
            x.value if isinstance(x, ast.Constant) else name if ast.unparse(x) == "{__name__}" else "*" for x in pieces
        )
        return [COMPUTED.get(name, "warpwave.*") if spelt[0] == "*" else resolve_name(spelt, parent)]
    return []


def _through_the_top(nodes):
    """What `ww.load` and the like import when they are used."""
    aliases = [alias for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    tops = {"warpwave", *(alias.asname for alias in aliases if alias.name == "warpwave")}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)]
    return {_at_home(node.attr) for node in attributes if node.value.id in tops}


def _at_home(top_level_name):
    return f"warpwave.{warpwave._HOMES.get(top_level_name, top_level_name)}"

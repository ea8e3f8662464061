"""The user's own files that a file imports, found without running it. It imports no torch."""

import ast
import site
import sys
from importlib.machinery import PathFinder
from pathlib import Path


def local_imports(file: Path, root: Path) -> dict[str, Path]:
    """By the name of each module: all that the file imports from under `root`, directly or through the others."""
    found: dict[str, Path] = {}
    waiting = [file]
    while waiting:
        for name in _imported_names(waiting.pop(), root):
            stem = root.joinpath(*name.split("."))
            path = next((each for each in (stem / "__init__.py", Path(f"{stem}.py")) if each.is_file()), None)
            if path and path != file and name not in found and not is_installed(name.partition(".")[0]):
                found[name] = path
                waiting.append(path)
    return found


def is_installed(package: str) -> bool:
    """A library goes before a user's file of the same name."""
    if package in sys.stdlib_module_names or package == __name__.partition(".")[0]:
        return True
    spec = PathFinder.find_spec(package, [*site.getsitepackages(), site.getusersitepackages()])
    return spec is not None and spec.origin is not None


def _imported_names(file: Path, root: Path) -> list[str]:
    """With each package above a module, and with every name after `from x import`, which may be a module too."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # importing it says so better
        return []
    package = file.relative_to(root).parts[:-1]
    paths = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            paths += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) - node.level + 1] if node.level else ()
            paths += [[*above, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names]
    return [".".join(path[:length]) for path in paths for length in range(1, len(path) + 1)]

"""Bundling the source of a user's own model, so that a version keeps the code that made it."""

import ast
import importlib.util
from collections.abc import Iterator, Mapping
from pathlib import Path

from starloom.errors import SpecError
from starloom.spec.loading import LoadedSpec

MAX_BUNDLE_BYTES = 4 * 2**20


def bundle(loaded: LoadedSpec) -> dict[str, str]:
    """The model's module and what it imports from the spec's folder, as source by relative path.

    A package is taken whole. Anything else that they import must be installed on the workers.
    """
    if loaded.spec.model.is_built_in:
        return {}
    module, function = loaded.spec.model.kind.split(":")
    top = module.partition(".")[0]
    sources: dict[str, str] = {}
    wanted, size = [top], 0
    for name in wanted:
        for path in _files_of(name, loaded.folder):
            size += path.stat().st_size
            if size > MAX_BUNDLE_BYTES:
                raise SpecError(
                    f"model.kind: {module} and its imports hold more than {MAX_BUNDLE_BYTES >> 20} MiB "
                    "of source. Install the large packages on the workers instead."
                )
            try:
                source = importlib.util.decode_source(path.read_bytes())
                imported = set(_imports(ast.parse(source, path)))
            except (SyntaxError, ValueError) as error:
                raise SpecError(f"model.kind: {path} is not valid Python: {error}") from None
            sources[path.relative_to(loaded.folder).as_posix()] = source
            wanted += sorted(imported.difference(wanted))
    stem = module.replace(".", "/")
    own = sources.get(f"{stem}.py", sources.get(f"{stem}/__init__.py"))
    if own is None and (sources or importlib.util.find_spec(top) is None):
        raise SpecError(f'model.kind: there is no module "{module}" in {loaded.folder} or installed.')
    if own is not None and function not in own and "import *" not in own:
        raise SpecError(f'model.kind: module "{module}" has no function "{function}".')
    return sources


def unpack(sources: Mapping[str, str], folder: Path) -> None:
    for name, source in sources.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source, encoding="utf-8")


def _files_of(name: str, folder: Path) -> list[Path]:
    module = folder / f"{name}.py"
    return [module] if module.is_file() else sorted((folder / name).rglob("*.py"))


def _imports(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]

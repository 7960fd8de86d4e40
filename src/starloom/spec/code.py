"""Bundling a user's source, so that a version keeps the code that made it."""

import ast
import importlib.util
import os
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path

from starloom.errors import SpecError
from starloom.spec.command import CommandSpec
from starloom.spec.kinds import AnySpec
from starloom.spec.loading import LoadedSpec
from starloom.spec.supervised import SupervisedSpec

MAX_BUNDLE_BYTES = 4 * 2**20


def bundle(loaded: LoadedSpec[AnySpec], written: Mapping[str, str] | None = None) -> dict[str, str]:
    """What the spec names and what that imports from the spec's folder, as source by relative path.

    A package is taken whole. Anything else that they import must be installed on the workers.
    `written` are files that lie in no folder.
    """
    match spec := loaded.spec:
        case CommandSpec():
            return _Bundle("command", loaded.folder).of_command(spec, written or {})
        case SupervisedSpec():
            return _Bundle("task", loaded.folder).of_object(spec.task, "class")
    if spec.model.is_built_in:
        return {}
    return _Bundle("model.kind", loaded.folder).of_object(spec.model.kind, "function")


def unpack(sources: Mapping[str, str], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, source in sources.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source, encoding="utf-8")
        if source.startswith("#!"):
            path.chmod(0o700)


class _Bundle:
    def __init__(self, key: str, folder: Path) -> None:
        self._key, self._folder = key, folder
        self._sources: dict[str, str] = {}
        self._room = MAX_BUNDLE_BYTES

    def of_object(self, reference: str, noun: str) -> dict[str, str]:
        module, name = reference.split(":")
        top, stem, sources = module.partition(".")[0], module.replace(".", "/"), self._sources
        self._add_module(top, self._folder)
        own = sources.get(f"{stem}.py", sources.get(f"{stem}/__init__.py"))
        if own is None and (sources or importlib.util.find_spec(top) is None):
            raise self._refuse(f'there is no module "{module}" in {self._folder} or installed.')
        if own is not None and name not in own and "import *" not in own:
            raise self._refuse(f'module "{module}" has no {noun} "{name}".')
        return sources

    def of_command(self, spec: CommandSpec, written: Mapping[str, str]) -> dict[str, str]:
        """Scripts and modules that it names. An absolute path is one on the workers."""
        self._sources.update(written)
        for name, source in written.items():
            if name.endswith(".py"):
                self._follow(source, self._folder / name, self._folder)
        for before, word in pairwise(["", *spec.command]):
            if before == "-m" and (top := word.partition(".")[0]).isidentifier():
                self._add_module(top, self._folder)
            elif (
                word.endswith((".py", ".sh"))
                and not os.path.isabs(word)
                and os.path.isfile(self._folder / word)
            ):
                self._add(path := self._inside(word), path.parent)
        for pattern in spec.files:
            self._inside(pattern)
            if not (found := [path for path in sorted(self._folder.glob(pattern)) if path.is_file()]):
                raise SpecError(f'files: "{pattern}" matches no file in {self._folder}.')
            for path in found:
                self._add(path, path.parent)
        return self._sources

    def _inside(self, name: str) -> Path:
        if os.path.isabs(name) or ".." in Path(name).parts:
            raise self._refuse(f"{name} must be a relative path within {self._folder}.")
        return self._folder / name

    def _add_module(self, name: str, root: Path) -> None:
        module = root / f"{name}.py"
        for path in [module] if module.is_file() else sorted((root / name).rglob("*.py")):
            self._add(path, root)

    def _add(self, path: Path, root: Path) -> None:
        """`root` is where its imports are looked for."""
        if (name := path.relative_to(self._folder).as_posix()) in self._sources:
            return
        self._room -= path.stat().st_size
        if self._room < 0:
            raise self._refuse(
                f"with {name}, there is more than {MAX_BUNDLE_BYTES >> 20} MiB of source. "
                "Install the large packages on the workers instead."
            )
        try:
            self._sources[name] = importlib.util.decode_source(path.read_bytes())
        except (SyntaxError, ValueError) as error:
            raise self._refuse(f"{path} is not valid text: {error}") from None
        if path.suffix == ".py":
            self._follow(self._sources[name], path, root)

    def _follow(self, source: str, path: Path, root: Path) -> None:
        try:
            imported = set(_imports(ast.parse(source, path)))
        except (SyntaxError, ValueError) as error:
            raise self._refuse(f"{path} is not valid Python: {error}") from None
        for name in sorted(imported):
            for place in dict.fromkeys([root, self._folder]):
                self._add_module(name, place)

    def _refuse(self, why: str) -> SpecError:
        return SpecError(f"{self._key}: {why}")


def _imports(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]

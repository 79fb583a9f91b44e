"""Imports and fingerprints the code of a Python task. Stored measures are valid only while that code is unchanged."""

import ast
import hashlib
import importlib
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import numpy as np

from fairdyn.core.files import compute_digest
from fairdyn.tasks.base import Benchmark, Scored
from fairdyn.tasks.kinds.stored_measures import MeasureFunction

# A file that imports only these modules, and calls no function with one of these prefixes, has no other input.
_PURE_MODULES = {
    *("__future__", "abc", "collections", "dataclasses", "enum", "functools", "itertools", "math", "operator", "re"),
    *("statistics", "string", "typing", "fairdyn", "numpy", "polars", "scipy"),
}
_INPUT_FUNCTION_PREFIXES = ("open", "read", "scan", "load", "fromfile", "genfromtxt", "exec", "eval", "__import__")


class LocalImports:
    """Gives a task file its own copies of the modules beside it.

    They are imported anew for each task, so an edit takes effect within one process, and two directories can each
    have a module of the same name.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory.resolve()
        self._local_names = {path.stem for path in self._directory.iterdir()} - {"fairdyn", "__main__"}
        self._modules: dict[str, ModuleType] = {}

    @contextmanager
    def activate(self) -> Iterator[None]:
        outer_modules = self._remove_local_modules()
        sys.modules.update(self._modules)
        sys.path.insert(0, str(self._directory))
        importlib.invalidate_caches()
        # Cached bytecode is validated by size and whole seconds, so it can hide an edit.
        previous_flag, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            yield
        finally:
            sys.dont_write_bytecode = previous_flag
            sys.path.remove(str(self._directory))
            self._modules = self._remove_local_modules()
            sys.modules.update(outer_modules)

    def _remove_local_modules(self) -> dict[str, ModuleType]:
        names = [
            name
            for name, module in list(sys.modules.items())
            if name.partition(".")[0] in self._local_names and self._contains(module)
        ]
        return {name: sys.modules.pop(name) for name in names}

    def _contains(self, module: ModuleType) -> bool:
        location = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
        return Path(location).is_relative_to(self._directory) and not _is_installed(Path(location))


def is_self_contained(source: str) -> bool:
    """Whether `source` alone determines its behavior: it imports no module of the user's and reads no file."""
    tree = ast.parse(source)
    called_names = [ast.unparse(node.func).rpartition(".")[2] for node in ast.walk(tree) if isinstance(node, ast.Call)]
    reads_input = any(name.startswith(_INPUT_FUNCTION_PREFIXES) for name in called_names)
    return not reads_input and all(name.partition(".")[0] in _PURE_MODULES for name in _iter_imports(tree, None))


def hash_local_modules(source: str, package: str | None = None) -> dict[str, str]:
    """Return the sha256 of each module that `source` imports, directly or not, and that is not an installed package."""
    hashes: dict[str, str] = {}
    pending = [(source, package)]
    while pending:
        module_source, module_package = pending.pop()
        for name in _iter_imports(ast.parse(module_source), module_package):
            if name not in hashes and (path := _find_local_module(name)):
                content = path.read_bytes()
                hashes[name] = hashlib.sha256(content).hexdigest()
                parent = name if path.name == "__init__.py" else name.rpartition(".")[0]
                pending.append((importlib.util.decode_source(content), parent))
    return hashes


def fingerprint_measures(task: Benchmark, measure: MeasureFunction) -> str | None:
    """Return a digest of `measure`'s output for fixed synthetic scores, or None if it rejects them.

    This covers inputs that no source file shows, such as closures, notebook globals and data files.
    """
    generator = np.random.default_rng(0)
    count = task.option_count
    first_logprob = -generator.exponential(4.0, count)
    token_counts = generator.integers(1, 4, count)
    scores = Scored(
        logprob=first_logprob - generator.exponential(2.0, count) * (token_counts - 1),
        first_logprob=first_logprob,
        rank=generator.geometric(0.1, count),
        greedy=generator.random(count) < 0.5,
        first_token=generator.integers(0, 256, count),
        tokens=token_counts,
    )
    try:
        with np.errstate(all="ignore"):
            measures = measure(task.items, task.reshape_scores(scores._asdict()))
            # Single precision hides the last-bit differences between platforms.
            values = {name: np.asarray(value, np.float32).tolist() for name, value in measures.items()}
    except Exception:  # user code; a real fault is raised again on real scores
        return None
    return compute_digest(values)


def _iter_imports(tree: ast.Module, package: str | None) -> Iterator[str]:
    """Yield the absolute name of everything that may be an imported module, with its parent packages."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            continue
        for parts in (name.split(".") for name in names):
            yield from (".".join(parts[:length]) for length in range(1, len(parts) + 1))


def _find_local_module(name: str) -> Path | None:
    top_level = name.partition(".")[0]
    if top_level == "fairdyn" or top_level in sys.stdlib_module_names:
        return None
    try:
        # Finding a submodule imports its parents, so installed packages are excluded first.
        top_level_spec = importlib.util.find_spec(top_level)
        if top_level_spec is None or _is_installed(Path(top_level_spec.origin or "")):
            return None
        spec = importlib.util.find_spec(name)
    except ImportError, ValueError:
        return None
    origin = spec.origin if spec else None
    return Path(origin) if origin and origin.endswith(".py") and not _is_installed(Path(origin)) else None


def _is_installed(path: Path) -> bool:
    directories = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return any(path.is_relative_to(directory) for directory in directories)

"""A user's JAX function, named on the command line as FILE.py:FUNCTION."""

import functools
import importlib.util
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from pallasbench.errors import UsageError, nearest


@dataclass(frozen=True)
class Candidate:
    """Only workers load it, since importing it may open the GPU."""

    path: Path
    name: str

    @classmethod
    def parse(cls, text: str) -> "Candidate":
        file, _, name = text.rpartition(":")
        if not file or not name.isidentifier():
            raise UsageError(f"--candidate takes FILE.py:FUNCTION; got {text!r}")
        if not Path(file).is_file():
            raise UsageError(f"--candidate: there is no file {file}")
        return cls(Path(file).resolve(), name)

    def load(self) -> Callable[..., Any]:
        names = _import_file(self.path)
        if not callable(function := names.get(self.name)):
            functions = [name for name, value in names.items() if callable(value)]
            raise UsageError(
                f"{self.path} has no function {self.name!r}{nearest(self.name, functions)}"
            )
        return function

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.load()(*args, **keywords)


@functools.cache
def _import_file(path: Path) -> dict[str, Any]:
    sys.path.append(str(path.parent))  # For its neighbours, as when it is run as a script.
    spec = importlib.util.spec_from_loader(
        name := f"_candidate_{len(sys.modules)}", SourceFileLoader(name, str(path))
    )
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        place = f"{path}:{lines[-1]}" if lines else path
        raise UsageError(f"{place} failed to import: {type(error).__name__}: {error}") from None
    return vars(module)

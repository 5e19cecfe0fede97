"""Where each interpreter starts. It imports this package's modules from the code that was sent.

They go under a name of their own, since a cell may import a real safefetch. Only those that a cell
turns out to need are loaded.
"""

import marshal
import sys

PACKAGE = "_safefetch_inside"
_Module = type(sys)
_ModuleSpec = type(sys.__spec__)  # importlib.machinery would be one more import at each start


class SentModules:
    """A finder and loader, as `sys.meta_path` takes them."""

    def __init__(self, modules: dict[str, bytes]) -> None:
        self._modules = {f"{PACKAGE}.{name}": code for name, code in modules.items()}

    def find_spec(self, name: str, *_: object) -> object:
        return _ModuleSpec(name, self) if name in self._modules else None  # type: ignore[arg-type]

    def create_module(self, _: object) -> None:
        return None

    def exec_module(self, module: object) -> None:
        namespace = vars(module)
        exec(marshal.loads(self._modules[namespace["__name__"]]), namespace)


def main(requests: int, replies: int, modules: dict[str, bytes], *arguments: object) -> None:
    package = sys.modules[PACKAGE] = _Module(PACKAGE)
    package.__path__ = []
    sys.meta_path.insert(0, SentModules(modules))  # type: ignore[arg-type]
    __import__(f"{PACKAGE}.interpreter").interpreter.serve(requests, replies, *arguments)

"""Reading the `torch` names that a syntax tree uses, through whatever aliases it gives them."""

import ast
import re
from collections import ChainMap
from collections.abc import Iterable
from typing import NamedTuple

from torchless.hook.extensions import EXTENSIONS
from torchless.porting.pytorch_names import pytorch_names

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_ABSENCE_ERRORS = {"ImportError", "ModuleNotFoundError", "AttributeError", "NotImplementedError"}
_ABSENT_DEVICES = {"hpu", "mlu", "mtia", "musa", "npu", "xpu"}


class Use(NamedTuple):
    name: str
    line: int
    guarded: bool  # the code is ready for the name to be missing


class NameReader(ast.NodeVisitor):
    """Reads one file. The cells of a notebook share a reader, as they share their imports."""

    def __init__(self) -> None:
        self.defined: set[str] = set()  # the names of the file's own functions
        self.imports: list[Use] = []  # of other modules, in the tree last read. A relative one starts with dots
        self._uses: list[Use] = []
        self._aliases: ChainMap[str, str | None] = ChainMap()  # None for a name that is not torch's
        self._ever_bound: set[str] = set()  # most names are in no scope, and a ChainMap is slow to say so
        self._guards: tuple[str, ...] = ()  # prefixes of the names that may be missing here; "import" for any module
        self._bodies: list[tuple[Function, ChainMap[str, str | None], tuple[str, ...]]] = []

    def read(self, tree: ast.Module) -> list[Use]:
        """A method of an object of unknown type is given as `.name`."""
        self._uses, self.imports = [], []
        self.visit(tree)
        outermost = self._aliases
        while self._bodies:  # last, since a function sees the imports that follow it
            function, enclosing, self._guards = self._bodies.pop()
            parameters = (node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg))
            self._aliases = enclosing.new_child(dict.fromkeys(parameters))
            self._visit_all(function.body if isinstance(function.body, list) else [function.body])
        self._aliases, self._guards = outermost, ()
        return self._uses

    # The inherited two look up a method by its name for every node, which is a third of a scan's time.
    def visit(self, node: ast.AST) -> None:
        _VISITORS.get(type(node), NameReader.generic_visit)(self, node)

    def generic_visit(self, node: ast.AST) -> None:
        for field in node._fields:
            value = getattr(node, field)
            for child in value if type(value) is list else (value,):
                if visitor := _VISITORS.get(type(child)):
                    visitor(self, child)

    def _visit_all(self, nodes: Iterable[ast.AST | None], guards: Iterable[str] = ()) -> None:
        outer, self._guards = self._guards, (*self._guards, *guards)
        for node in nodes:
            if node:
                self.visit(node)
        self._guards = outer

    def _use(self, name: str, line: int) -> None:
        guarded = any(f"{name}.".startswith(f"{guard}.") for guard in self._guards)
        if not (guarded and (f"{name}..".split(".")[1] in _ABSENT_DEVICES)):  # those lines never run, as on PyTorch
            self._uses.append(Use(name, line, guarded))

    def _import(self, name: str, line: int) -> None:
        self.imports.append(Use(name, line, not {"torch", "import", name.partition(".")[0]}.isdisjoint(self._guards)))

    def _alias(self, name: str) -> str | None:
        return self._aliases.get(name) if name in self._ever_bound else None

    def _dotted(self, node: ast.AST) -> str | None:
        match node:
            case ast.Name(name):
                return self._alias(name)
            case ast.Attribute(owner, name) | ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name))]):
                return (base := self._dotted(owner)) and f"{base}.{name}"
        return None

    def _bind(self, alias: str, name: str) -> None:
        self._ever_bound.add(alias)
        self._aliases[alias] = name if _is_torch(name) else None

    def visit_Import(self, node: ast.Import) -> None:
        for module in node.names:
            top = module.name.partition(".")[0]
            self._bind(module.asname or top, module.name if module.asname else top)
            if _is_torch(module.name):
                self._use(module.name, module.lineno)
            else:
                self._import(module.name, module.lineno)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        module = "." * node.level + (node.module or "")
        for item in node.names:
            star = item.name == "*"
            for name in pytorch_names().get(module, ()) if star else [item.name]:
                self._bind(item.asname or name, f"{module}.{name}")
            if _is_torch(module):
                self._use(module if star else f"{module}.{item.name}", item.lineno)
            else:
                self._import(f"{module}{'.' if node.module else ''}{item.name}", item.lineno)

    def visit_Assign(self, node: ast.Assign) -> None:
        self._visit_all([node.value, *node.targets])
        if name := self._dotted(node.value):
            for target in node.targets:
                if isinstance(target, ast.Name):
                    self._bind(target.id, name)

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Store):
            # This shadows an outer alias but keeps one of this scope, for `except ImportError: torch = None`.
            self._aliases.maps[0].setdefault(node.id, None)
        elif name := self._alias(node.id):
            self._use(name, node.lineno)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        if isinstance(node.ctx, ast.Load) and (name := self._dotted(node)):
            self._use(name, node.lineno)
        else:
            self.visit(node.value)

    def visit_Call(self, node: ast.Call) -> None:
        if name := self._dotted(node):
            self._use(name, node.lineno)
        elif isinstance(node.func, ast.Attribute) and not self._dotted(node.func):
            self._use(f".{node.func.attr}", node.func.end_lineno or node.lineno)
        self.generic_visit(node)

    def visit_Lambda(self, node: Function) -> None:
        self.visit(node.args)
        self._bodies.append((node, self._aliases, self._guards))

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        self.defined.add(node.name)
        self._visit_all([*node.decorator_list, node.returns])
        self.visit_Lambda(node)

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Try(self, node: ast.Try) -> None:
        self._visit_all(node.body, _ready_for(node.handlers))
        self._visit_all([*node.handlers, *node.orelse, *node.finalbody])

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        self._visit_all(node.body, self._probed(node.test))
        self._visit_all(node.orelse)

    def visit_IfExp(self, node: ast.IfExp) -> None:
        self._visit_all([node.body], self._probed(node.test))
        self._visit_all([node.test, node.orelse])

    def visit_BoolOp(self, node: ast.BoolOp) -> None:
        self._visit_all(node.values, self._probed(node))

    def _probed(self, test: ast.expr) -> list[str]:
        """The names that exist, or are never evaluated, wherever `test` holds."""
        match test:
            case ast.Name("TYPE_CHECKING") | ast.Attribute(_, "TYPE_CHECKING"):
                return ["torch"]
            case ast.Call(ast.Name("hasattr"), [owner, ast.Constant(str(name))]) if base := self._dotted(owner):
                return [f"{base}.{name}"]
            case ast.BoolOp(ast.And(), conditions):
                return [name for condition in conditions for name in self._probed(condition)]
            case ast.UnaryOp(ast.Not()) | ast.Compare(_, [ast.NotEq() | ast.NotIn()]) | ast.BoolOp():
                return []
        return _asked_about(test)


_VISITORS = {
    kind: vars(NameReader).get(f"visit_{name}", NameReader.generic_visit)
    for name, kind in vars(ast).items()
    if isinstance(kind, type) and issubclass(kind, ast.AST) and kind._fields and kind is not ast.Constant
}


def _is_torch(name: str) -> bool:
    return name.partition(".")[0] == "torch"


def _asked_about(test: ast.expr) -> list[str]:
    """The devices and hidden packages in a test such as `is_xformers_available()` or `device.type == "xpu"`."""
    fields = (value for node in ast.walk(test) for value in vars(node).values() if isinstance(value, str))
    words = "_{}_".format(re.sub(r"\W", "_", " ".join(fields)).lower())
    devices = [f"torch.{device}" for device in _ABSENT_DEVICES if f"_{device}_" in words]
    return devices + [name for name in EXTENSIONS if f"_{name}_" in words]


def _ready_for(handlers: list[ast.ExceptHandler]) -> list[str]:
    """What a `try` with these handlers can do without. One that catches everything may be there for other errors."""
    going_on = [handler for handler in handlers if not isinstance(handler.body[-1], ast.Raise)]
    kinds = [handler.type or ast.Name("Exception") for handler in going_on]
    caught = {node.id for kind in kinds for node in ast.walk(kind) if isinstance(node, ast.Name)}
    if caught & _ABSENCE_ERRORS:
        return ["torch"]
    optional = [*(f"torch.{device}" for device in _ABSENT_DEVICES), "import"]
    return optional if caught & {"Exception", "BaseException"} else []

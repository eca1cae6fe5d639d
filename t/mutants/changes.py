"""Small changes to Python source, of the kinds that a slip makes."""

import ast
import copy
from typing import NamedTuple

SWAPS = {
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.Lt: ast.GtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Is: ast.IsNot,
    ast.IsNot: ast.Is,
    ast.In: ast.NotIn,
    ast.NotIn: ast.In,
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.BitAnd: ast.BitOr,
    ast.BitOr: ast.BitAnd,
    ast.And: ast.Or,
    ast.Or: ast.And,
}
NAMES = {"min": "max", "max": "min", "any": "all", "all": "any"}


class Change(NamedTuple):
    number: int  # Among those of its file.
    line: int  # The first of its statement that runs.
    function: str
    before: str
    after: str


def changes(source):
    return [
        Change(number, line, function, _shown(node), _shown(new))
        for number, (function, line, node, new) in enumerate(_sites(ast.parse(source)))
    ]


def apply(source, number):
    """Returns the changed tree."""
    tree = ast.parse(source)
    _, _, old, new = list(_sites(tree))[number]
    if isinstance(new, ast.Pass):  # Its names stay in use, or the code would not fit its function's closure.
        new = ast.If(ast.Constant(False), [old], [])

    class Replace(ast.NodeTransformer):
        def visit(self, node):
            return ast.copy_location(new, old) if node is old else self.generic_visit(node)

    return ast.fix_missing_locations(Replace().visit(tree))


def _shown(node):
    return ast.unparse(node).partition("\n")[0][:100]


def _sites(node, function="", line=0):
    """Only code within functions is changed, and not what words a message."""
    if isinstance(node, ast.Raise | ast.Assert | ast.JoinedStr | ast.arguments) or _is_log(node):
        return
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        function, children = node.name, node.body
    elif isinstance(node, ast.AnnAssign):
        children = [node.value] if node.value else []
    else:
        children = ast.iter_child_nodes(node)
    if isinstance(node, ast.stmt):  # A line that has only `if (` is never traced.
        line = getattr(node, "test", node).lineno
    for new in _variants(node) if function else ():
        yield function, line, node, new
    for child in children:
        yield from _sites(child, function, line)


def _is_log(node):
    return isinstance(node, ast.Expr) and getattr(getattr(node.value, "func", None), "attr", "") == "log"


def _with(node, **fields):
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _variants(node):
    match node:
        case (
            ast.Expr(ast.Call())
            | ast.AugAssign()
            | ast.Delete()
            | ast.Return(None)
            | ast.Continue()
            | ast.Break()
        ):
            yield ast.Pass()
        case ast.Assign([ast.Attribute() | ast.Subscript()]):
            yield ast.Pass()
        case ast.If(test) | ast.IfExp(test) if not isinstance(test, ast.Compare | ast.UnaryOp):
            yield _with(node, test=ast.UnaryOp(ast.Not(), test))
        case ast.Compare(ops=[first, *others]):
            yield _with(node, ops=[SWAPS[type(first)](), *others])
        case ast.BoolOp(op, values):
            yield _with(node, op=SWAPS[type(op)]())
            for index in range(len(values)):
                rest = values[:index] + values[index + 1 :]
                yield _with(node, values=rest) if len(rest) > 1 else rest[0]
        case ast.BinOp(op=op) if type(op) in SWAPS:
            yield _with(node, op=SWAPS[type(op)]())
        case ast.UnaryOp(ast.Not() | ast.Invert() | ast.USub(), operand):
            yield operand
        case ast.Constant(bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(int(value)):
            yield ast.Constant(value + 1)
        case ast.Name(name, ast.Load()) if name in NAMES:
            yield ast.Name(NAMES[name], ast.Load())

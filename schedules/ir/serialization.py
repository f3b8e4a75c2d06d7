"""The canonical text of a stage. It identifies kernels, and stored tuning records are keyed on its digest.

The text is a released format, which tests/schedules/ir/test_serialization.py fixes. A new node type may add a form;
an existing form must not change. To change how users see a stage, override a method in `printing.py`.
"""

from collections import Counter
from collections.abc import Callable

from stridec.targets.dtype import DType

from .expression import Apply, Const, Load, Tensor, Variable, Within
from .index import Axis, Index, Minimum, Quotient, Remainder
from .node import UNBOUNDED, Expr, walk
from .reduction import Reduce
from .stage import Stage

_CONDITIONAL, _AND, _COMPARE, _SUM, _PRODUCT, _ATOM = range(6)
_INFIX = {
    "and": ("and", _AND),
    "lt": ("<", _COMPARE),
    "le": ("<=", _COMPARE),
    "eq": ("==", _COMPARE),
    "ne": ("!=", _COMPARE),
    "add": ("+", _SUM),
    "sub": ("-", _SUM),
    "mul": ("*", _PRODUCT),
    "div": ("/", _PRODUCT),
}
_REDUCTIONS = {"add": "sum", "mul": "product"}


class Serializer:
    def __init__(
        self, name_axis: Callable[[Axis], str], name_tensor: Callable[[Tensor], str], is_typed: bool = False
    ) -> None:
        self.name_axis, self.name_tensor, self.is_typed = name_axis, name_tensor, is_typed
        self.temporaries: dict[Expr, str] = {}

    def format_stage(self, stage: Stage) -> str:
        return "\n".join(map(self.format_assignment, stage.assignments))

    def format_assignment(self, stage: Stage) -> str:
        lines = [f"for {self.format_ranges(stage.axes)}:"] if stage.axes else []
        nodes = list(walk(stage.body))
        uses = Counter(child for node in nodes for child in node.children)
        for node in nodes:  # naming common subexpressions keeps the text linear in the node count
            if uses[node] > 1 and isinstance(node, Apply | Reduce):
                lines.append(f"t{len(self.temporaries)} = {self.format_expression(node)}")
                self.temporaries[node] = f"t{len(self.temporaries)}"
        lines.append(f"{self.format_expression(stage.target)} = {self.format_expression(stage.body)}")
        return "\n    ".join(lines)

    def format_ranges(self, axes: tuple[Axis, ...]) -> str:
        return ", ".join(f"{self.name_axis(axis)} < {axis.extent}" for axis in axes)

    def format_expression(self, node: Expr, min_precedence: int = _CONDITIONAL) -> str:
        text, precedence = (self.temporaries[node], _ATOM) if node in self.temporaries else self.format_node(node)
        return text if precedence >= min_precedence else f"({text})"

    def format_list(self, nodes: tuple[Expr, ...]) -> str:
        return ", ".join(map(self.format_expression, nodes))

    def format_node(self, node: Expr) -> tuple[str, int]:
        match node:
            case Axis():
                return self.name_axis(node), _ATOM
            case Index():
                return self.format_index(node)
            case Quotient(dividend, divisor):
                return f"{self.format_expression(dividend, _PRODUCT)} // {divisor}", _PRODUCT
            case Remainder(dividend, divisor):
                return f"{self.format_expression(dividend, _PRODUCT)} % {divisor}", _PRODUCT
            case Minimum():
                return f"min({self.format_list(node.children)})", _ATOM
            case Const(value, dtype):
                suffix = f":{dtype.container}" if self.is_typed else ""
                return (f"{value:.9g}" if dtype is DType.FLOAT32 else f"{value}{suffix}"), _ATOM
            case Variable(name):
                return name, _ATOM
            case Load(tensor, indices):
                return f"{self.name_tensor(tensor)}[{self.format_list(indices)}]", _ATOM
            case Within(index, low, high):
                lower_bound = f"{low} <= " if low > -UNBOUNDED else ""
                upper_bound = f" < {high}" if high < UNBOUNDED else ""
                return lower_bound + self.format_expression(index, _SUM) + upper_bound, _COMPARE
            case Reduce(reducer, axes, sources, slot):
                custom = f"fold[{self.format_list(reducer.identities)}; {self.format_list(reducer.updates)}; {slot}]"
                name = _REDUCTIONS.get(reducer.op, reducer.op) if reducer.op else custom
                return f"{name}({self.format_list(sources)} for {self.format_ranges(axes)})", _ATOM
            case Apply("select", [condition, true_value, false_value]):
                test, if_true = self.format_expression(condition, _AND), self.format_expression(true_value, _AND)
                return f"{if_true} if {test} else {self.format_expression(false_value)}", _CONDITIONAL
            case Apply(op, [first, *others]) if op in _INFIX:
                symbol, precedence = _INFIX[op]
                operands = [self.format_expression(first, precedence)]
                operands += [self.format_expression(arg, precedence + 1) for arg in others]
                return f" {symbol} ".join(operands), precedence
            case Apply(op, args, dtype):
                name = {"cast": dtype, "reinterpret": f"bits_as_{dtype}"}.get(op, op)
                return f"{name}({self.format_list(args)})", _ATOM
        raise TypeError(node)

    def format_index(self, index: Index) -> tuple[str, int]:
        if len(index.terms) == 1 and index.terms[0][1] == 1 and not index.offset:
            return self.format_node(index.terms[0][0])
        parts = [
            (factor, self.format_expression(atom, _PRODUCT) if factor == 1 else self.format_scaled(atom, abs(factor)))
            for atom, factor in index.terms
        ]
        if index.offset or not parts:
            parts.append((index.offset, str(abs(index.offset))))
        parts.sort(key=lambda part: part[0] < 0)
        text = " ".join(f"{'-' if sign < 0 else '+'} {part}" for sign, part in parts)
        return (f"-{text[2:]}" if text[0] == "-" else text[2:]), _SUM if index.terms else _ATOM

    def format_scaled(self, atom: Expr, factor: int) -> str:
        text = self.format_expression(atom, _ATOM)
        return text if factor == 1 else f"{factor} * {text}"


def serialize_stage(stage: Stage, constants: frozenset[Tensor] = frozenset()) -> str:
    """Return the text of `stage` with numbered axes and tensors. Stages with equal text can use one kernel."""
    axes: dict[Axis, str] = {}
    tensors = {
        tensor: f"{'w' if tensor in constants else 'x'}{index}"
        for index, tensor in enumerate([stage.output, *stage.inputs, *(member.output for member in stage.members[:-1])])
    }
    serializer = Serializer(lambda axis: axes.setdefault(axis, f"i{len(axes)}"), tensors.__getitem__, is_typed=True)
    declared = ", ".join(f"{name}: {tensor.dtype.container}{list(tensor.shape)}" for tensor, name in tensors.items())
    return f"{declared}\n{serializer.format_stage(stage)}"

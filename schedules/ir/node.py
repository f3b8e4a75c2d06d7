"""The base of all expressions, and the two ways to traverse them.

TE bodies cannot be hashed, and every field access calls into C++. So they are converted once into these
nodes, which are interned: equal expressions are the same object, and a traversal visits each only once.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any
from weakref import ref

from stridec.targets.dtype import DType

if TYPE_CHECKING:
    from .expression import Tensor
    from .index import Axis

UNBOUNDED = 2**63
_DATA_BOUND = 2**40  # exceeds any tensor size, so data-dependent indices are always clamped; short sums cannot overflow

# `WeakValueDictionary` would do, but its methods are Python code and take a fifth of the compile time.
_interned: dict[tuple[Any, ...], ref[Any]] = {}


class Interned(type):
    """Constructing a node that already exists returns the existing one. Thread-safe."""

    def __call__(cls, *fields: Any) -> Any:
        # 0.0 equals -0.0 and NaN equals nothing, but their reprs are distinct keys.
        key = (cls, repr(fields[0]), *fields[1:]) if isinstance(fields[0], float) else (cls, *fields)
        reference = _interned.get(key)
        while reference is None or (node := reference()) is None:  # a dead reference is about to be removed
            created = type.__call__(cls, *fields)
            reference = _interned.setdefault(key, ref(created, partial(_interned.pop, key)))
        return node


class Expr(metaclass=Interned):
    """A scalar expression."""

    dtype: DType

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    def rebuild(self, children: tuple[Any, ...]) -> Expr:
        """Return the same operation on `children`, simplified."""
        return self

    @property
    def bounds(self) -> tuple[int, int]:
        """The minimum and maximum value of an integer expression."""
        return -_DATA_BOUND, _DATA_BOUND

    @cached_property
    def free_axes(self) -> frozenset[Axis]:
        return frozenset().union(*[child.free_axes for child in self.children])

    @cached_property
    def tensors(self) -> frozenset[Tensor]:
        return frozenset().union(*[child.tensors for child in self.children])

    @cached_property
    def sort_key(self) -> tuple[Any, ...]:
        """Orders the terms of an index by the creation order of their axes, so code generation is deterministic."""
        return sorted(axis.serial for axis in self.free_axes), type(self).__name__, self.bounds

    @cached_property
    def depth(self) -> int:
        return 1 + max((child.depth for child in self.children), default=0)


def walk(*roots: Expr) -> Iterator[Expr]:
    """Iterate over every distinct node in post-order."""
    return iter(_collect_nodes(roots, {}))


def _collect_nodes(nodes: Iterable[Expr], visited: dict[Expr, None]) -> dict[Expr, None]:
    for node in nodes:
        if node not in visited:
            _collect_nodes(node.children, visited)[node] = None
    return visited


def find_nodes[Node: Expr](node_type: type[Node], *roots: Expr) -> list[Node]:
    return [node for node in walk(*roots) if isinstance(node, node_type)]


def rewrite(root: Expr, rule: Callable[[Expr], Expr] | None, replacements: Mapping[Any, Expr] | None = None) -> Any:
    """Apply `rule` to every node in post-order. Nodes in `replacements` are replaced without being traversed."""
    rewritten = dict(replacements or {})
    return rewritten.get(root) or _rewrite_node(root, rule, rewritten)


def _rewrite_node(node: Expr, rule: Callable[[Expr], Expr] | None, rewritten: dict[Expr, Expr]) -> Expr:
    """Not a closure: a recursive one is a reference cycle, which would keep `rewritten` until garbage collection."""
    result, children = node, node.children
    if children:
        new_children = tuple([rewritten.get(child) or _rewrite_node(child, rule, rewritten) for child in children])
        if new_children != children:
            result = node.rebuild(new_children)
    rewritten[node] = result = rule(result) if rule else result
    return result


def substitute(root: Expr, replacements: Mapping[Any, Expr]) -> Any:
    return rewrite(root, None, replacements)

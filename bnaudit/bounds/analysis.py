"""Running a reference so that each tensor that it makes, in either pass, has an exact value and a bound."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from bnaudit.bounds import pointwise, reductions
from bnaudit.bounds.bounded import Bounded, Index, blockwise, is_discrete, is_half
from bnaudit.bounds.decompositions import IN_OWN_DTYPE, IN_REAL_NUMBERS, NORMS, decomposition_of
from bnaudit.bounds.shadows import Place, Shadows
from bnaudit.errors import InputError

aten = torch.ops.aten
Keywords = dict[str, Any]

_CONSTANTS = {
    "arange", "empty", "empty_like", "empty_strided", "eye", "full", "full_like", "lift_fresh", "linspace",
    "new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros", "ones", "ones_like",
    "scalar_tensor", "zero", "zeros", "zeros_like",
}  # fmt: skip
_MOVES = {
    "cat", "constant_pad_nd", "embedding", "flip", "gather", "index", "index_copy", "index_put",
    "index_select", "masked_scatter", "masked_select", "reflection_pad1d", "reflection_pad2d", "repeat",
    "replication_pad1d", "replication_pad2d", "roll", "scatter", "select_backward", "select_scatter",
    "slice_backward", "slice_scatter", "stack", "tril", "triu",
}  # fmt: skip
_INDICES = {"index", "indices", "mask"}  # the arguments that say where elements go
_SUMS = {"sum", "cumsum", "index_add", "scatter_add", "embedding_dense_backward"}
_PRODUCTS = {"mm", "bmm", "mv", "dot"}
_EXTREMES = {"amax", "amin", "max", "min", "any", "all"}
_ALSO_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_ALSO_POINTWISE = {"hardsigmoid", "hardswish", "floor_divide"}
_ESCAPES = {"numpy", "__array__", "tolist", "data_ptr", "__dlpack__"}


class NoRuleError(InputError):
    def __init__(self, what: object, advice: str = "write that step with simpler operators") -> None:
        super().__init__(
            f"the reference uses {what}, for which bnaudit cannot derive an error bound; {advice}"
        )


def _tensors(*trees: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def _address(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _has_constant(*trees: Any) -> bool:
    return any(isinstance(leaf, float) for leaf in tree_leaves(trees))


def _by_name(operator: Any, arguments: Sequence[Any], keywords: Keywords) -> Keywords:
    return dict(zip((each.name for each in operator._schema.arguments), arguments, strict=False)) | keywords


def _is_pointwise(operator: Any) -> bool:
    return torch.Tag.pointwise in operator.tags or operator.overloadpacket.__name__ in _ALSO_POINTWISE


def _only_moves(operator: Any, arguments: Sequence[Any], keywords: Keywords) -> bool:
    """Whether each element of its result is one of its tensors'."""
    name, named = operator.overloadpacket.__name__, _by_name(operator, arguments, keywords)
    if operator._schema.is_mutable:
        return False
    if name in pointwise.SELECTIONS:
        return not _has_constant(arguments, keywords)
    if name == "_to_copy":
        return bool(named.get("dtype") in (None, arguments[0].dtype))
    return name in _MOVES and not (named.get("accumulate") or named.get("reduce"))


def _with_operands(
    operator: Any, named: Keywords, names: Sequence[str]
) -> tuple[list[Tensor], Callable[..., Any]]:
    """The tensors under these names, and the operator as a function of others in their place."""
    leaves, structure = tree_flatten({name: named[name] for name in names})
    others = {name: value for name, value in named.items() if name != "dtype" and name not in names}

    def evaluate(values: Sequence[Tensor]) -> Any:
        return operator(**others, **tree_unflatten(list(values), structure))

    return leaves, evaluate


class _StayingInTorch(TorchFunctionMode):
    """What a reference computes elsewhere would come back as an exact constant."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _ESCAPES and args[0].is_floating_point():
            raise NoRuleError(f"Tensor.{name}", "write it with PyTorch's operators alone")
        return func(*args, **(kwargs or {}))


class Analysis(TorchDispatchMode):
    """Each operator also runs as usual, which gives its result's dtype and strides, and its errors."""

    def __init__(self, pinned: dict[Place, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.shadows = Shadows(pinned)
        self._made: set[int] = set()  # the addresses of storages
        # Each that it did not make, and has written to, with a copy of what that held.
        self._before: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self._decomposing: list[Any] = []
        self._has_integers = False

    @contextmanager
    def running(self) -> Iterator[None]:
        was_enabled = torch.backends.cudnn.enabled
        torch.backends.cudnn.enabled = False  # whose batch norm is another operator, with no decomposition
        try:
            with _StayingInTorch(), self:
                yield
        finally:
            torch.backends.cudnn.enabled = was_enabled

    def has_written(self, tensor: Tensor) -> bool:
        return _address(tensor) in self._before

    def has_written_other_than(self, tensors: Iterable[Tensor]) -> bool:
        return bool(self._before.keys() - set(map(_address, tensors)))

    def undo_writes(self, but_for: Iterable[Tensor]) -> None:
        """Give the tensors that the reference captures their old values."""
        for address in self._before.keys() - set(map(_address, but_for)):
            storage, before = self._before[address]
            storage.copy_(before)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            result = self._dispatched(func, args, kwargs or {})
        given = [] if func is aten.lift_fresh.default else _tensors(args, kwargs)
        self._made |= set(map(_address, _tensors(result))) - set(map(_address, given))
        return result

    def _dispatched(self, operator: Any, arguments: Sequence[Any], keywords: Keywords) -> Any:
        """First the operators that stand for others, and those that compute nothing."""
        name, tags, tensors = operator.overloadpacket.__name__, operator.tags, _tensors(arguments, keywords)
        is_exact = all(map(self.shadows.is_exact, tensors))
        if operator.namespace == "prims":
            with self:
                return operator.impl_aten(*arguments, **keywords)
        if not (_is_pointwise(operator) or name in NORMS):
            with self:  # under inference_mode, such operators as `to` and `linear` arrive whole
                if (result := operator.decompose(*arguments, **keywords)) is not NotImplemented:
                    return result
        if torch.Tag.nondeterministic_seeded in tags:
            raise NoRuleError(operator, "write it with simpler operators, and pass in any random numbers")
        if operator.is_view or name in _ALSO_VIEWS or name in _CONSTANTS or torch.Tag.inplace_view in tags:
            return operator(*arguments, **keywords)
        if is_exact and _only_moves(operator, arguments, keywords):
            return operator(*arguments, **keywords)
        if name in IN_REAL_NUMBERS and (name == "polar" or any(tensor.is_complex() for tensor in tensors)):
            with self:
                return IN_REAL_NUMBERS[name](*arguments)
        if any(tensor.is_complex() for tensor in tensors):
            raise NoRuleError(f"{operator} on complex numbers", "write that step with real ones")
        if any(self.shadows.dtype_of(tensor) != tensor.dtype for tensor in tensors):
            raise NoRuleError("the bits of a computed tensor as another dtype, by a view")
        if operator in IN_OWN_DTYPE:
            with self:
                return IN_OWN_DTYPE[operator](*arguments)
        if name.removesuffix("_backward") in NORMS:
            return self._norm(operator, arguments, keywords)
        if name in ("copy_", "fill_") and isinstance(arguments[1], Tensor):
            return self._copied(arguments[0], arguments[1])
        if operator._schema.is_mutable:
            return self._in_place(operator, arguments, keywords)
        result = operator(*arguments, **keywords)
        if name == "_local_scalar_dense":
            return self._item(arguments[0], result)
        if not is_exact or any(tensor.is_floating_point() for tensor in _tensors(result)):
            self._bound(operator, arguments, keywords, result)
        return result

    def _bound(self, operator: Any, arguments: Sequence[Any], keywords: Keywords, result: Any) -> None:
        if operator is aten._to_copy.default:
            self._cast(result, arguments[0])
        elif operator is aten.fill.Scalar:  # a constant, whatever it is shaped like
            return
        elif _is_pointwise(operator) and isinstance(result, Tensor):
            self._pointwise(operator, arguments, keywords, result)
        elif not self._reduction(operator, _by_name(operator, arguments, keywords), result):
            self._decomposed(operator, arguments, keywords, result)

    def _item(self, tensor: Tensor, eager: Any) -> Any:
        total = self.shadows.read(tensor).total
        if tensor.is_floating_point() and total is not None and total.any():
            raise NoRuleError("a computed value as a Python number", "keep it as a tensor, without .item()")
        return eager

    def _read(self, tensor: Tensor, keeps: torch.dtype | None = None) -> Bounded:
        """A value that is only passed on, in the dtype that it `keeps`, is not rounded a second time."""
        bounded = self.shadows.read(tensor)
        return bounded._replace(stored=None) if tensor.dtype == keeps else bounded

    def _cast(self, result: Tensor, source: Tensor) -> None:
        is_lossless = source.dtype == result.dtype or result.itemsize > source.itemsize
        if (is_lossless or is_discrete(result.dtype)) and all(map(self.shadows.is_exact, (source, result))):
            return
        operand = self._read(source, result.dtype).each(lambda part: part.to(result.device))
        is_whole = False
        if self._has_integers and not result.is_floating_point() and source.is_floating_point():
            is_whole = bool((operand.value == operand.value.round()).all())

        def rule(index: Index) -> Sequence[Tensor | None]:
            return pointwise.bounded_cast(operand.within(index).widened().as_read(), result.dtype, is_whole)[
                :3
            ]

        self.shadows.write(result, Bounded(*blockwise(rule, result)), source)  # type: ignore[arg-type]

    def _copied(self, target: Tensor, source: Tensor) -> Tensor:
        self._note_write(target)
        if _address(source) == _address(target):
            with self:
                source = source.clone()
        target.copy_(source)
        self._cast(target, source)
        return target

    def _note_write(self, target: Tensor) -> None:
        if _address(target) not in self._made and not self.has_written(target):
            self._before[_address(target)] = target.untyped_storage(), target.untyped_storage().clone()

    def _in_place(self, operator: Any, arguments: Sequence[Any], keywords: Keywords) -> Any:
        """As the operator that returns its result, and a copy."""
        name, outs = (
            operator.overloadpacket.__name__,
            [a.name for a in operator._schema.arguments if a.is_out],
        )
        returning = getattr(aten, name if outs else name.removesuffix("_"), None)
        if operator.namespace != "aten" or returning is None or not (outs or name.endswith("_")):
            raise NoRuleError(operator)
        targets = [keywords[out] for out in outs] or [arguments[0]]
        with self:
            results = _tensors(returning(*arguments, **{k: v for k, v in keywords.items() if k not in outs}))
            for target, result in zip(_tensors(targets), results, strict=True):
                if target.shape != result.shape:
                    self.shadows.forget(target.resize_(result.shape))
                target.copy_(result)
        return (targets[0] if len(targets) == 1 else tuple(targets)) if operator._schema.returns else None

    def _pointwise(self, operator: Any, arguments: Sequence[Any], keywords: Keywords, result: Tensor) -> None:
        name = operator.overloadpacket.__name__
        self._has_integers |= name in pointwise.TO_INTEGERS
        keeps = result.dtype if name in pointwise.SELECTIONS else None
        may_pick_constant = keeps and is_half(keeps) and _has_constant(arguments, keywords)  # and round that
        every = [
            self._read(a, keeps) if isinstance(a, Tensor) else a for a in (*arguments, *keywords.values())
        ]

        def rule(index: Index) -> Sequence[Tensor | None]:
            own = [a.within(index).widened().as_read() if isinstance(a, Bounded) else a for a in every]
            named = dict(zip(keywords, own[len(arguments) :], strict=True))
            bounded = pointwise.bounded_result(operator, own[: len(arguments)], named)
            return (pointwise.bounded_cast(bounded, result.dtype) if may_pick_constant else bounded)[:3]

        source = arguments[0] if name == "clone" else None
        self.shadows.write(result, Bounded(*blockwise(rule, result)), source)  # type: ignore[arg-type]

    def _reduction(self, operator: Any, named: Keywords, result: Any) -> bool:
        """False if there is no rule for it."""
        name, keeps = operator.overloadpacket.__name__, None
        names = [key for key, value in named.items() if key not in _INDICES and _tensors(value)]
        rule: Callable[[Any, Sequence[Bounded]], Bounded]
        if (name in _SUMS and named.get("alpha", 1) == 1) or (name in _MOVES and named.get("accumulate")):
            rule = reductions.of_sum
        elif name in _PRODUCTS or (name == "convolution" and named["bias"] is None):
            rule = reductions.of_products
        elif (
            name == "convolution_backward" and sum(named["output_mask"]) == 1 and not named["output_mask"][2]
        ):
            at = named["output_mask"].index(True)
            rule, names, result = reductions.of_products, ["grad_output", ("weight", "input")[at]], result[at]
            operator = partial(_one_gradient_of_convolution, at)
        elif name in _EXTREMES and isinstance(result, Tensor):
            rule, keeps = reductions.of_extreme, result.dtype
        elif name in ("argmax", "argmin"):
            choice = reductions.of_choice(
                getattr(torch, name),
                self._read(named["self"]).as_read(),
                named.get("dim"),
                named.get("keepdim", False),
            )
            self.shadows.write(result, choice)
            return True
        elif name in _MOVES and not named.get("reduce"):
            blank = named | {"value": 0} if "value" in named else named
            move_bounds = _with_operands(operator, blank, names)[1]
            rule, keeps = lambda move, operands: reductions.of_move(move, move_bounds, operands), result.dtype
        else:
            return False
        tensors, evaluate = _with_operands(operator, named, names)
        bounded = rule(evaluate, [self._read(tensor, keeps).as_read() for tensor in tensors])
        indices = (
            self.shadows.read(t).total for t in _tensors([named[key] for key in _INDICES & named.keys()])
        )
        if any(bound is not None and bound.any() for bound in indices):  # so any element may be in any place
            bounded = Bounded(bounded.value, torch.full_like(bounded.value, math.inf, dtype=torch.float32))
        self.shadows.write(result, bounded)
        return True

    def _in_fp32(self, operator: Any, arguments: Sequence[Any], keywords: Keywords) -> tuple[Any, Any]:
        """The results of its decomposition, which rounds nothing to 16 bits, and its arguments."""
        if not (decomposition := decomposition_of(operator)) or self._decomposing.count(operator) > 1:
            raise NoRuleError(self._decomposing[0] if self._decomposing else operator)
        self._decomposing.append(operator)
        try:
            with self:
                wide = tree_map_only(
                    Tensor, lambda t: t.float() if is_half(t.dtype) else t, (arguments, keywords)
                )
                return decomposition(*wide[0], **wide[1]), wide
        finally:
            self._decomposing.pop()

    def _decomposed(self, operator: Any, arguments: Sequence[Any], keywords: Keywords, result: Any) -> None:
        wide, _ = self._in_fp32(operator, arguments, keywords)
        for target, source in zip(tree_leaves(result), tree_leaves(wide), strict=True):
            if not isinstance(target, Tensor):
                if target != source:
                    raise NoRuleError(operator)
            elif source is not None:
                self._cast(target, source)

    def _norm(self, operator: Any, arguments: Sequence[Any], keywords: Keywords) -> Any:
        """PyTorch's own kernel is not run, since it may be under test. Autograd casts the gradients."""
        (first, *others), (wide, _) = self._in_fp32(operator, arguments, keywords)
        if operator.overloadpacket.__name__ not in NORMS:
            return first, *others
        named, updated = _by_name(operator, arguments, keywords), _by_name(operator, wide, {})
        with self:
            for name in ("running_mean", "running_var") if named.get("training") else ():
                if named.get(name) is not None and named[name] is not updated[name]:
                    named[name].copy_(updated[name])
            return first.to(arguments[0].dtype), *others


def _one_gradient_of_convolution(at: int, **named: Any) -> Tensor:
    """The one tensor that it is not made from gives only its shape."""
    unused = ("input", "weight")[at]
    gradient: Tensor = aten.convolution_backward(
        **named | {unused: named[unused].to(named["grad_output"].dtype)}
    )[at]
    return gradient

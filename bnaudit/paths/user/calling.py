"""Calling a user's kernel as it is declared. It imports torch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from bnaudit.cases.case import AuditLimitError, Case, Conventions, Outputs, SignatureError
from bnaudit.cases.recipe import MODES, OPTIONAL_TENSORS
from bnaudit.norms.ops import OPS
from bnaudit.norms.outputs import BACKWARD
from bnaudit.paths.torch_bridge import run_callable
from bnaudit.paths.user import adapters
from bnaudit.paths.user.declaration import Declaration
from bnaudit.paths.user.modules import (
    Layer,
    RankProbe,
    bias_keyword,
    builds_modules,
    order_of_sizes,
    takes_only_axis_1,
)
from bnaudit.paths.user.signatures import backward_arguments, mismatch_of


def _checked(backward: Callable[..., Any], declared: Declaration) -> Callable[..., Any]:
    owed = [name for name in OPS[declared.op].outputs(declared.is_fused) if name in BACKWARD]

    def call(*arguments: Any, **keywords: Any) -> Any:
        returned = backward(*arguments, **keywords)
        is_sequence = isinstance(returned, tuple | list)
        if not is_sequence or len(returned) != len(owed):
            what = f"{len(returned)} values" if is_sequence else type(returned).__name__
            raise SignatureError(f"its backward function returned {what}; it must return ({', '.join(owed)})")
        return returned

    return call


class Calling:
    """`expression` makes `kernel` and `backward` into a function like F.batch_norm, here and in a script."""

    def __init__(self, function: Callable[..., Any], declared: Declaration, implementation: str) -> None:
        self._function, self._declared, self._implementation = function, declared, implementation
        self._op = OPS[declared.op]
        self.layer: Layer | None = None
        self.signature_mismatch, self.expression, self._is_callable = "", "kernel", True
        try:
            if declared.arrays == "torch" and not declared.backward and builds_modules(function, self._op):
                self.layer = Layer.of(function, self._op)
            else:
                self.signature_mismatch = mismatch_of(function, declared)
            self.expression = self._expression()
        except SignatureError as error:
            self.signature_mismatch, self._is_callable = str(error), False
        self._code = compile(self.expression, "<adapters>", "eval")
        self._ranks = RankProbe(self._adapted, declared.device)
        # A time must not include the building of the layer, so a timed case keeps it for its next call.
        self._shared = self._adapted()

    def is_over_axis_1(self) -> bool:
        """Whether it is a layer that takes its width on axis 1 and not on the last, with no declaration."""
        if not (self.layer and self._is_callable) or self._op.has_channels or self._declared.channel_axis:
            return False
        return takes_only_axis_1(self._function, self._op, self._declared.device)

    @property
    def modes(self) -> tuple[str, ...]:
        if not self._op.has_running:
            return tuple(MODES)
        if not self._declared.track_running_stats:
            return ("train",)
        return self._declared.modes or (("eval",) if self.layer and self.layer.is_frozen else tuple(MODES))

    @property
    def conventions(self) -> Conventions:
        lacks_bias = self.layer and self._op.centred and "bias" not in self.layer.places
        declared = self._declared.conventions
        return replace(declared, no_bias=True) if lacks_bias else declared

    @property
    def requires(self) -> tuple[str, ...]:
        needed = (*self._declared.requires, *(self.layer.requires if self.layer else ()))
        return tuple(name for name in OPTIONAL_TENSORS if name in needed)

    @property
    def lacks(self) -> dict[str, str]:
        """As in PathInfo. A layer's constructor decides which calls exist at all."""
        lacks = dict.fromkeys(self.layer.lacks if self.layer else (), "")
        if self.conventions.no_bias:
            lacks |= {"weight_alone": "", "bias_alone": ""}
        if self._declared.axis != self._op.axis and not self._op.has_channels:
            lacks["several_axes"] = ""
        return lacks | ({"several_axes": "it takes only one"} if self._declared.normalized_axes else {})

    def _expression(self) -> str:
        declared = self._declared
        on_arrays = "on_numpy({})" if declared.arrays == "numpy" else "{}"
        text = on_arrays.format("kernel")
        if self.layer:
            how = [self._op.arguments, self.layer.keywords, self.layer.places, declared.axis]
            how += [order_of_sizes(self._function, self._op), bias_keyword(self._function)]
            text = f"from_module(kernel, {', '.join(map(repr, how))})"
        if declared.backward:
            by_place, by_name = backward_arguments(declared.backward, declared)
            forms = f"{self._op.arguments}, {self._op.returns(declared.is_fused)}, {by_place}, {by_name}"
            text = f"with_backward({text}, {on_arrays.format('backward')}, {forms})"
        if declared.axis == self._op.axis:
            return text
        return f"channels_at_end({text})" if declared.axis == -1 else f"over_axis_1({text})"

    def _adapted(self) -> Any:
        """Each has a layer of its own."""
        backward = self._declared.backward and _checked(self._declared.backward, self._declared)
        return eval(self._code, {**vars(adapters), "kernel": self._function, "backward": backward})

    def run(self, case: Case) -> Outputs:
        if not self._is_callable:
            raise SignatureError(self.signature_mismatch)
        declared = self._declared
        momentum = 1 - case.momentum if declared.conventions.momentum_weights_old else case.momentum
        case = self.conventions.as_received(case)
        if case.normalized_axes > 1 and "several_axes" in self.lacks:
            raise NotImplementedError("it takes only one normalised axis")
        if self.layer:
            why = self.layer.why_not(case, momentum) or ("" if declared.ranks else self._ranks.why_not(case))
            if why:
                raise AuditLimitError(why)
            case = replace(case, frozen=(*case.frozen, *self.layer.constant))
        if not declared.track_running_stats:
            case = replace(case, running_mean=None, running_var=None)
        return run_callable(
            self._adapted() if self.layer and not case.timed else self._shared,
            case,
            device=declared.device,
            momentum=momentum,
            implementation=self._implementation,
        )

"""Running a Triton kernel without a GPU, in Triton's interpreter."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

from bnaudit.cases.case import AuditLimitError
from bnaudit.errors import InputError
from bnaudit.system.extras import require

SUFFIX = "@interpreted"  # of a kernel's source, so that a stored run or a command line keeps the choice
# The interpreter holds bf16 as integers and truncates to it, and it passes scalars as fp32.
DTYPES = ("fp32", "fp16")
MOST_ELEMENTS = 1 << 15
MOST_PROGRAMS = 256  # in one launch. Each takes some milliseconds
ADVICE = "without a GPU, a Triton kernel runs with --interpret, or interpret=True"


def is_interpreted(source: object) -> bool:
    return isinstance(source, str) and SUFFIX in source.rpartition(":")[2]


def interpreted(source: str) -> str:
    """The source of the same kernel in the interpreter."""
    if ":" not in source:
        raise InputError(
            "the interpreter takes a kernel of your own that a new process can import, since Triton chooses "
            "it on import; define the kernel at the top level of a file, or give FILE.py:NAME"
        )
    return source if is_interpreted(source) else source + SUFFIX


def interpret() -> None:
    """Choose Triton's interpreter, and fill its gaps. Call it before the kernel is imported."""
    import ast
    import inspect
    import os
    import traceback

    os.environ["TRITON_INTERPRET"] = "1"
    import numpy
    import triton
    import triton.language as tl
    from triton.language.extra import cuda, libdevice
    from triton.runtime import autotuner, interpreter

    def from_language(name: str) -> Any:
        def function(*arguments: Any) -> Any:
            if not hasattr(tl.math, name):
                raise NotImplementedError(f"it has no libdevice.{name}")
            return getattr(tl.math, name)(*arguments)

        return function

    def patch_tensor(tensor: Any, *scope: Any, patch: Any = interpreter._patch_lang_tensor) -> None:
        patch(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())  # older ones fail on NumPy 2.4
        tensor.__bool__ = truth

    def truth(tensor: Any) -> bool:
        """The interpreter takes any block for true, and so would quietly compute something else."""
        if tensor.handle.data.size == 1:
            return bool(tensor.handle.data)
        caller = traceback.extract_stack(limit=2)[0]
        if caller.filename.startswith(triton.__path__[0]) or str(caller.line).startswith("assert "):
            return True
        raise NotImplementedError(f"it has no truth value for a block, at {caller.filename}:{caller.lineno}")

    def logical(operator: str, first: Any, second: Any) -> Any:
        """As the compiler has it: elementwise on tensors, and lazy on constants."""
        if not isinstance(first, tl.tensor):
            return second() if bool(first) == (operator == "and") else first
        if not isinstance(second := second(), tl.tensor):
            return first if bool(second) == (operator == "and") else second
        return (first != 0) & (second != 0) if operator == "and" else (first != 0) | (second != 0)

    def negated(value: Any) -> Any:
        return value == 0 if isinstance(value, tl.tensor) else not value

    def visit_bool_op(transformer: Any, node: Any) -> Any:
        result, *others = transformer.generic_visit(node).values
        for other in others:
            later = ast.Lambda(ast.parse("lambda: 0", mode="eval").body.args, other)  # type: ignore[attr-defined]
            operator = ast.Constant(type(node.op).__name__.lower())
            result = ast.Call(ast.Name("_logical", ast.Load()), [operator, result, later], [])
        return ast.copy_location(result, node)

    def visit_unary_op(transformer: Any, node: Any) -> Any:
        if not isinstance(transformer.generic_visit(node).op, ast.Not):
            return node
        return ast.copy_location(ast.Call(ast.Name("_negated", ast.Load()), [node.operand], []), node)

    for library in (libdevice, cuda.libdevice):
        for name, _ in inspect.getmembers(library, inspect.isfunction):
            setattr(library, name, from_language(name))
    interpreter._patch_lang_tensor = patch_tensor
    interpreter._logical, interpreter._negated = logical, negated  # a kernel gets this module's globals
    interpreter.ASTTransformer.visit_BoolOp = visit_bool_op
    interpreter.ASTTransformer.visit_UnaryOp = visit_unary_op
    autotuner.Autotuner._bench = lambda *_, **__: [0.0] * 3  # there is nothing to time, so the first one wins
    numpy.seterr(all="ignore")  # as on a GPU


def economise(most_programs: float = MOST_PROGRAMS) -> None:
    """Decline large launches, and skip two things that take most of the time and change no result."""
    from triton.runtime import interpreter

    # It repeats integer arithmetic in 64 bits, for an assertion that only debug mode checks.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    # On each call of a helper it patches triton.language again. Once for each module and launch is enough.
    patch_and_call, patched = interpreter.InterpretedFunction.__call__, set[str]()

    def call(helper: Any, *arguments: Any, **keywords: Any) -> Any:
        if helper.fn.__module__ in patched:
            return helper.rewrite()(*arguments, **keywords)
        patched.add(helper.fn.__module__)
        return patch_and_call(helper, *arguments, **keywords)

    def launch(x: int, y: int, z: int) -> None:
        if x * y * z > most_programs:
            raise AuditLimitError(f"the interpreter cannot afford over {most_programs} programs in a launch")
        patched.clear()
        type(builder).set_grid_dim(builder, x, y, z)

    interpreter.InterpretedFunction.__call__, builder.set_grid_dim = call, launch


@cache
def start() -> None:
    """For the rest of this process's life."""
    os.environ["TRITON_INTERPRET"] = "1"
    require("triton", "triton", "--interpret")
    interpret()
    economise()


def is_chosen() -> bool:
    """Whether Triton's kernels are interpreted in this process, by us or by the user's own setting."""
    module = sys.modules.get("triton.runtime.interpreter")
    return module is not None and os.environ.get("TRITON_INTERPRET", "0") != "0"


def versions() -> dict[str, str]:
    return {"triton": f"{sys.modules['triton'].__version__}, interpreted"}


@contextmanager
def declining_gaps() -> Iterator[None]:
    """What the interpreter lacks, such as inline assembly, is no fault of the kernel's."""
    from triton.runtime.errors import InterpreterError

    try:
        yield
    except InterpreterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, NotImplementedError):
            raise AuditLimitError(f"Triton's interpreter cannot run it: {cause}") from None
        raise

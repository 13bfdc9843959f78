"""What an exception out of a kernel means: that it declines the case, or that it crashed."""

import dis
import traceback
from pathlib import Path
from types import TracebackType

from bnaudit.cases.case import AuditLimitError, SignatureError
from bnaudit.paths.base import KernelPath
from bnaudit.paths.cuda_device import is_device_fault
from bnaudit.paths.importing import UserCode
from bnaudit.paths.user import interpreter
from bnaudit.results.declarations import NO_GRADIENT
from bnaudit.wording import one_line

_OWN_FOLDER = str(Path(__file__).parent.parent)
_CONVERSIONS = ("to_numpy", "to_tensor")  # our functions that only read what a kernel returned
_RAISE = dis.opmap["RAISE_VARARGS"]
_HINT = (
    "This NotImplementedError is not from a `raise` in the kernel's own code, so it declines nothing. "
    "To decline, raise it yourself. For a kernel with no backward pass or with only some dtypes, "
    "declare that with @bnaudit.kernel(forward_only=True) or dtypes=."
)


def _innermost(error: BaseException) -> TracebackType:
    frames = error.__traceback__
    assert frames
    while frames.tb_next:
        frames = frames.tb_next
    return frames


def is_decline(error: BaseException, path: KernelPath) -> bool:
    """Whether the path's own code raised NotImplementedError.

    torch raises it too, for a missing backward pass or a dtype that an operator lacks. From C++ it appears to
    come from the line that called the operator, so the instruction there must be a `raise`.
    """
    if not isinstance(error, NotImplementedError):
        return False
    last = _innermost(error)
    code, module = last.tb_frame.f_code, last.tb_frame.f_globals.get("__name__", "")
    if code.co_code[last.tb_lasti : last.tb_lasti + 1] != bytes([_RAISE]):
        return False
    return code.co_filename.startswith(_OWN_FOLDER) or (path.code or UserCode()).owns(
        code.co_filename, module
    )


def our_limit_in(error: BaseException) -> str:
    """Why the call could not be run or read, where that is bnaudit's failure and not the kernel's."""
    if isinstance(error, AuditLimitError):
        return str(error).partition("\n")[0]
    code = _innermost(error).tb_frame.f_code
    is_ours = code.co_filename.startswith(_OWN_FOLDER) and code.co_name in _CONVERSIONS
    if is_ours and not is_device_fault(error):
        return f"bnaudit cannot read what it returned: {one_line(error)}"
    return ""


def mismatch_in(error: BaseException) -> str:
    """The fix, where the exception shows that the kernel was not called as it should be."""
    if isinstance(error, SignatureError):
        return str(error)
    modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
    if "triton.runtime.driver" in modules:
        return f'Triton found no GPU; {interpreter.ADVICE}, and on one, with @bnaudit.kernel(device="cuda")'
    is_in_backward = _innermost(error).tb_frame.f_globals.get("__name__", "").startswith("torch.autograd")
    return NO_GRADIENT if is_in_backward and isinstance(error, NotImplementedError) else ""


def crash_message(error: BaseException) -> str:
    """The traceback from the first frame that is not bnaudit's own, with a hint where one is due."""
    if isinstance(error, SignatureError):  # ours, so its frames would tell the user nothing
        return f"TypeError: {error}"
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_OWN_FOLDER):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames, limit=-12))[-6000:].rstrip()
    return f"{text}\nHint: {_HINT}" if isinstance(error, NotImplementedError) else text

"""Running a function in a copy of this process, so that nothing it does in memory reaches the original."""

import os
import signal
from collections.abc import Callable
from multiprocessing import Pipe
from typing import TypeVar

from bnaudit.wording import one_line

T = TypeVar("T")


def in_a_fork(task: Callable[[], T], timeout: float) -> T:
    """Raises ChildProcessError if it fails, dies or takes too long."""
    ours, theirs = Pipe(duplex=False)
    if not (child := os.fork()):
        try:
            theirs.send((task(), ""))
        except BaseException as error:
            theirs.send((None, one_line(error)))
        finally:
            os._exit(0)
    theirs.close()
    try:
        result, failure = ours.recv() if ours.poll(timeout) else (None, f"it took over {timeout:g} s")
    except EOFError:
        failure = "its process died"
    finally:
        ours.close()
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    if failure:
        raise ChildProcessError(failure)
    return result  # type: ignore[return-value]

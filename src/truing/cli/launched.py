"""A command under torchrun or another launcher: rank 0 prints, and all ranks exit together with its code."""

import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout

from truing.core import distributed, launch
from truing.core.errors import InputError

_DISTRIBUTED_COMMANDS = ("audit", "check", "repair")


def run_as_launched(run: Callable[[Sequence[str]], int], arguments: Sequence[str]) -> int:
    if launch.rank_info().size == 1:
        return run(arguments)
    code, captured = None, io.StringIO()
    try:
        with distributed.launched(), ExitStack() as silence:
            if distributed.rank() and not os.environ.get("TRUING_DEBUG"):
                silence.enter_context(redirect_stdout(captured))
                silence.enter_context(redirect_stderr(captured))
            if arguments and arguments[0] in _DISTRIBUTED_COMMANDS:
                code = run(arguments)
            else:
                code = distributed.on_main_process("the command", lambda: run(arguments))
            sys.stdout.flush()
            # torchrun ends all processes as soon as one exits with another code than 0.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            return distributed.broadcast("the exit code", code)
    except InputError:
        if not code:
            raise
        print(captured.getvalue(), end="", file=sys.stderr)  # The first process may not have lived to say it.
        return code

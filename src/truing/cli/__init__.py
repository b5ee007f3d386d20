"""The `truing` command."""

import gc
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from cyclopts import CycloptsError

from truing.cli.app import build_app
from truing.cli.launched import run_as_launched
from truing.cli.streams import guard_streams
from truing.core.errors import InputError, first_line
from truing.core.escaping import printable

_ERROR = 2
_INTERRUPTED = 130
_OBJECTS_PER_COLLECTION = 200_000
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")


def run(arguments: Sequence[str]) -> int:
    """Runs a command and returns its exit code. No error may leave as code 1, which means a failed finding."""
    return _report_errors(partial(_parse_and_run, arguments))


def _parse_and_run(arguments: Sequence[str]) -> int:
    command, bound, _ = build_app().parse_args(list(arguments), exit_on_error=False, print_error=False)
    code = command(*bound.args, **bound.kwargs) or 0
    sys.stdout.flush()
    return code


def _report_errors(work: Callable[[], int]) -> int:
    try:
        return work()
    except KeyboardInterrupt:
        print("Stopped. Run the same command again to continue.", file=sys.stderr)
        return _INTERRUPTED
    except InputError as error:
        message = str(error)
    except CycloptsError as error:
        error.verbose = False
        message = f"{error} See --help."
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        message = f"{place}{error.strerror or first_line(error)}. Mend that, and run the command again to continue."
    except Exception as error:
        if os.environ.get("TRUING_DEBUG"):
            traceback.print_exc()
        message = f"Unexpected {type(error).__name__}: {first_line(error)}. Set TRUING_DEBUG=1 to see where it arose."
    print("\n".join(f"error: {line}" for line in printable(message).splitlines()), file=sys.stderr)
    return _ERROR


def main() -> None:
    guard_streams()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)  # Importing torch makes millions, and each collection walks them.
    if _HUGE_PAGES.exists():
        # On Linux a large tensor otherwise costs a page fault for every 4 kB, each time that it is allocated.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    code = _report_errors(partial(run_as_launched, run, sys.argv[1:]))
    gc.freeze()  # Or the exit would walk them again.
    sys.exit(code)

"""The entry points of the commands. Here an error becomes one message and an exit status."""

import atexit
import errno
import gc
import io
import os
import sys
import traceback
import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

from ..arguments import on_command_line
from ..errors import OnnxSplitError, VerificationError
from ..progress import observing
from .console import (
    BAD_INPUT,
    DIFFERENT,
    DONE,
    INTERRUPTED,
    UNFORESEEN,
    Console,
    discard,
    showing_the_log,
    warn,
)
from .parser import parse


def main(arguments: Sequence[str] | None = None) -> int:
    """Run `onnxsplit`, by default on the process's own arguments, and return the exit status."""
    if arguments is None:
        arguments = sys.argv[1:] or ["--help"]
        _prepare_process()
    return _exit_status(partial(_parse_and_run, arguments))


def export_shards() -> int:
    """Run `onnxsplit-export-shards`, which is `onnxsplit export-shards` under its own name."""
    _prepare_process()
    return main(["export-shards", *(sys.argv[1:] or ["--help"])])


def _run_command(command: Callable[[Namespace], int], options: Namespace) -> int:
    """Run a command, with its progress on the console."""
    console = Console(options.quiet, options.timings)
    log = showing_the_log() if options.verbose and not options.quiet else nullcontext()
    with observing(console), log, warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: warn(f"warning: {message}")
        status = _exit_status(partial(command, options), options.verbose)
    if options.timings:
        warn(console.timings())
    if status == BAD_INPUT and console.published:
        warn("Some of the output was written before that.")
        return UNFORESEEN
    return status


def _exit_status(work: Callable[[], int], verbose: bool = False) -> int:
    """Return the status that `work` gives, or that of its error."""
    try:
        with on_command_line():
            status = work()
        sys.stdout.flush()
        return status
    except OnnxSplitError as error:
        warn(f"error: {error}")
        return DIFFERENT if isinstance(error, VerificationError) else BAD_INPUT
    except OSError as error:
        if _is_a_closed_pipe(error):  # as in `onnxsplit inspect model.onnx | head`
            discard(sys.stdout)
            return DONE
        about = f" ({str(error.filename)!r})" if error.filename else ""
        warn(
            f"error: {error.strerror or error}{about}. Mend that, or choose another place with -o."
        )
        return BAD_INPUT
    except MemoryError:
        warn("error: out of memory. Try --no-verify, or smaller sizes with --dim.")
        return BAD_INPUT
    except KeyboardInterrupt:
        warn("interrupted")
        return INTERRUPTED
    except Exception as error:
        advice = "" if verbose else " -v shows where."
        warn(
            traceback.format_exc()
            if verbose
            else f"error: unforeseen {type(error).__name__}: {error}."
        )
        warn(f"This is a fault in onnxsplit.{advice}")
        return UNFORESEEN


def _is_a_closed_pipe(error: OSError) -> bool:
    """Tell whether the reader of stdout has gone.

    Windows gives EINVAL for that, as it does for other faults, so there the pipe is tried again.
    """
    if sys.platform == "win32" and error.errno == errno.EINVAL and not error.filename:
        try:
            os.write(sys.stdout.fileno(), b"\n")
        except OSError:
            return True
    return isinstance(error, BrokenPipeError)


def _parse_and_run(arguments: Sequence[str]) -> int:
    name, options = parse(arguments)
    from .commands import COMMANDS

    return _run_command(COMMANDS[name], options)


def _prepare_process() -> None:
    """Make the settings that suit a process which runs one command and ends."""
    # A large graph is millions of objects and few cycles, which the collector would scan in vain.
    gc.disable()
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

"""The `onnxsplit` command: errors become one message and an exit status here."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence

from ..errors import OnnxSplitError, VerificationError
from ..progress import observing
from .console import Console, warn
from .parser import parse
from .status import BAD_INPUT, DIFFERENT, DONE, INTERRUPTED


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        arguments = sys.argv[1:] or ["--help"]
        _prepare_process()
    try:
        name, options = parse(arguments)
        from .commands import COMMANDS

        console = Console(options.quiet, options.verbose, options.timings)
        with observing(console):
            status = COMMANDS[name](options)
        if options.timings:
            warn(console.timings())
        sys.stdout.flush()
        return status
    except OnnxSplitError as error:
        warn(f"error: {error}")
        return DIFFERENT if isinstance(error, VerificationError) else BAD_INPUT
    except BrokenPipeError:  # as in `onnxsplit inspect model.onnx | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return DONE
    except OSError as error:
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


def _prepare_process() -> None:
    # A large graph is millions of objects and few cycles, which the collector would scan in vain.
    gc.disable()
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

"""Exit codes: 0 done, 2 bad input, and 3 a KL that --max-kl cannot place.

1 is a KL above --max-kl, a fault under --strict, or a failure of the system.
"""

import importlib
import os
import sys
from collections.abc import Sequence
from io import TextIOWrapper

from approxkl._core.text import printable
from approxkl.cli.arguments import parser


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, TextIOWrapper):  # a terminal may lack ‖ or λ
            stream.reconfigure(errors="backslashreplace")
    options = parser().parse_args(argv)
    try:
        # Each command loads only its own module, which keeps --help and `list` quick.
        module, function = options.handler.split(":")
        status = getattr(importlib.import_module(f"approxkl.cli.{module}"), function)(options)
        sys.stdout.flush()
        return int(status or 0)
    except (ValueError, ImportError) as error:
        return _fail(str(error), 2)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OSError, MemoryError) as error:
        return _fail(f"{error or 'out of memory'}. Earlier results are whole.", 1)
    except KeyboardInterrupt:
        can_resume = options.command == "run"
        _fail("interrupted. The same command resumes." if can_resume else "interrupted.", 130)
        sys.stdout.flush()
        os._exit(130)  # a plain exit would wait for the threads that are still computing


def _fail(message: str, status: int) -> int:
    print(f"approxkl: {printable(message)}", file=sys.stderr, flush=True)
    return status

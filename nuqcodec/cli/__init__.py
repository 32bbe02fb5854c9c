"""The `nuqcodec` command."""

import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from nuqcodec.cli.formatting import escape_unprintable
from nuqcodec.cli.parser import parse_arguments
from nuqcodec.cli.standard_streams import discard_output, open_closed_streams, tolerate_closed_stderr

_TERMINATION_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


def _exit_on_signal(signal_number: int, _: object) -> NoReturn:
    """Unwind the stack, which removes partial output. Further signals would interrupt that, so they are ignored."""
    for termination_signal in _TERMINATION_SIGNALS:
        signal.signal(termination_signal, signal.SIG_IGN)
    sys.exit(128 + signal_number)


def _print_error(message: str) -> None:
    with tolerate_closed_stderr():
        print(f"nuqcodec: {escape_unprintable(message)}", file=sys.stderr, flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and print its result.

    Args:
        argv: The arguments after the program name. Defaults to `sys.argv[1:]`.

    Returns:
        The exit status: 0 on success, 1 on an error, or 128 plus the number of SIGINT or SIGPIPE.

    Raises:
        SystemExit: With status 2 on a usage error, or 128 plus the number of SIGTERM or SIGHUP.
    """
    open_closed_streams()
    arguments = parse_arguments(argv)
    previous_handlers = {number: signal.getsignal(number) for number in _TERMINATION_SIGNALS}
    for number, handler in previous_handlers.items():
        if handler is not signal.SIG_IGN:  # an ignored signal, such as SIGHUP under nohup, stays ignored
            signal.signal(number, _exit_on_signal)
    try:
        print("\n".join(arguments.run(arguments)), flush=True)
    except BrokenPipeError:
        discard_output(sys.stdout)
        return 128 + signal.SIGPIPE
    except (ValueError, TypeError, OSError, MemoryError, RecursionError, ModuleNotFoundError) as error:
        _print_error(str(error) or type(error).__name__)
        return 1
    except KeyboardInterrupt:
        _print_error("interrupted")
        return 128 + signal.SIGINT
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    return 0

"""Run the `boscage` command and map its exceptions to exit statuses."""

from __future__ import annotations

import gc
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import typer

from boscage.cli.app import app
from boscage.cli.output import print_notice
from boscage.utils.optional_dependencies import MissingExtraError

# Typer does not export UsageError, and the module that defines it differs between Typer releases.
_UsageError: Any = typer.BadParameter.__base__

_EXIT_FAILURE = 1
_EXIT_USAGE_ERROR = 2
_EXIT_INTERNAL_ERROR = 70
_EXIT_SIGINT = 130
_EXIT_SIGTERM = 143


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command in `arguments`, or in `sys.argv` if that is None, and exit.

    A user error is reported in one line on standard error.
    """
    is_entry_point = arguments is None
    if is_entry_point:
        # SystemExit unwinds the stack, which removes a partially written output file.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(_EXIT_SIGTERM))
    with warnings.catch_warnings():
        warnings.showwarning = _print_warning
        exit_status = _run_command(arguments)
    if exit_status == _EXIT_SIGINT:
        print_notice("Interrupted.")
    if is_entry_point:
        # The process is about to exit. Without this, the collector traverses every imported object at shutdown, which
        # takes 15% of the CPU time of `boscage predict` on 200 rows.
        gc.freeze()
    sys.exit(exit_status)


def _run_command(arguments: Sequence[str] | None) -> int:
    """Run the Typer application and return the exit status."""
    try:
        return app(arguments, prog_name="boscage", standalone_mode=False) or 0
    except KeyboardInterrupt:
        return _EXIT_SIGINT
    except _UsageError as error:
        return _report_error(f"{error.format_message()} See --help.", _EXIT_USAGE_ERROR)
    except OSError as error:
        return _report_error(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except (ValueError, MissingExtraError) as error:
        return _report_error(str(error))
    except MemoryError:
        return _report_error("There is not enough memory. Use fewer rows or columns.")
    except Exception:
        traceback.print_exc()
        return _report_error("This is a fault in Boscage. Please report it with the lines above.", _EXIT_INTERNAL_ERROR)


def _print_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print_notice(f"Warning: {' '.join(str(message).splitlines())}")


def _report_error(message: str, exit_status: int = _EXIT_FAILURE) -> int:
    """Print `message` as one line and return `exit_status`."""
    print_notice(f"Error: {' '.join(message.splitlines())}")
    return exit_status

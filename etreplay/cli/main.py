"""The `etreplay` command: the only place where errors become messages and exit statuses."""

import argparse
import os
import sys
from collections.abc import Sequence
from difflib import get_close_matches
from importlib import import_module

from etreplay.core.errors import EtreplayError, InputError, print_if_debugging
from etreplay.core.text import printable
from etreplay.core.version import VERSION

BAD_INPUT, FAILED, INTERRUPTED = 2, 3, 130

# Each is a module here with `add_arguments` and `run`, and imports torch only within `run`.
_COMMANDS = {
    "run": "replay a trace, time it, and compare with the original (the default)",
    "inspect": "describe a trace and list every obstacle to replaying it",
    "record": "record an unmodified training or inference script",
    "share": "copy a trace without its data and its names, to send away",
    "resize": "make the recording of another batch size or sequence length, or find the largest that fits",
    "compare": "judge and explain the change between two traces, profiles or results",
    "ab": "gate on two set-ups, measured in alternation",
    "ops": "benchmark each distinct operator call alone",
    "export": "write the step as a Python script, a Chakra trace or a graph",
    "report": "make an HTML, Markdown or CSV report from a saved result",
}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = _parse(list(sys.argv[1:] if argv is None else argv))
        status = import_module(f"etreplay.cli.{args.command}").run(args)
        sys.stdout.flush()
        return status
    except EtreplayError as error:
        return _fail(str(error), BAD_INPUT if isinstance(error, InputError) else FAILED)
    except KeyboardInterrupt:
        return _fail("interrupted", INTERRUPTED)
    except BrokenPipeError:  # As with `| head`. The interpreter would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except Exception as error:  # Python's own status for this is 1, which a gate would read as a regression.
        return _fail(
            f"unexpected {type(error).__name__}: {error}\nSet ETREPLAY_DEBUG=1 to see where.", FAILED
        )


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="etreplay",
        description="Replay a PyTorch Execution Trace and compare its timings with the original.",
        epilog="`etreplay TRACE` is short for `etreplay run TRACE`. "
        "Exit status: 0 done, 1 regression, 2 bad usage or input, 3 the replay failed.",
    )
    parser.add_argument("--version", action="version", version=f"etreplay {VERSION}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    if argv and argv[0] not in (*_COMMANDS, "-h", "--help", "--version"):
        if not os.path.exists(argv[0]) and (meant := get_close_matches(argv[0], _COMMANDS, 1, 0.75)):
            raise InputError(
                f"{argv[0]} is neither a command nor a trace. Did you mean `etreplay {meant[0]}`?"
            )
        argv.insert(0, "run")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv[:1] == [name]:
            import_module(f"etreplay.cli.{name}").add_arguments(command)
    if argv[:1] in (["compare"], ["ab"]) and {"-h", "--help"}.isdisjoint(argv):
        import_module("etreplay.cli.compare").withdraw_verdicts(argv)
    if not argv:
        parser.print_help(sys.stderr)
        parser.exit(BAD_INPUT)
    return parser.parse_args(argv)


def _fail(message: str, status: int) -> int:
    print_if_debugging(sys.exc_info()[1])
    print("error: " + "\n  ".join(map(printable, message.split("\n"))), file=sys.stderr)
    return status

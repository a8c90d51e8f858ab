"""Parses the command line, and turns errors and signals into exit statuses."""

import argparse
import contextlib
import difflib
import io
import os
import signal
import sys
from collections import deque
from collections.abc import Sequence
from typing import Any, TextIO, cast

from lockstep import __version__
from lockstep.cli import batch, bench, control, serve, talk, verify
from lockstep.cli.stderr import LossyStream
from lockstep.options.flags import nested_json, takes_keys
from lockstep.protos.errors import ConfigError, LockstepError
from lockstep.runtime.logs import show_logs

_TRUTHS = {"true": "--", "false": "--no-"}


class _OneValue(argparse.Action):
    """A flag that holds one value. Scripts repeat it to override it, so the loss is only named."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        if option and parser.values_given.setdefault(self, values) != values:
            note = f"{option} is given more than once, and only its last value counts"
            print(f"lockstep: {note}", file=sys.stderr)
        setattr(namespace, self.dest, values)


class _Parser(argparse.ArgumentParser):
    """Takes no abbreviations, but vLLM's `--max_model_len`, `--a-switch false` and `--json.key`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self.register("action", None, _OneValue)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self.values_given: dict[argparse.Action, object] = {}
        given, words = deque(args), []
        while given and given[0] != "--":
            word = given.popleft()
            flag, equals, value = word.partition("=")
            flag, dot, keys = flag.partition(".")
            flag = flag.replace("_", "-")
            action = self._option_string_actions.get(flag)
            if dot and keys and takes_keys(action) and (equals or given):
                equals, value = "=", nested_json(keys, value if equals else given.popleft())
            elif dot:
                action = None
            if isinstance(action, argparse.BooleanOptionalAction) and flag[:5] != "--no-":
                if not equals and given and given[0].lower() in _TRUTHS:
                    value = given.popleft()
                if value.lower() in _TRUTHS:
                    flag, equals, value = _TRUTHS[value.lower()] + flag[2:], "", ""
            words.append(flag + equals + value if action else word)
        namespace, unknown = super().parse_known_args([*words, *given], namespace)
        if unknown:  # refused here, so that the usage and the advice are this subcommand's
            flag = unknown[0].partition("=")[0]
            close = difflib.get_close_matches(flag, self._option_string_actions, n=1, cutoff=0.75)
            advice = f"did you mean {close[0]}?" if close else f"see `{self.prog} --help`"
            self.error(f"unrecognized argument {flag}; {advice}")
        return namespace, unknown


def build_parser() -> argparse.ArgumentParser:
    """The parser of every subcommand. Each sets `run`."""
    parser = _Parser(prog="lockstep", description="Serve a language model, and talk to it.")
    parser.add_argument("--version", action="version", version=f"lockstep {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (serve, talk, batch, verify, control, bench):
        module.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand. The status is 2 for bad usage, 1 for a failure, 130 for an interrupt."""
    parser, words = build_parser(), sys.argv[1:] if argv is None else argv
    if not words:
        parser.print_help(sys.stderr)
        return 2
    args = parser.parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may lack a reply's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    # A full pipe would otherwise block whichever thread logs, and with it every stop.
    with contextlib.redirect_stderr(sys.stderr and cast(TextIO, LossyStream(sys.stderr))):
        return _run(args)


def _run(args: argparse.Namespace) -> int:
    # SIGTERM unwinds as Ctrl-C does, so that every `finally` cleans up.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        show_logs()
        args.run(args)
    except LockstepError as error:
        print(f"lockstep: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # `| head`; without this, the flush at exit would complain again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0

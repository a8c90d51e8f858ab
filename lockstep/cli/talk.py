"""`lockstep generate` and `lockstep chat`."""

import argparse
import contextlib
import io
import re
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TextIO

from lockstep.cli.control import host_and_port
from lockstep.options.args import ServerArgs, api_key_or_default
from lockstep.options.flags import MAIN_OPTIONS, add_flags, options_of
from lockstep.protos.errors import ConfigError, InvalidRequestError
from lockstep.protos.text.requests import ChatPrompt
from lockstep.protos.text.sampling import SamplingParams

if TYPE_CHECKING:
    from lockstep.client import Client

# Without --model these say how to reach a running cluster; all other options need --model.
_CONNECTION_OPTIONS = {"host", "grpc_port", "api_key", "ssl_ca_certs", "seed", "served_model_name"}
_SAMPLING_FLAGS = {
    "temperature": (float, "0 always takes the likeliest token"),
    "top_p": (float, "sample from the likeliest tokens, up to this total probability"),
    "top_k": (int, "sample from this many of the likeliest tokens"),
    "min_tokens": (int, "the shortest reply"),
}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and line feed


class _ReplyInterrupted(KeyboardInterrupt):
    """Ctrl-C, as opposed to SIGTERM, which `main` also turns into `KeyboardInterrupt`."""


def add_commands(commands: Any) -> None:
    source = "from the cluster at --host and --grpc-port, or one started for --model"
    generate_parser = commands.add_parser(
        "generate",
        help="stream one reply",
        description=f"Stream one reply {source}.",
        usage="lockstep generate PROMPT [--model MODEL] [options]",
    )
    generate_parser.add_argument("prompt", metavar="PROMPT", help="- reads standard input")
    generate_parser.add_argument("--chat", action="store_true", help="send it as a user's message")
    generate_parser.set_defaults(run=generate)
    chat_parser = commands.add_parser(
        "chat",
        help="hold a conversation",
        description=f"Chat, with replies {source}.",
        usage="lockstep chat [--model MODEL] [options]",
    )
    chat_parser.set_defaults(run=chat)
    for parser in (generate_parser, chat_parser):
        parser.add_argument("--system-prompt", metavar="TEXT", help="a chat's system message")
        parser.add_argument(
            "--max-tokens",
            type=int,
            default=256,
            metavar="N",
            help="the longest reply (default: 256)",
        )
        parser.add_argument(
            "--stop", action="append", metavar="TEXT", help="ends the reply; may be repeated"
        )
        for name, (kind, text) in _SAMPLING_FLAGS.items():
            parser.add_argument("--" + name.replace("_", "-"), type=kind, metavar="N", help=text)
        add_flags(parser, ServerArgs, {*MAIN_OPTIONS, *_CONNECTION_OPTIONS})


def generate(namespace: argparse.Namespace) -> None:
    text = _stdin().read() if namespace.prompt == "-" else namespace.prompt
    as_chat = namespace.chat or namespace.system_prompt is not None
    prompt = ChatPrompt([*_opening(namespace), {"role": "user", "content": text}])
    with _connect(namespace) as (client, params):
        _stream(client, prompt if as_chat else text, params)


def chat(namespace: argparse.Namespace) -> None:
    messages = _opening(namespace)
    with _connect(namespace) as (client, params), contextlib.suppress(EOFError):
        if typed := _stdin().isatty():
            with contextlib.suppress(ImportError):  # Python can be built without it
                import readline  # noqa: F401 (it gives `input` line editing and history)
            print(
                "Ctrl-C takes back a turn while it is answered, and Ctrl-D leaves.", file=sys.stderr
            )
        while True:
            line = input("> " if typed else "")
            if not line.strip():
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                with _interruptible() if typed else contextlib.nullcontext():
                    answer = _stream(client, ChatPrompt(asked), params)
            except _ReplyInterrupted:
                print()
            except InvalidRequestError as error:  # too long, say: the conversation can go on
                print(f"lockstep: {error}", file=sys.stderr)
            else:
                messages = [*asked, {"role": "assistant", "content": answer}]


def _stdin() -> TextIO:
    """Bytes that do not decode are kept, so that they are refused as an argument's would be."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    return sys.stdin


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise _ReplyInterrupted

    previous = signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _opening(namespace: argparse.Namespace) -> list[dict[str, str]]:
    system = namespace.system_prompt
    return [] if system is None else [{"role": "system", "content": system}]


@contextlib.contextmanager
def _connect(namespace: argparse.Namespace) -> Iterator[tuple["Client", SamplingParams]]:
    from lockstep.client import Client

    options = options_of(namespace, ServerArgs)
    names = (*_SAMPLING_FLAGS, "max_tokens", "stop")
    asked = {name: value for name in names if (value := getattr(namespace, name)) is not None}
    args = ServerArgs(**options)
    asked["seed"] = args.seed
    try:
        SamplingParams(**asked)  # refuse a bad value before a model loads
    except InvalidRequestError as error:
        raise ConfigError(str(error)) from None
    with contextlib.ExitStack() as stack:
        if hasattr(namespace, "model"):
            from lockstep.server import Server

            private: dict[str, Any] = {"port": 0, "grpc_port": 0, "disable_log_stats": True}
            address = stack.enter_context(Server(**private | options)).grpc_address
        else:
            if hasattr(namespace, "port"):
                raise ConfigError(
                    "--port is for HTTP, and this command uses gRPC: give --grpc-port"
                )
            if extra := sorted(options.keys() & vars(namespace).keys() - _CONNECTION_OPTIONS):
                raise ConfigError(f"--{extra[0].replace('_', '-')} needs --model")
            address = host_and_port(args.host, args.grpc_port)
        key = api_key_or_default(args.api_key)
        model = getattr(namespace, "served_model_name", [None])[0]
        client = stack.enter_context(Client(address, key, ca_certs=args.ssl_ca_certs, model=model))
        yield client, SamplingParams(**{**client.model_info().default_sampling, **asked})


def _stream(client: "Client", prompt: str | ChatPrompt, params: SamplingParams) -> str:
    pieces = []
    with contextlib.closing(client.stream(prompt, params)) as deltas:
        for choice in (choice for delta in deltas for choice in delta.choices):
            pieces.append(choice.text)
            _write(choice.reasoning, sys.stderr)
            _write(choice.text, sys.stdout)
            if choice.finish_reason and not "".join(pieces).strip():
                cause = choice.finish_reason if choice.stop_reason is None else choice.stop_reason
                print(f"lockstep: the reply is blank; it ended on {cause!r}", file=sys.stderr)
    print()
    return "".join(pieces)


def _write(text: str, file: TextIO) -> None:
    """Keep a model's control characters from driving the terminal."""
    if file.isatty():
        text = _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)
    print(text, end="", file=file, flush=True)

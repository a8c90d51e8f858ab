"""`lockstep status`, `scale` and `stop`: a running cluster, by its HTTP door or through Ray."""

import argparse
import http.client
import json
import os
import ssl
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import Any, NoReturn

from lockstep.options.args import Port, api_key_or_default
from lockstep.options.kinds import convert
from lockstep.protos.config import DeploymentConfig, DoorConfig
from lockstep.protos.errors import ConfigError, LockstepError, UnavailableError

_STOP_MARGIN_S = 60  # past the time that the cluster gives its requests
_CLEAR_SCREEN = "\x1b[H\x1b[J"


class _Door:
    """The control routes of a cluster, with the methods of its `ClusterHandle`."""

    def __init__(self, url: str, api_key: str | None, ca_certs: str | None) -> None:
        if not url.startswith(("http://", "https://")):
            raise ConfigError(f"--url {url}: expected http://HOST:PORT or https://HOST:PORT")
        self._url = url.rstrip("/")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        try:
            context = ssl.create_default_context(cafile=ca_certs)
        except OSError as error:
            raise ConfigError(f"--ssl-ca-certs {ca_certs}: {error}") from None
        # No proxy: the key is for the cluster alone.
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        )

    def status(self) -> Any:
        report = self._call("/status")
        if not (isinstance(report, dict) and {"router", "stats", "groups"} <= report.keys()):
            raise LockstepError(f"what answers at {self._url} is not a Lockstep cluster")
        return report

    def metrics(self) -> str:
        text: str = self._call("/metrics", parse=bytes.decode)
        return text

    def scale(self, replicas: int) -> None:
        self._call("/scale", {"replicas": replicas})

    def stop(self) -> None:
        limit_s = self.status().get("shutdown_timeout_s", 0) + _STOP_MARGIN_S
        self._call("/shutdown", {})
        deadline_s = time.monotonic() + limit_s
        while time.monotonic() < deadline_s:
            try:
                self.status()
            except UnavailableError:
                return
            except LockstepError:
                pass  # the door still answers
            time.sleep(0.2)
        raise LockstepError(f"the cluster at {self._url} still runs after {limit_s:g} s")

    def _call(
        self, route: str, body: object = None, parse: Callable[[bytes], Any] = json.loads
    ) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + route, data, self._headers)
        try:
            with self._opener.open(request, timeout=30) as response:
                return parse(response.read() or b"null")
        except urllib.error.HTTPError as error:
            try:
                reason = json.load(error)["error"]["message"]
            except (ValueError, LookupError, TypeError):
                reason = f"{error.code} {error.reason}"
            raise LockstepError(f"{self._url}{route}: {reason}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            if type(error) is http.client.BadStatusLine:  # its text is the bytes that came
                cause = "the reply is not HTTP; is that the gRPC port?"
            raise UnavailableError(f"no cluster answers at {self._url} ({cause})") from None


def add_commands(commands: Any) -> None:
    status_parser = commands.add_parser("status", help="show a running cluster")
    status_parser.add_argument("--json", action="store_true", help="print what /status returns")
    status_parser.add_argument(
        "--watch",
        nargs="?",
        const=1.0,
        type=float,
        metavar="SECONDS",
        help="add rates and latencies, and show it all again this often (1) until Ctrl-C",
    )
    status_parser.set_defaults(run=status)
    scale_parser = commands.add_parser("scale", help="change a running cluster's number of groups")
    scale_parser.add_argument("replicas", type=int, metavar="N", help="the number of groups")
    scale_parser.set_defaults(run=lambda args: _cluster(args).scale(args.replicas))
    stop_parser = commands.add_parser("stop", help="finish the requests in flight, then stop")
    stop_parser.set_defaults(run=lambda args: _cluster(args).stop())
    for parser in (status_parser, scale_parser, stop_parser):
        parser.add_argument("--host", help=f"the server's address (default: {DoorConfig.host})")
        parser.add_argument("--port", type=int, help=f"its HTTP port (default: {DoorConfig.port})")
        parser.add_argument("--url", help="instead of those two, such as https://HOST:PORT")
        parser.add_argument("--api-key", metavar="KEY", help="else LOCKSTEP_API_KEY")
        parser.add_argument("--ssl-ca-certs", metavar="FILE", help="who signed its certificate")
        parser.add_argument("--address", help="find it through this Ray instead; else RAY_ADDRESS")
        parser.add_argument("--name", help="its name on that Ray")


def status(args: argparse.Namespace) -> None:
    if args.watch is not None and not 0.1 <= args.watch <= 3600:
        raise ConfigError(f"--watch {args.watch:g}: expected 0.1 to 3600 seconds")
    cluster = _cluster(args)
    through_ray = not isinstance(cluster, _Door)
    if args.watch is not None:
        if through_ray:
            cluster.close()
        _watch(_door(cluster.http_url, args) if through_ray else cluster, args.watch, args.json)
    report = cluster.status()
    print(json.dumps(report, indent=2) if args.json else status_table(report))


def _watch(door: _Door, interval_s: float, as_json: bool) -> NoReturn:
    """Once the cluster has answered, an outage is shown and waited out."""
    from lockstep.cli.watch import Window, figures_table

    window, answered = Window(), False
    while True:
        try:
            report = door.status()
            report["figures"] = window.add(door.metrics(), time.monotonic())
            frame, answered = f"{status_table(report)}\n\n{figures_table(report['figures'])}", True
        except LockstepError as error:
            if not answered:
                raise
            report, frame = {"error": str(error)}, str(error)
        frame = f"{_CLEAR_SCREEN * sys.stdout.isatty()}{time.strftime('%H:%M:%S')}  {frame}\n"
        print(json.dumps(report) if as_json else frame, flush=True)
        time.sleep(interval_s)


def status_table(report: dict[str, Any]) -> str:
    """The groups of a `/status` report, one to a line."""
    # A group that is not ready has no fingerprint, nor has one of an earlier release.
    fingerprints = [group.get("fingerprint") or "-" for group in report["groups"]]
    title = "FINGERPRINT".ljust(max(map(len, fingerprints), default=0))
    lines = [
        f"router pid {report['router']['pid']}, stats pid {report['stats']['pid']}",
        f"{'GROUP':<6} {'STATE':<10} {'RUNNING':>7} {'WAITING':>7}  {title}  RANKS",
    ]
    if report.get("http_url"):  # null during the first start
        lines.insert(0, f"HTTP {report['http_url']}, gRPC {report['grpc_address']}")
    for group, fingerprint in zip(report["groups"], fingerprints, strict=True):
        ranks = ", ".join(f"pid {rank['pid']} on {rank['node']}" for rank in group["ranks"])
        lines.append(
            f"{group['id']:<6} {group['state']:<10} {group['running']:>7} {group['waiting']:>7}"
            f"  {fingerprint:<{len(title)}}  {ranks}"
        )
        if group.get("last_error"):
            lines.append(f"       last error: {group['last_error']!r}")
    return "\n".join(lines)


def _cluster(args: argparse.Namespace) -> Any:
    by_door = args.url or args.host or args.port is not None
    if (by_door and (args.address or args.name)) or (args.url and (args.host or args.port)):
        raise ConfigError("give one of --url, --host and --port, or --address and --name")
    address = args.address or os.environ.get("RAY_ADDRESS")
    if not by_door and (address or args.name):
        from lockstep.cluster.launch.launcher import attach

        return attach(address or "auto", args.name or DeploymentConfig.name)
    port = DoorConfig.port if args.port is None else convert("port", args.port, Port)
    return _door(args.url or f"http://{host_and_port(args.host or DoorConfig.host, port)}", args)


def host_and_port(host: str, port: int) -> str:
    """An address, in which an IPv6 host needs brackets."""
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def _door(url: str, args: argparse.Namespace) -> _Door:
    return _Door(url, api_key_or_default(args.api_key), args.ssl_ca_certs)

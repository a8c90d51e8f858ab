"""The client of a running cluster's control routes, over HTTP."""

import http.client
import json
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from typing import Any

from lockstep.protos.errors import ConfigError, LockstepError, UnavailableError

_CALL_TIMEOUT_S = 30.0
_CHANGE_TIMEOUT_S = 86_400.0  # a deploy may download for hours, and each of its steps has a limit
_STOP_MARGIN_S = 60  # past the time that the cluster gives its requests


class ControlClient:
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

    def scale(self, replicas: int, model: str | None = None) -> None:
        self._call("/scale", {"replicas": replicas} | ({"model": model} if model else {}))

    def deploy(self, options: Mapping[str, Any], reset: bool) -> Any:
        return self._change("/deploy", {"options": options, "reset": reset})

    def undeploy(self, model: str) -> None:
        self._change("/undeploy", {"model": model})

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

    def _change(self, route: str, body: object) -> Any:
        self._call("/version")  # so that a wrong address is not waited on for a day
        try:
            return self._call(route, body, timeout_s=_CHANGE_TIMEOUT_S)
        except UnavailableError as error:
            advice = "The change goes on if the cluster still runs: see `lockstep status`."
            raise UnavailableError(f"{error}. {advice}") from None

    def _call(
        self,
        route: str,
        body: object = None,
        parse: Callable[[bytes], Any] = json.loads,
        timeout_s: float = _CALL_TIMEOUT_S,
    ) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + route, data, self._headers)
        try:
            with self._opener.open(request, timeout=timeout_s) as response:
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

"""A `/status` report as `lockstep status` prints it."""

from collections.abc import Sequence
from typing import Any

_VERSION_CHARS = 12


def status_table(report: dict[str, Any]) -> str:
    """Its models, its groups and its tenants, each one to a line."""
    head = [f"router pid {report['router']['pid']}, stats pid {report['stats']['pid']}"]
    if report.get("http_url"):  # null during the first start
        head.insert(0, f"HTTP {report['http_url']}, gRPC {report['grpc_address']}")
    for door in report.get("doors", ()):
        where = f"pid {door['pid']} on {door['node']}" if door["pid"] else "starting"
        head.append(f"door {door['id']}: {where}, {door['restarts']} restarts")
    # A cluster of an earlier release lists no models.
    parts = [head + _groups(report["groups"]), _models(report.get("models", ()))]
    parts.append(_tenants(report.get("tenants", ())))
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _groups(groups: Sequence[dict[str, Any]]) -> list[str]:
    # A group that is not ready has no fingerprint, nor has one of an earlier release.
    fingerprints = [group.get("fingerprint") or "-" for group in groups]
    title = "FINGERPRINT".ljust(max(map(len, fingerprints), default=0))
    lines = [f"{'GROUP':<6} {'STATE':<10} {'RUNNING':>7} {'WAITING':>7}  {title}  RANKS"]
    are_mixed = len({group.get("edition") for group in groups}) > 1
    for group, fingerprint in zip(groups, fingerprints, strict=True):
        ranks = ", ".join(f"pid {rank['pid']} on {rank['node']}" for rank in group["ranks"])
        whose = f"  ({group['model']}, edition {group['edition']})" if are_mixed else ""
        whose += "  (prefill)" if group.get("role") == "prefill" else ""
        lines.append(
            f"{group['id']:<6} {group['state']:<10} {group['running']:>7} {group['waiting']:>7}"
            f"  {fingerprint:<{len(title)}}  {ranks}{whose}"
        )
        if group.get("last_error"):
            lines.append(f"       last error: {group['last_error']!r}")
    return lines


def _models(models: Sequence[dict[str, Any]]) -> list[str]:
    columns = ("name", "state", "replicas", "queued", "edition")
    rows = [[*(model[c] for c in columns), _version(model), model["source"]] for model in models]
    titles = ["MODEL", "STATE", "GROUPS", "QUEUED", "EDITION", "VERSION", "SOURCE"]
    head, *table = _aligned(titles, rows)
    lines = []
    for model, line in zip(models, table, strict=True):
        lines.append(line)
        if rollout := model.get("rollout"):
            target = (
                f"edition {rollout['edition']}, {_version(rollout)} from {_cell(rollout['source'])}"
            )
            lines.append(f"       rollout: {rollout['step']} ({target})")
        if model.get("last_error"):
            lines.append(f"       last error: {model['last_error']!r}")
    return [head, *lines] if lines else []


def _tenants(tenants: Sequence[dict[str, Any]]) -> list[str]:
    columns = ("name", "weight", "in_flight", "max_concurrent_requests", "tokens_per_minute")
    rows = [[*(tenant[c] for c in columns), _allowed(tenant["models"])] for tenant in tenants]
    titles = ["TENANT", "WEIGHT", "IN FLIGHT", "AT MOST", "TOKENS/MIN", "MODELS"]
    return _aligned(titles, rows) if rows else []


def _allowed(models: list[str] | None) -> str:
    return "all" if models is None else ", ".join(models) or "none"


def _version(edition: dict[str, Any]) -> str | None:
    version: str | None = edition["version"]
    return version and version[:_VERSION_CHARS]


def _aligned(titles: list[str], rows: list[list[Any]]) -> list[str]:
    cells = [titles, *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _cell(value: object) -> str:
    text = "-" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(text)

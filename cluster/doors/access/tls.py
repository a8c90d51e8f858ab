"""TLS from PEM files: one set for both doors, and a gRPC client's."""

import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc

from lockstep.protos.config import DoorConfig
from lockstep.protos.errors import ConfigError


@dataclass(frozen=True)
class ServerTls:
    """The same identity and trust, in the form that each library takes."""

    http: ssl.SSLContext
    grpc: grpc.ServerCredentials


def load_server_tls(config: DoorConfig) -> ServerTls | None:
    """None when the doors speak plain text."""
    if config.ssl_certfile is None:
        if config.ssl_keyfile or config.ssl_ca_certs:
            raise ConfigError("ssl_keyfile and ssl_ca_certs need ssl_certfile")
        return None
    chain = _read_pem("ssl_certfile", config.ssl_certfile)
    key = _read_pem("ssl_keyfile", config.ssl_keyfile) if config.ssl_keyfile else chain
    roots = _read_pem("ssl_ca_certs", config.ssl_ca_certs) if config.ssl_ca_certs else None
    context = _context(config.ssl_certfile, config.ssl_keyfile, config.ssl_ca_certs)
    return ServerTls(context, grpc.ssl_server_credentials([(key, chain)], roots, bool(roots)))


def client_tls(
    wanted: bool, ca_certs: str | None, certfile: str | None, keyfile: str | None
) -> grpc.ChannelCredentials | None:
    """A gRPC client's credentials. Naming any file turns TLS on."""
    if keyfile and not certfile:
        raise ConfigError("keyfile needs certfile")
    if not (wanted or ca_certs or certfile):
        return None
    roots = _read_pem("ca_certs", ca_certs) if ca_certs else None
    chain = _read_pem("certfile", certfile) if certfile else None
    key = _read_pem("keyfile", keyfile) if keyfile else chain
    return grpc.ssl_channel_credentials(roots, key, chain)


def _read_pem(option: str, path: str) -> bytes:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise ConfigError(f"{option}: cannot read {path}: {error.strerror}") from None
    if b"-----BEGIN " not in data:
        raise ConfigError(f"{option}: {path} is not a PEM file")
    return data


def _context(certfile: str, keyfile: str | None, ca_certs: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        # Without a password, OpenSSL would ask the terminal for that of an encrypted key.
        context.load_cert_chain(certfile, keyfile, password="")
    except ssl.SSLError as error:
        raise ConfigError(
            f"ssl_certfile {certfile} and ssl_keyfile {keyfile} must be a certificate and its "
            f"unencrypted key: {error}"
        ) from None
    if ca_certs:
        try:
            context.load_verify_locations(ca_certs)
        except ssl.SSLError as error:
            raise ConfigError(f"ssl_ca_certs: {ca_certs} holds no certificate: {error}") from None
        context.verify_mode = ssl.CERT_REQUIRED
    return context

"""How a client and the shards know each other."""

from dataclasses import dataclass

from embedshard._paths import Path


@dataclass(frozen=True, kw_only=True)
class Credentials:
    """For `connect`, in place of the environment's. The files are read again as the client runs.

    Attributes:
        tls_ca_file: Turns TLS on: the authorities that sign the shards' certificates.
        tls_cert_file: With `tls_key_file`, for shards that ask who the client is.
        tls_server_name: What the shards' certificates must name, in place of each host.
        token_file: Its first token is sent: over TLS, or to loopback.
    """

    tls_ca_file: Path | None = None
    tls_cert_file: Path | None = None
    tls_key_file: Path | None = None
    tls_server_name: str | None = None
    token_file: Path | None = None

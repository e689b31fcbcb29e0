"""Self-signed certificates for daemons on loopback."""

import ssl

from tests.support.processes import require, run

HOW_TO_TRUST = (
    "Set SSL_CERT_FILE to a file that has the system's certificates, "
    "and also the daemon's certificate or its CA"
)


def openssl(*arguments):
    require("openssl")
    result = run(["openssl", *arguments])
    assert result.returncode == 0, result.stderr


class Certificate:
    """Its files are in `folder`. A second one with the same `name` replaces them."""

    def __init__(self, folder, name="tls", names="IP:127.0.0.1"):
        self.path, self.key = folder / f"{name}.crt", folder / f"{name}.key"
        openssl(
            *("req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
            *("-subj", "/CN=perfd", "-addext", f"subjectAltName={names}"),
            *("-keyout", self.key, "-out", self.path),
        )
        self.env = {"PERFD_TLS_CERT": str(self.path), "PERFD_TLS_KEY": str(self.key)}
        self.trust = ssl.create_default_context(cafile=self.path)

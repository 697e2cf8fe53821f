"""The mock's certificate, and the authority that the server is told to trust."""

import subprocess

from harness import MOCK_NAME


def make_certificates(folder):
    """Writes authority.pem and mock.pem, each with its .key."""

    def issue(name, subject, *options):
        command = ["openssl", "req", "-x509", "-config", "/dev/null", "-days", "2", "-subj", f"/CN={subject}"]
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", f"{name}.key"]
        subprocess.run([*command, *key, "-out", f"{name}.pem", *options], cwd=folder, check=True)

    def extensions(*texts):
        return [word for text in texts for word in ("-addext", text)]

    issue("authority", "SDK tests", *extensions("basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign"))
    leaf = extensions("basicConstraints=CA:FALSE", "extendedKeyUsage=serverAuth", f"subjectAltName=DNS:{MOCK_NAME}")
    issue("mock", MOCK_NAME, "-CA", "authority.pem", "-CAkey", "authority.key", *leaf)

"""Certificates, made as the manual says."""

import subprocess

from tests.support import needs
from tests.support.machine import ROOT


def make_certificates(directory):
    needs.program("openssl")
    directory.mkdir()
    subprocess.run([ROOT / "deploy/make-certificates.sh"], cwd=directory, check=True, capture_output=True)
    return directory


def tls_flags(directory, name, authority=None):
    flags = [f"--tls-ca={authority or directory}/ca.crt", f"--tls-cert={directory}/{name}.crt"]
    return [*flags, f"--tls-key={directory}/{name}.key"] + ["--tls-server-name=gpuprofd"] * (name == "client")

"""The files in deploy/."""

import subprocess

from tests.support import needs
from tests.support.machine import ROOT

DEPLOY = ROOT / "deploy"


def test_promtool_accepts_the_scrape_settings_and_the_alerts_fire_when_they_should():
    for arguments in (
        ["check", "config", DEPLOY / "prometheus/prometheus.yml"],
        ["test", "rules", ROOT / "tests/fixtures/alerts_test.yml"],
    ):
        done = subprocess.run([needs.program("promtool"), *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

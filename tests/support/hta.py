"""HolisticTraceAnalysis, in an environment of its own because it needs an old pandas."""

import subprocess
import sys

from tests.support.machine import ROOT, SCRIPTS

REQUIREMENTS = ["holistictraceanalysis==0.5.0", "pandas<3"]
ENVIRONMENT = ROOT / ".venv" / "hta"


def command(*arguments):
    """Installs it on first use."""
    python, installed = ENVIRONMENT / "bin" / "python", ENVIRONMENT / "installed"
    if not installed.exists():
        subprocess.run([sys.executable, "-m", "venv", ENVIRONMENT], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *REQUIREMENTS], check=True)
        installed.touch()
    return [python, SCRIPTS / "with_hta.py", *arguments]

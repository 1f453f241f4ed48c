"""Put the NCCL plugin into the wheel. Without a compiler, the rest of gpuprof is still installed."""

import runpy
import shutil
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PluginBuildHook(BuildHookInterface):  # type: ignore[misc]
    _scratch: str | None = None

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        compiling = runpy.run_path(str(Path(self.root) / "nccl" / "compiling.py"))
        self._scratch = tempfile.mkdtemp(prefix="gpuprof-build-")
        editable = version == "editable"
        library = compiling["IN_CHECKOUT"] if editable else Path(self._scratch) / "plugin.so"
        try:
            compiling["compile_for_install"](library, self.app.display_warning)
        except compiling["CompileError"] as error:
            self.app.display_warning(f"gpuprof is being built without its NCCL plugin: {error}")
            return
        if not editable:
            build_data["force_include"][str(library)] = compiling["IN_PACKAGE"]
            build_data["pure_python"] = False
            # The plugin does not use Python, so one wheel serves every version of it.
            build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_').replace('.', '_')}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

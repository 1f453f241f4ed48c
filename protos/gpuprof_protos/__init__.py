"""Every contract between gpuprof's processes: RPCs, places, pages, manifests and spellings."""

__version__ = "0.1.0"

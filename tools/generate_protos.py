"""Regenerate the code for the .proto files, or with --check say whether the committed code matches."""

import re
import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent / "protos"

# protoc pins its output to the protobuf release that it came with. The rest of the output loads on 4.21
# and later, which `make test-packaging` checks.
_VERSION_PIN = re.compile(
    r"^from google.protobuf import runtime_version .*?\n|^_runtime_version\.Validate.*?^\)\n",
    re.DOTALL | re.MULTILINE,
)


def generate() -> dict[Path, str]:
    sources = sorted(map(str, ROOT.rglob("*.proto")))
    with tempfile.TemporaryDirectory() as out:
        if protoc.main(["protoc", f"-I{ROOT}", f"--python_out={out}", f"--pyi_out={out}", *sources]):
            raise SystemExit("protoc failed")
        return {
            ROOT / path.relative_to(out): _VERSION_PIN.sub("", path.read_text())
            for path in Path(out).rglob("*_pb2.py*")
        }


def main() -> None:
    for path, code in generate().items():
        if "--check" not in sys.argv:
            path.write_text(code)
        elif not path.exists() or path.read_text() != code:
            raise SystemExit(f"{path.name} does not match its .proto file; run `make protos`")


if __name__ == "__main__":
    main()

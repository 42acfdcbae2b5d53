"""Run a command with each dependency but torch at the lowest version that pyproject.toml allows.

Those versions go in a folder that is searched first, so torch need not be installed a second time.
"""

import os
import subprocess
import sys
import sysconfig
import tomllib
import zlib
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement


def pins() -> list[str]:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    declared = map(Requirement, project["dependencies"])
    lowest = {
        each.name: bound.version
        for each in declared
        for bound in each.specifier
        if bound.operator == ">=" and (not each.marker or each.marker.evaluate())
    }
    return [f"{name}=={number}" for name, number in lowest.items() if name != "torch"]


def main() -> int:
    folder = Path(sysconfig.get_path("data"), f"minimum-{zlib.crc32(' '.join(pins()).encode()):x}")
    if not folder.is_dir():
        install = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-warn-conflicts",
            "--only-binary",
            ":all:",
        ]
        subprocess.run([*install, "--target", folder, *pins()], check=True)
    print(f"With torch {version('torch')} and {', '.join(pins())}", flush=True)
    return subprocess.run(sys.argv[1:], env=os.environ | {"PYTHONPATH": str(folder)}).returncode


if __name__ == "__main__":
    sys.exit(main())

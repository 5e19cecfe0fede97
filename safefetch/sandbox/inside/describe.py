"""Reports where an interpreter's files are. Run as a script, it prints that as JSON."""

import json
import os
import site
import sys
from typing import Any


def environment() -> "dict[str, Any]":
    names = ("site-packages", "dist-packages")
    folders = [os.path.abspath(path) for path in sys.path if os.path.basename(path) in names]
    users, standard = site.getusersitepackages(), site.getsitepackages()
    variables = {}
    if users in folders:
        variables["PYTHONUSERBASE"] = site.getuserbase()
    others = [path for path in folders if path != users and path not in standard]
    if others:
        variables["PYTHONPATH"] = os.pathsep.join(others)
    return {
        "executable": os.path.abspath(sys.executable),
        "version": list(sys.version_info[:3]),
        "prefixes": [sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix],
        "package_folders": folders,
        "variables": variables,
    }


if __name__ == "__main__":
    print("\n" + json.dumps(environment()))

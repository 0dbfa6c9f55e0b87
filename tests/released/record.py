"""`make record-release`: records the last commit in a folder named after its version."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import gatherops
import interface
import stored
from helpers import ROOT


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()


folder = Path(__file__).parent / gatherops.__version__
if git("status", "--porcelain", "python", "include", "src", "bindings"):
    sys.exit("The library differs from the last commit; commit it first.")
if folder.exists():
    sys.exit(f"{folder} exists, and a release is recorded only once.")
with tempfile.TemporaryDirectory() as draft:
    versions = {"torch": str(torch.__version__), "transformers": transformers.__version__}
    Path(draft, "versions.json").write_text(json.dumps(versions) + "\n")
    parts = (
        f'"{part}": {{\n' + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in rows.items())
        for part, rows in interface.describe().items()
    )
    Path(draft, "interface.json").write_text("{" + "\n},\n".join(parts) + "\n}}\n")
    stored.write(Path(draft))
    shutil.copytree(draft, folder)
print(f"Recorded {folder}")

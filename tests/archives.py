"""Small saved fits, and helpers that read and edit their archives."""

import hashlib
import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from tables import make_drifting_data

import upweight as uw

ROWS = make_drifting_data(row_count=60)


def fit_workflow(rows, **options):
    return uw.Workflow(time="t", target="y", **options).fit(rows)


def expect_error(pattern):
    return pytest.raises(uw.UpweightError, match=f"(?s){pattern}")


def read_members(path):
    with zipfile.ZipFile(path) as file:
        return {name: file.read(name) for name in file.namelist()}


def write_members(path, members):
    """Write a file as `upweight.storage.archive` describes it."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as file:
        file.comment = bytes(64)
        for name, data in members.items():
            file.writestr(name, data)
    body = buffer.getvalue()[:-64]
    path.write_bytes(body + hashlib.sha256(body).hexdigest().encode())


def rewrite_document(path, **entries):
    members = read_members(path)
    document = json.loads(members["upweight.json"]) | entries
    write_members(path, members | {"upweight.json": json.dumps(document)})


def start_python(code, *arguments):
    directories = str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, directories))}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)

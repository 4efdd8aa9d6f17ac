import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def open_folder():
    """A folder that any user may write to. Only its owner can reach a `tmp_path`."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


@pytest.fixture
def small_disk(tmp_path):
    """An empty file system of 4 MiB, mounted in a private namespace that ends with the test."""
    if sys.platform != "linux":
        pytest.skip("only Linux lets a user mount a file system")
    script = 'mount -t tmpfs -o size=4m tmpfs "$0" && echo mounted && read until_the_end'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        is_mounted = holder.stdout.readline() == b"mounted\n"
        if not is_mounted and os.getuid() != 0:
            pytest.skip("this system gives namespaces only to root")
        assert is_mounted
        yield Path(f"/proc/{holder.pid}/root{tmp_path}")

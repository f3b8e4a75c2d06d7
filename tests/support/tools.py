"""External programs that tests use. If one is missing the test is skipped, or fails in CI."""

import os
import shutil
import subprocess
import time

import pytest


def require_tool(program):
    """Return the path of `program`, or skip or fail the test if it is not installed."""
    if path := shutil.which(program, path=os.environ["PATH"] + ":/usr/sbin"):
        return path
    fail_or_skip = pytest.fail if os.environ.get("STRIDEC_REQUIRE_TOOLS") else pytest.skip
    return fail_or_skip(f"{program} is not installed; .ci/run lists the Debian packages")


def run_tool(*command, cwd=None, status=0, env=None):
    """Run `command`, assert that it exits with `status`, and return its stdout and stderr."""
    program = command[0] if "/" in str(command[0]) else require_tool(command[0])
    process = subprocess.run(
        [program, *command[1:]], cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True, timeout=300
    )
    assert process.returncode == status, process.stdout + process.stderr
    return process.stdout + process.stderr


def wait_until(condition):
    """Poll `condition` until it is true, with a timeout of 30 seconds. Return whether it became true."""
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.01)
    return False

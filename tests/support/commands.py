"""Running fairdyn's command line as its users do."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from click.testing import CliRunner

import fairdyn
from fairdyn.cli.main import main


def start_cli(*arguments, env=None, before=(), **options):
    command = [*before, sys.executable, "-m", "fairdyn", *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    return subprocess.Popen(command, env=os.environ | (env or {}), **options)


def wait_for_exit(process, status=0, seconds=400):
    try:
        output = process.communicate(timeout=seconds)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    assert "Traceback" not in (output or "") and "RuntimeWarning" not in (output or ""), output
    return output


def run_cli(*arguments, status=0, **options):
    return wait_for_exit(start_cli(*arguments, **options), status)


def invoke_cli(*arguments, status=0):
    """Run a command that starts no Ray in this process, and return its output."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {seconds} s"
        time.sleep(0.01)


def list_unit_files(out):
    return {path.name: path.stat().st_mtime_ns for path in Path(out, "units").glob("*.parquet")}


def assert_same_results(a, b):
    a, b = fairdyn.load(a), fairdyn.load(b)
    assert not a.missing and not b.missing
    assert a.scores.select("model", "revision", "task", "item").equals(
        b.scores.select("model", "revision", "task", "item")
    )
    np.testing.assert_allclose(a.scores["logprob"], b.scores["logprob"], atol=1e-4)
    np.testing.assert_allclose(a.metrics["value"], b.metrics["value"], rtol=1e-3, atol=1e-4)

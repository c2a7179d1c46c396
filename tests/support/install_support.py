"""Installs the last commit in each of the ways that users do."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ROUTES = ("clone", "wheel", "zip")
needs_repository = pytest.mark.skipif(
    not (ROOT / ".git").exists(), reason="installs from the repository"
)


def install(route, folder):
    """Gives the folder that holds the package, and its command under `bin`."""
    if route == "zip":
        source = folder / "source.zip"
        _run("git", "-C", ROOT, "archive", "--prefix=source/", "--output", source, "HEAD")
    else:
        source = folder / "clone"
        _run("git", "clone", "--quiet", ROOT, source)
    if route == "wheel":
        _pip("wheel", source, "--wheel-dir", folder)
        [source] = folder.glob("*.whl")
    _pip("install", source, "--no-compile", "--target", folder / "site")
    return folder / "site"


def _pip(*arguments):
    _run(sys.executable, "-m", "pip", *arguments, "--no-deps", "--quiet")


def _run(*command):
    subprocess.run(list(map(str, command)), check=True)

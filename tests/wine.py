"""Run the tests on Windows CPython under Wine: ``python -m tests.wine FOLDER [ARGS]``.

It needs ``wine``, ``micromamba`` and ``uv``. It builds the Python in FOLDER if that has
none, installs the project into it, and passes ARGS to pytest.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
VERSION = "3.12"


def run(*command, **options):
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, **options)


def create_environment(prefix, *arguments):
    run(
        *["micromamba", "create", "--yes", "--quiet", "--prefix", prefix],
        *["--channel", "conda-forge", *arguments],
    )


def create_python(home):
    create_environment(home, "--platform", "win-64", f"python={VERSION}")
    # micromamba puts pip here, as on Linux, and Wine would take this for `Lib`.
    shutil.rmtree(home / "lib")
    # `platform` asks WMI for the version, which Wine 8 cannot answer.
    (home / "DLLs/_wmi.pyd").unlink()
    # Compiled Rust, as in cryptography and pydantic, takes its random bytes from a
    # library that Wine 8 lacks. This one passes the call on to an older function.
    linker = home.parent / "linker"
    create_environment(linker, "lld")
    run(
        *[linker / "bin/lld-link", "/dll", "/noentry", "/noimplib", "/machine:x64"],
        "/export:ProcessPrng=advapi32.SystemFunction036",
        f"/out:{home}/bcryptprimitives.dll",
        home / "libs/python3.lib",  # it wants an input, and takes nothing from this
    )


def install_project(home):
    packages = home / "Lib/site-packages"
    run(
        *["uv", "pip", "install", "--quiet", "--target", packages],
        *["--python-platform", "x86_64-pc-windows-msvc", "--python-version", VERSION],
        *["--reinstall-package", "trio_abandon", f"{ROOT}[test]"],
        "--link-mode=copy",  # so that the change below stays out of uv's cache
    )
    # At its start Trio compares two ways to get at a socket. Wine has only one.
    backend = packages / "trio/_core/_io_windows.py"
    backend.write_bytes(
        backend.read_bytes().replace(
            b"WSAIoctls.SIO_BSP_HANDLE_SELECT", b"WSAIoctls.SIO_BASE_HANDLE"
        )
    )
    # Anthropic's SDK sets these options wherever Python has them. Wine 8 refuses them.
    (packages / "sitecustomize.py").write_text(
        "import socket\n"
        "for name in 'TCP_KEEPCNT', 'TCP_KEEPIDLE', 'TCP_KEEPINTVL':\n"
        "    delattr(socket, name)\n"
        "    socket.__all__.remove(name)\n"
    )


def main(folder, arguments):
    for program in ["wine", "micromamba", "uv"]:
        if shutil.which(program) is None:
            sys.exit(f"this needs {program} on PATH")
    home = folder / "python"
    environment = {
        **os.environ,
        "WINEPREFIX": str(folder / "prefix"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml=",  # or Wine asks to download them
        "WINEPATH": f"Z:{home};Z:{home}/Library/bin",
    }
    if not home.exists():
        create_python(home)
        run("winecfg", "-v", "win10", env=environment)
    install_project(home)
    # Python under Wine cannot use a file or a terminal of Linux's as a standard stream.
    with subprocess.Popen(
        ["wine", home / "python.exe", "-m", "pytest", *arguments],
        cwd=ROOT,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as tests:
        tests.stdin.close()
        while output := tests.stdout.read1():
            sys.stdout.buffer.write(output)
            sys.stdout.flush()
    return tests.returncode


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), sys.argv[2:]))

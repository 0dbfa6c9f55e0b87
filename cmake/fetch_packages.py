"""Unpack one pinned conda-forge package into a folder, for builds that find no installed copy."""

import argparse
import asyncio
import os
import shutil
from pathlib import Path


async def unpack(package: str, sha256: str, destination: Path) -> None:
    """Download `package`, check it, and only then give it its final name."""
    from rattler import Channel, Client
    from rattler.package_streaming import download_and_extract

    partial = destination.with_name(destination.name + ".partial")
    shutil.rmtree(partial, ignore_errors=True)
    url = Channel("conda-forge").base_url + package
    digest, _ = await download_and_extract(Client(), url, partial)
    if digest.hex() != sha256:
        raise SystemExit(f"{package} should have SHA-256 {sha256}, got {digest.hex()}")
    partial.rename(destination)


def main() -> None:
    """Run from the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", help="such as linux-64/name-1.0-build.conda")
    parser.add_argument("sha256")
    parser.add_argument("destination", type=Path)
    arguments = parser.parse_args()
    asyncio.run(unpack(arguments.package, arguments.sha256, arguments.destination))
    # py-rattler's threads can crash the interpreter's shutdown.
    os._exit(0)


if __name__ == "__main__":
    main()

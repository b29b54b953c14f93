"""Pack the cache's cubins for a machine with no network: `python -m benchmarks.gpu.kit 90 build/gpu-kit.tar.xz`."""

import subprocess
import sys
import tarfile
from pathlib import Path

from minitensor_kernels import cache
from minitensor_kernels.cuda import toolchain

MOST_MIB = 64  # with the checkout


def checkout_bytes():
    command = "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"
    paths = map(Path, subprocess.run(command, capture_output=True, text=True, check=True).stdout.split("\0"))
    return sum(path.stat().st_size for path in paths if path.is_file())


def main(architecture, kit):
    """The cache's other entries are for this machine's processor, or for other versions of the source."""
    names = sorted(toolchain._entry_name(kernel, int(architecture)) for kernel in toolchain.cached_kernels())
    paths = [path for name in names if (path := cache.folder() / name).exists()]
    Path(kit).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(kit, "w:xz", preset=2) as archive:
        for path in paths:
            archive.add(path, path.name)
    size, checkout = Path(kit).stat().st_size / 2**20, checkout_bytes() / 2**20
    print(f"{kit} has {len(paths)} kernels for sm_{architecture} in {size:.1f} MiB; the checkout is {checkout:.1f} MiB")
    if size + checkout >= MOST_MIB:
        sys.exit(f"error: together they must stay under {MOST_MIB} MiB")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The seed that chooses which cases a run samples or generates. Each commit has its own."""

import os
import subprocess
import zlib
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parent.parent


def seed_of(root):
    """From the commit or, where git knows of none, from the product's source."""
    if (root / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "-C", root, "rev-parse", "HEAD"]
            return int(subprocess.check_output(command, stderr=subprocess.DEVNULL)[:7], 16)
    sources = sorted(root.glob("wave_lang/**/*.py"))
    return zlib.crc32(b"".join(path.read_bytes() for path in sources)) >> 4


SEED = int(os.environ.get("TEST_SEED") or seed_of(ROOT))
# Workers inherit it, so they agree even if a commit is made while they start.
os.environ["TEST_SEED"] = str(SEED)


def seeds(count):
    """For a generator's cases. A case's id is its seed, and `TEST_SEED=<id>` makes it the first."""
    return range(SEED, SEED + count)

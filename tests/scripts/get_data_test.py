"""scripts/get-data against a server on loopback that serves Debian's copy of the data."""

import functools
import http.server
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import unittest
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts/get-data"
DEBIAN = Path("/usr/share/datasets/fashion-mnist")
LABELS = "t10k-labels-idx1-ubyte.gz"


class GetData(unittest.TestCase):
    def setUp(self):
        root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.served, self.folder = root / "served", root / "my cache"
        shutil.copytree(DEBIAN, self.served)
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=self.served)
        self.server = self.enterContext(http.server.HTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=self.server.serve_forever).start()
        self.addCleanup(self.server.shutdown)

    def get(self):
        source = f"http://127.0.0.1:{self.server.server_port}"
        command = [sys.executable, SCRIPT, "--folder", self.folder, "--source", source]
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"no_proxy": "*"}, check=False)

    def test_it_downloads_once_and_mends_a_damaged_copy(self):
        self.assertEqual(self.get().stdout.strip(), str(self.folder))
        (self.folder / LABELS).write_bytes(b"damaged")
        self.assertEqual(self.get().stderr.count("Downloading"), 1)
        self.assertEqual((self.folder / LABELS).read_bytes(), (DEBIAN / LABELS).read_bytes())

    def test_a_wrong_or_missing_file_is_named_and_not_kept(self):
        shutil.copy(DEBIAN / "train-labels-idx1-ubyte.gz", self.served / LABELS)
        self.assertIn(f"{LABELS} has the wrong checksum", self.get().stderr)
        (self.served / LABELS).unlink()
        result = self.get()
        self.assertEqual(result.returncode, 1)
        self.assertIn("404", result.stderr)
        self.assertFalse((self.folder / LABELS).exists())


if __name__ == "__main__":
    if not DEBIAN.exists():
        sys.exit(77)  # Meson's code for a skipped test
    unittest.main()

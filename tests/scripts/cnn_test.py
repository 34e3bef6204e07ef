"""examples/cnn as a user runs it, on a small data set made here: each class is one bright line."""

import random
import re
import struct
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

CNN = sys.argv.pop(1)


def write_set(folder, name, count):
    draw = random.Random(count)
    labels = bytes(draw.randrange(10) for _ in range(count))
    lines = (
        bytes([255] * 28) if y == 4 + 2 * label else bytes(draw.randrange(64) for _ in range(28))
        for label in labels
        for y in range(28)
    )
    (folder / f"{name}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, count, 28, 28) + b"".join(lines))
    (folder / f"{name}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, count) + labels)


class Cnn(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        write_set(self.folder, "train", 400)
        write_set(self.folder, "t10k", 40)

    def run_cnn(self, *flags, devices="2"):
        command = [CNN, "--data", self.folder, "--batch-size", "16", "--devices", devices, *flags]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    def test_it_learns_with_the_losses_of_one_device(self):
        runs = [self.run_cnn(devices="1"), self.run_cnn(devices="3"), self.run_cnn("--strategy", "ddp")]
        losses = [float(re.findall(r"loss (\S+)", run.stdout)[-1]) for run in runs]
        for run, loss in zip(runs, losses):
            self.assertGreater(float(re.findall(r"test accuracy (\S+)", run.stdout)[0]), 0.9)
            self.assertAlmostEqual(loss, losses[0], delta=0.01)
        self.assertIn("cpu:2 peaked at", runs[1].stdout)

    def test_a_resumed_run_saves_the_same_file_as_one_that_never_stopped(self):
        whole, parts = self.folder / "whole", self.folder / "parts"
        self.run_cnn("--epochs", "2", "--save", whole)
        self.run_cnn("--epochs", "1", "--save", parts)
        self.assertNotEqual(parts.read_bytes(), whole.read_bytes())
        self.run_cnn("--epochs", "2", "--resume", parts, "--save", parts)
        self.assertEqual(parts.read_bytes(), whole.read_bytes())

    def assert_error(self, run, words):
        self.assertEqual(run.returncode, 1)
        self.assertIn(words, run.stderr)

    def test_bad_input_is_a_message_and_not_a_crash(self):
        self.assert_error(self.run_cnn(devices="cpu:0,gpu"), '"gpu" is not a device')
        self.assert_error(self.run_cnn("--resume", self.folder / "absent"), "absent")
        images, labels = self.folder / "train-images-idx3-ubyte", self.folder / "train-labels-idx1-ubyte"
        labels.write_bytes(labels.read_bytes()[:8] + bytes([10] * 400))
        self.assert_error(self.run_cnn(), "class 10 is out of range")
        images.write_bytes(images.read_bytes()[:1000])
        self.assert_error(self.run_cnn(), images.name)
        images.write_bytes(labels.read_bytes())
        self.assert_error(self.run_cnn(), "28 x 28 images")
        images.unlink()
        self.assert_error(self.run_cnn(), "--data")


if __name__ == "__main__":
    unittest.main()

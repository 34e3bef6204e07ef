"""The examples that read and write pictures, as a user runs them. Each class is noise of one colour."""

import random
import re
import struct
import subprocess
import sys
import tempfile
import unittest
import zlib
from pathlib import Path

CNN, GAN = sys.argv.pop(1), sys.argv.pop(1)
COLOURS = ("red", "green", "blue")


def write_png(path, width, height, channel):
    draw = random.Random(path.name)
    rows = b"".join(
        bytes([0, *(draw.randrange(100) + 150 * (i % 3 == channel) for i in range(3 * width))]) for _ in range(height)
    )
    chunks = [b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_classes(root, count, names=COLOURS):
    for name in names:
        (root / name).mkdir(parents=True)
        (root / name / "notes.txt").write_text("not a picture")
        for i in range(count):
            write_png(root / name / f"{i}.png", 20 + 3 * i, 40 - i, COLOURS.index(name))


def run(*words):
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True, check=False)
    return done.returncode, done.stdout + done.stderr


class Pictures(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.root = self.folder / "pictures"

    def cnn(self, *flags, status=0):
        code, output = run(CNN, "--images", self.root, "--batch-size", 7, "--devices", 2, *flags)
        self.assertEqual(code, status, output)
        return output

    def test_it_learns_the_classes_alike_under_both_strategies(self):
        write_classes(self.root, 10)
        outputs = [self.cnn("--epochs", 2), self.cnn("--epochs", 2, "--strategy", "ddp", "--log", self.folder / "log")]
        for output in outputs:
            self.assertIn("24 pictures to train on, and 6 to test (every fifth). The classes: blue, green, red", output)
            self.assertIn("test accuracy 1.0000", output)
        first, second = (float(re.findall(r"loss (\S+)", output)[0]) for output in outputs)
        self.assertAlmostEqual(first, second, delta=0.002)
        (log,) = (self.folder / "log").iterdir()
        self.assertEqual((log.read_bytes().count(b"loss"), log.read_bytes().count(b"test_accuracy")), (8, 1))

    def test_train_and_val_are_not_taken_for_classes(self):
        write_classes(self.root / "train", 8)
        write_classes(self.root / "val", 2, ["red"])
        output = self.cnn("--epochs", 2)
        self.assertIn("24 pictures to train on, and 2 to test", output)
        self.assertIn("test accuracy 1.0000", output)

    def test_it_resumes_exactly_with_any_workers_but_not_on_other_pictures(self):
        write_classes(self.root, 5)
        whole, parts = self.folder / "whole", self.folder / "parts"
        self.cnn("--epochs", 2, "--save", whole, "--workers", 0)
        self.cnn("--epochs", 1, "--save", parts)
        self.cnn("--epochs", 2, "--save", parts, "--resume", parts, "--workers", 3)
        self.assertEqual(parts.read_bytes(), whole.read_bytes())
        self.assertIn("another --seed", self.cnn("--resume", whole, "--seed", 1, status=1))
        self.root = self.root.rename(self.folder / "moved")
        self.cnn("--resume", whole)
        write_png(self.root / "blue/00.png", 20, 20, 2)
        self.assertIn("other pictures", self.cnn("--resume", whole, status=1))
        (self.root / "red").rename(self.root / "amber")
        self.assertIn("trained on the classes blue, green, red", self.cnn("--resume", whole, status=1))

    def test_a_bad_folder_or_picture_is_named(self):
        self.assertIn(str(self.root), self.cnn(status=1))
        write_classes(self.root, 5, ["red"])
        self.assertIn("two class folders", self.cnn(status=1))
        write_classes(self.root, 5, ["blue"])
        trained, tested = self.root / "red/1.png", self.root / "red/4.png"
        for cut in (trained, tested):
            cut.write_bytes(cut.read_bytes()[:200])
        output = self.cnn(status=1)
        self.assertIn(str(trained), output)
        self.assertIn(str(tested), output)
        self.assertNotIn("epoch", output)

    def test_the_gan_writes_a_sheet_of_64_samples(self):
        (self.folder / "train-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 1, 28, 28) + bytes(784))
        gan = [GAN, "--data", self.folder, "--devices", 2, "--batch-size", 2, "--width", 2, "--steps", 2, "--sheet"]
        self.assertEqual(run(*gan, self.folder / "sheet.png")[0], 0)
        self.assertEqual(struct.unpack_from(">2I", (self.folder / "sheet.png").read_bytes(), 16), (242, 242))
        code, output = run(*gan, self.folder / "absent/sheet.png")
        self.assertEqual(code, 1)
        self.assertIn("absent/sheet.png", output)


if __name__ == "__main__":
    unittest.main()

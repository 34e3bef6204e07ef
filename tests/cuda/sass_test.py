"""Each of sass.py's rules catches the kernel in slow_kernels.cu that breaks it. The argument is that file's object."""

import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

OBJECT = sys.argv.pop()


def check(line):
    with tempfile.NamedTemporaryFile("w") as chosen:
        print(line, file=chosen, flush=True)
        command = [sys.executable, Path(__file__).with_name("sass.py"), OBJECT, "--list", chosen.name]
        return subprocess.run(command, capture_output=True, text=True, check=False)


class Rules(unittest.TestCase):
    def test_each_rule_fails_its_own_kernels_alone(self):
        lines = [f"{rule} float" for rule in ["sound", "wide_load", "wide_store", "division", "float64", "spills"]]
        done = check("\n".join([*lines, "conversion bfloat16"]))
        self.assertEqual(done.returncode, 1, done.stderr)
        broken = ["wide_load", "wide_store", "division", "division", "float64", "spills", "conversion"]
        self.assertEqual(re.findall(r"^(\w+)<\w+>: \[(\w+)\]", done.stdout, re.M), [(rule, rule) for rule in broken])

    def test_an_exempt_rule_is_not_applied(self):
        self.assertEqual(check("float64 float -float64").returncode, 0)

    def test_a_kernel_that_is_not_there_fails(self):
        done = check("sound uint16")
        self.assertEqual(done.returncode, 1)
        self.assertIn("no such kernel", done.stdout)


if __name__ == "__main__":
    if check("sound float").returncode == 77:
        sys.exit(77)
    unittest.main()

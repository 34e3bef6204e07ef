"""scripts/gpt2-tokens as a user runs it, with a stand-in for the package tokenizers."""

import ast
import os
import struct
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[2] / "scripts/gpt2-tokens"
# A word with the space before it is one token, whose number is its length. The end of a text is 0.
TOKENIZERS = r"""
import re, types

class Tokenizer:
    from_file = staticmethod(lambda path: Tokenizer())
    token_to_id = lambda self, token: 0
    get_vocab_size = lambda self: 100
    no_truncation = no_padding = lambda self: None

    def encode(self, text):
        assert len(text) < 200_000, "the text should come in pieces"
        words = re.findall(r"<\|endoftext\|>| ?\w+|.", text, re.DOTALL)
        return types.SimpleNamespace(ids=[0 if word == "<|endoftext|>" else len(word) for word in words])
"""


class Gpt2Tokens(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (self.folder / "tokenizers.py").write_text(TOKENIZERS)

    def run_script(self, *flags):
        command, environment = [sys.executable, SCRIPT, ".", *flags], os.environ | {"PYTHONPATH": str(self.folder)}
        return subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True, check=False)

    def tokens_of(self, *texts, flags=()):
        for i, text in enumerate(texts):
            (self.folder / str(i)).write_bytes(text.encode())
        run = self.run_script(*flags, "--text", *map(str, range(len(texts))))
        self.assertEqual(run.returncode, 0, run.stderr)
        content = (self.folder / "tokens.npy").read_bytes()
        start = 10 + struct.unpack("<H", content[8:10])[0]
        header = ast.literal_eval(content[10:start].decode())
        self.assertEqual(header["descr"], "<u2")
        return list(struct.unpack(f"<{header['shape'][0]}H", content[start:]))

    def test_each_file_or_line_is_a_document_and_empty_ones_are_left_out(self):
        texts = ("\ufeffone été\r\n\r\nfive\r\n", "", "ab")
        self.assertEqual(self.tokens_of(*texts), [0, 3, 4, 1, 1, 4, 1, 0, 2, 0])
        self.assertEqual(self.tokens_of(*texts, flags=["--lines"]), [0, 3, 4, 0, 4, 0, 2, 0])

    def test_text_may_be_given_twice(self):
        self.assertEqual(self.tokens_of("a", "bc", flags=["--text", "1"]), [0, 2, 0, 1, 0, 2, 0])

    def test_a_long_text_is_not_cut_inside_a_word(self):
        self.assertEqual(self.tokens_of(" sevens" * 50_000), [0, *[7] * 50_000, 0])

    def test_a_prompt_is_printed_as_numbers(self):
        self.assertEqual(self.run_script("--prompt", "Once upon").stdout, "4 5\n")

    def test_a_file_that_cannot_be_read_is_named_and_nothing_is_written(self):
        (self.folder / "latin").write_bytes("été".encode("latin-1"))
        (self.folder / "empty").touch()
        for name, words in (("latin", "latin is not text in UTF-8"), ("empty", "no text"), ("absent", "'absent'")):
            run = self.run_script("--text", name)
            self.assertEqual(run.returncode, 1)
            self.assertRegex(run.stderr, f"^gpt2-tokens: .*{words}")
            self.assertEqual(list(self.folder.glob("tokens.npy*")), [])


if __name__ == "__main__":
    unittest.main()

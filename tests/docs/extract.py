"""Writes the ```cpp blocks of Markdown pages as one C++ file. Usage: extract.py OUTPUT PAGE...

A block with a main() is a whole program. Any other becomes the body of a function that is compiled and never called,
and may use the names that context.h declares.
"""

import re
import sys
from pathlib import Path

parts = ['#include "tests/docs/context.h"\n']
for page in sys.argv[2:]:
    text = Path(page).read_text(encoding="utf-8")
    for block in re.finditer(r"^```cpp\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        line = text.count("\n", 0, block.start(1)) + 1
        code = f'#line {line} "{page}"\n{block[1]}'
        if "int main(" not in code:
            result = "Tensor" if re.search(r"^return ", code, re.MULTILINE) else "void"
            code = f"struct Fragment{len(parts)} : Context {{ {result} run(); }};\n" + (
                f"{result} Fragment{len(parts)}::run() {{\n{code}}}\n"
            )
        parts.append(code)
Path(sys.argv[1]).write_text("".join(parts), encoding="utf-8")

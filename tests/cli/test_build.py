"""What the built program shows of how it was compiled."""

import re
import subprocess

from command import PROGRAM


def test_flattened_validation_formats_no_text_itself():
    # In a wheel fmt is all headers, and each such call would inline it: minutes of compiling.
    def code_of(symbol):
        command = ["objdump", "--no-show-raw-insn", f"--disassemble={symbol}", PROGRAM]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    resolve = "_ZN7ropejit7resolveERKNS_4CallE"
    code = code_of(resolve) + code_of(f"{resolve}.cold")
    assert f"<{resolve}>:" in code
    assert re.findall(r"<(_ZN3fmt\w*vformat\w*)", code) == []

"""What ptxas makes of a PTX file."""

import re
import subprocess

from jax._src.lib import cuda_path


def disassemble(ptx):
    cubin = ptx.with_suffix(".cubin")
    architecture = re.search(r"\.target\s+(\w+)", ptx.read_text())[1]
    subprocess.run(
        [f"{cuda_path}/bin/ptxas", f"-arch={architecture}", ptx, "-o", cubin], check=True
    )
    return subprocess.check_output([f"{cuda_path}/bin/nvdisasm", cubin], text=True)


def main_loop(ptx):
    """The opcodes of the shortest loop that holds a tensor-core instruction."""
    opcodes, labels, loops = [], {}, []
    for line in disassemble(ptx).splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := re.search(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)(.*)", line):
            opcodes.append(instruction[1])
            target = re.search(r"`\((\.L\w+)\)", instruction[2])
            if instruction[1].startswith("BRA") and target and target[1] in labels:
                loops.append(opcodes[labels[target[1]] :])
    return min((loop for loop in loops if any("MMA" in opcode for opcode in loop)), key=len)

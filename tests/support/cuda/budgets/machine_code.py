"""What a compiled kernel costs, read from its machine code with the tools that Triton ships."""

import re
import subprocess
from collections import Counter
from dataclasses import dataclass
from tempfile import NamedTemporaryFile

from triton import knobs

_LABEL = re.compile(r"(\.L_\w+):")
_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?([\w.]+)(.*);")


@dataclass(frozen=True)
class Cost:
    registers: int  # of a thread
    spilled_bytes: (
        int  # of a thread: its stack and local memory, which Triton uses for no other end
    )
    shared_bytes: int
    loop: Counter  # the instructions of the inner loop that multiplies most, by name
    warps: int

    def count(self, prefix):
        return sum(n for name, n in self.loop.items() if name.startswith(prefix))

    def per_weight(self, rows, columns, depth):
        """Instructions that threads run for each weight of a tile, however the loop is unrolled."""
        turns = max(_products(self.loop) * self.warps // (rows * columns * depth), 1)
        return self.loop.total() * 32 * self.warps / (turns * columns * depth)


def _products(loop):
    """The multiplications that one warp's matrix instructions make."""
    total = 0
    for name, n in loop.items():
        if shape := re.match(r"HMMA\.(16)(8)(\d+)|HGMMA\.64x(\d+)x(\d+)", name):
            total += n * 16 * int(shape[2] or shape[4]) * int(shape[3] or shape[5])
    return total


def inner_loops(listing):
    """The instructions of each loop that holds no other. A loop is a branch to an earlier label."""
    names, labels, spans = [], {}, {}
    for line in listing.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(names)
        elif instruction := _INSTRUCTION.match(line):
            names.append(instruction[1])
            target = re.search(r"\.L_\w+", instruction[2])
            if names[-1].startswith("BRA") and target and target[0] in labels:
                spans[labels[target[0]]] = len(names)
    return [
        Counter(names[start:end])
        for start, end in spans.items()
        if end - start > 1 and not any(start < s and e <= end for s, e in spans.items())
    ]


def cost(binary):
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage, listing = (
            subprocess.run([tool.path, flag, file.name], capture_output=True, text=True, check=True)
            for tool, flag in (
                (knobs.nvidia.cuobjdump, "-res-usage"),
                (knobs.nvidia.nvdisasm, "-c"),
            )
        )
    used = {name: int(n) for name, n in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage.stdout)}
    loops = inner_loops(listing.stdout)
    loop = max(loops, key=lambda loop: (_products(loop), loop.total()), default=Counter())
    metadata = binary.metadata
    return Cost(
        used["REG"], used["STACK"] + used["LOCAL"], metadata.shared, loop, metadata.num_warps
    )

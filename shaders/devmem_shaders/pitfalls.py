"""Finds Python whose meaning tracing would silently change.

The body of a traced loop or branch runs exactly once while the kernel is built, whatever the
device does later. So an assignment in it is never repeated or skipped, and nor is a `return`.
"""

import ast
import dis
import linecache
import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType

from devmem_shaders.errors import KernelError

_NO_FALL_THROUGH = re.compile(r"JUMP_FORWARD|JUMP_BACKWARD|RETURN_(VALUE|CONST)|RAISE|RERAISE")


class BlockWatch:
    """Watches the frame that holds a traced block. devmem's own kernels are spared the cost."""

    def __init__(self, frame: FrameType) -> None:
        self._frame = frame
        self._own = frame.f_globals.get("__name__", "").startswith("devmem_shaders.")
        self._before = {} if self._own else dict(frame.f_locals)

    def refuse_jumps(self) -> None:
        """Call this on entering a `with` block."""
        if self._own:
            return
        source = "".join(linecache.getlines(self._frame.f_code.co_filename))
        if jump := _jumps_out_of_with(source).get(self._frame.f_lineno):
            raise KernelError(
                f"The `{jump}` in this `when` would happen whatever the condition. Put the rest "
                "under the opposite `when`, or leave a `loop` with `break_if`."
            )

    def refuse_assignments(self, block: str) -> None:
        """Call this at the block's end."""
        now = self._frame.f_locals if self._before else {}
        for name, old in self._before.items():
            new = now.get(name, old)
            same = new is old or (type(old) is type(new) in (int, float) and new == old)
            if not same and _is_read_later(self._frame.f_code, self._frame.f_lasti, name):
                raise KernelError(
                    f"`{name}` is assigned in this `{block}` and read afterwards, but the device "
                    f"does not follow Python's `=`. Start it as `{name} = variable(...)`, and "
                    f"change it with `{name}.set(...)` or `+=`."
                )


def _is_read_later(code: CodeType, offset: int, name: str) -> bool:
    """Whether some path from this instruction reads a local before it assigns it."""
    instructions = list(dis.get_instructions(code))
    offsets = [instruction.offset for instruction in instructions]
    pending, seen = [offset], set()
    while pending:
        number = bisect_right(offsets, pending.pop()) - 1
        if number in seen:
            continue
        seen.add(number)
        instruction = instructions[number]
        access = next((kind for kind, local in _accesses(instruction) if local == name), None)
        if access == "LOAD":
            return True
        if access is None:
            if instruction.opcode in dis.hasjrel:
                pending.append(instruction.argval)
            if not _NO_FALL_THROUGH.match(instruction.opname):
                pending += offsets[number + 1 : number + 2]
    return False


def _accesses(instruction: dis.Instruction) -> Iterator[tuple[str, str]]:
    """Newer versions of Python join two accesses in one instruction."""
    kinds = re.findall(r"(LOAD|STORE|DELETE)_(?:FAST|DEREF)(?!_AND_CLEAR)", instruction.opname)
    names = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
    return zip(kinds, names, strict=False)


@lru_cache(maxsize=16)
def _jumps_out_of_with(source: str) -> dict[int, str]:
    """For the lines that open a `with` block, the keyword of a statement that leaves it."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # not the text that was run
        return {}
    return {
        line: jump
        for node in ast.walk(tree)
        if isinstance(node, ast.With)
        for jump in _jumps(node, in_loop=False)
        for line in range(node.lineno, max(node.body[0].lineno, node.lineno + 1))
    }


def _jumps(node: ast.AST, in_loop: bool) -> Iterator[str]:
    if isinstance(node, ast.Return) or (isinstance(node, ast.Break | ast.Continue) and not in_loop):
        yield type(node).__name__.lower()
    if not isinstance(node, ast.FunctionDef):
        for child in ast.iter_child_nodes(node):
            yield from _jumps(child, in_loop or isinstance(node, ast.For | ast.While))

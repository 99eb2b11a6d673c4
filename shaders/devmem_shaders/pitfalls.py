"""Finds Python whose meaning tracing would silently change.

The body of a traced loop or branch runs exactly once while the kernel is built, whatever the
device does later. So a change to Python's state in it is never repeated or skipped, and nor is a
`return`. devmem's own kernels skip these checks, for speed.
"""

import ast
import inspect
import linecache
import re
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType

from devmem_shaders.bytecode import bytecode_of
from devmem_shaders.errors import KernelError
from devmem_shaders.python_state import PythonState, same


class BlockWatch:
    """Watches the user's functions around a traced block, from its start to its end."""

    def __init__(self, block: str, frame: FrameType) -> None:
        self._block = block
        self._frames = [(x, x.f_lasti, dict(x.f_locals)) for x in _users_frames(frame)]
        self._state = PythonState()
        for caller, _, variables in self._frames:
            for name, value in variables.items():
                self._state.add(name, value)
            self._state.add_globals(caller)

    def finish(self) -> None:
        for frame, entered, before in self._frames:
            code, now = bytecode_of(frame.f_code), frame.f_locals
            for name, old in before.items():
                if same(old, now.get(name, old)):
                    continue
                if name in frame.f_code.co_freevars or code.is_read_later(frame.f_lasti, name):
                    raise KernelError(
                        f"`{name}` is assigned in this `{self._block}` and read afterwards, but "
                        f"the device does not follow Python's `=`. Start it as `{name} = "
                        f"variable(...)`, and change it with `{name}.set(...)` or `+=`."
                    )
            left = self._block == "when" and frame.f_lasti != entered
            if left and (line := code.jump_out_of_with(entered, frame.f_lasti)):
                source = linecache.getline(frame.f_code.co_filename, line)
                keyword = re.search(r"\b(return|break|continue)\b", source)
                jump = f"`{keyword[0]}`" if keyword else "`return`, `break` or `continue`"
                raise KernelError(
                    f"The {jump} in this `when` would happen whatever the condition. Put the "
                    "rest under the opposite `when`, or leave a `loop` with `break_if`."
                )
        if changed := self._state.changed():
            raise KernelError(
                f"`{changed}` is changed in this `{self._block}`, but its Python runs once, "
                "whatever the device does. Keep what changes in `variable`s or a "
                f"`private_array`, or make `{changed}` inside the block."
            )


def require_for_statement(frame: FrameType) -> None:
    """Whatever else consumes a traced loop sees one item, and may count or keep it unseen."""
    for caller in _users_frames(frame):
        code = bytecode_of(caller.f_code)
        counted = caller is not frame and code.names_on_line(caller.f_lasti) & {"enumerate", "zip"}
        if counted or not code.is_in_for_statement(caller.f_lasti):
            raise KernelError(
                "A `loop` gives its counter once, to a `for` statement. It cannot feed a "
                "comprehension, `enumerate`, `zip` or `sum`. Count and add in a `variable`."
            )
        if not caller.f_code.co_flags & inspect.CO_GENERATOR:
            return


def refuse_else(frame: FrameType) -> None:
    """For a loop with `break_if`. Only the source tells an `else` from what follows the loop."""
    for caller in _users_frames(frame):
        source = "".join(linecache.getlines(caller.f_code.co_filename, caller.f_globals))
        with suppress(SyntaxError):  # the file has changed since
            for x in ast.walk(ast.parse(source)):
                if isinstance(x, ast.For) and x.orelse and caller.f_lineno in _header_lines(x):
                    raise KernelError(
                        "The `else` of this `loop` would also run after `break_if`. Note the break "
                        "in a `variable`, and put the rest under a `when`."
                    )
        if not caller.f_code.co_flags & inspect.CO_GENERATOR:
            return


def _header_lines(loop: ast.For) -> range:
    return range(loop.lineno, (loop.iter.end_lineno or loop.lineno) + 1)


def _users_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """From this one outward, as far as the kernel's function."""
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("devmem_shaders."):
            return
        if module != "contextlib":
            yield frame
        frame = frame.f_back

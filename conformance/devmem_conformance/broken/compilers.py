"""Drivers whose compilers change what a kernel means."""

from collections.abc import Sequence
from typing import Any, ClassVar

import devmem_shaders as kl
from devmem.vendor import Module
from devmem_conformance.broken.simulator import Simulator
from devmem_shaders.ir import Node
from devmem_shaders.lowering.rewriter import Rewriter


class _Miscompiles(Simulator):
    Pass: ClassVar[type[Rewriter]]

    def build(self, modules: Sequence[Module]) -> list[Any]:
        return super().build([Module(self.Pass(x.traced).run(), x.target) for x in modules])


class RoundsTiesUp(_Miscompiles):
    caught_by = "kernels/floats/arithmetic[4]"

    class Pass(Rewriter):
        def on_round(self, node: Node, x: kl.Value) -> kl.Value:
            return kl.select(x - kl.floor(x) == 0.5, kl.ceil(x), kl.round(x))


class MaximumDropsNan(_Miscompiles):
    caught_by = "kernels/floats/arithmetic[4]"

    class Pass(Rewriter):
        def on_max(self, node: Node, a: kl.Value, b: kl.Value) -> kl.Value:
            return kl.select(a > b, a, b)


class TruncatesHalves(_Miscompiles):
    caught_by = "kernels/floats/halves_convert_exactly[1]"

    class Pass(Rewriter):
        def on_to_half(self, node: Node, x: kl.Value) -> kl.Value:
            return (x.bitcast(kl.i32) & -0x2000).bitcast(kl.f32).to_half()


class DividesTowardZero(_Miscompiles):
    caught_by = "kernels/integers/arithmetic[int32x4]"

    class Pass(Rewriter):
        def on_floordiv(self, node: Node, a: kl.Value, b: kl.Value) -> kl.Value:
            return a // b + ((a % b != 0) & ((a < 0) ^ (b < 0))).cast(node.type)


class MasksShiftCounts(_Miscompiles):
    caught_by = "kernels/integers/arithmetic[int32x4]"

    class Pass(Rewriter):
        def on_shl(self, node: Node, a: kl.Value, count: kl.Value) -> kl.Value:
            return a << (count & node.type.bits - 1)


class StoresWholeVectors(_Miscompiles):
    caught_by = "kernels/access/stores_spare_their_neighbours[uint8x3]"

    class Pass(Rewriter):
        def on_store(self, node: Node, index: kl.Value, value: kl.Value, count: kl.Value) -> None:
            self.copy(node, index, value, kl.select(count > 0, value.lanes, 0))


class AtomicAddGivesTheNewValue(_Miscompiles):
    caught_by = "kernels/cooperation/atomics_lose_no_update[int32]"

    class Pass(Rewriter):
        def on_atomic_add(self, node: Node, index: kl.Value, value: kl.Value) -> kl.Value:
            return self.copy(node, index, value) + value


class DropsBarriers(_Miscompiles):
    caught_by = "kernels/cooperation/barriers_order_workgroup_memory[int32x128]"

    class Pass(Rewriter):
        def on_barrier(self, node: Node) -> None:
            pass


class CutsLongLoops(_Miscompiles):
    """As Mesa's software drivers do, but without declaring a loop budget."""

    caught_by = "kernels/limits/loops_run_to_their_end_or_are_refused"

    class Pass(Rewriter):
        def nested(self, node: Node, *args: kl.Value) -> None:
            if node.op == "loop":
                args = args[0], kl.minimum(args[1], args[0] + 65_535)
            super().nested(node, *args)

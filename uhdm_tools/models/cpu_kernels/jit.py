"""Compile a Python function to native SIMD code by tracing it into LLVM IR.

Python's own loops unroll; `Kernel.loop` emits a run-time loop. LLVM lowers a `Vector` to the host's registers (AVX2,
AVX-512 or NEON). Memory accesses have no bounds checks.
"""

import ctypes
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import binding, ir

LANE_COUNT = 16
_INDEX, _FLOAT = ir.IntType(64), ir.FloatType()
_VECTOR = ir.VectorType(_FLOAT, LANE_COUNT)


@dataclass(frozen=True)
class _Value:
    builder: ir.IRBuilder
    value: ir.Value

    def _convert(self, other: Any) -> ir.Value:
        return other.value if isinstance(other, _Value) else self.value.type(other)


def _define_operator(instruction: str, flags: Sequence[str] = ()) -> Callable[[Any, Any], Any]:
    def emit(self: _Value, other: Any) -> _Value:
        emit_instruction = getattr(self.builder, instruction)
        return type(self)(self.builder, emit_instruction(self.value, self._convert(other), flags=flags))

    return emit


class Index(_Value):
    """A nonnegative 64-bit integer."""

    __add__ = __radd__ = _define_operator("add")
    __sub__ = _define_operator("sub")
    __mul__ = __rmul__ = _define_operator("mul")
    __floordiv__ = _define_operator("udiv")
    __mod__ = _define_operator("urem")

    def clamp_above(self, maximum: "Index | int") -> "Index":
        limit = self._convert(maximum)
        is_below = self.builder.icmp_signed("<", self.value, limit)
        return Index(self.builder, self.builder.select(is_below, self.value, limit))

    def if_below(self, limit: "Index") -> AbstractContextManager[None]:
        condition = self.builder.icmp_signed("<", self.value, limit.value)
        return self.builder.if_then(condition, likely=True)


class Vector(_Value):
    """LANE_COUNT float32 values. The flag "contract" permits fused multiply-add and no other reordering."""

    __add__ = _define_operator("fadd", ["contract"])
    __sub__ = _define_operator("fsub", ["contract"])
    __mul__ = __rmul__ = _define_operator("fmul", ["contract"])

    def clamp_below(self, minimum: "Vector") -> "Vector":
        """Propagates NaN, as `torch.relu` does."""
        is_below = self.builder.fcmp_ordered("<", self.value, minimum.value)
        return Vector(self.builder, self.builder.select(is_below, minimum.value, self.value))


class Pointer(_Value):
    """The address of float32 values. `pointer[offset]` is the `Vector` that starts `offset` elements later."""

    def __add__(self, offset: Index | int) -> "Pointer":
        index = offset.value if isinstance(offset, Index) else _INDEX(offset)
        return Pointer(self.builder, self.builder.gep(self.value, [index], source_etype=_FLOAT))

    def __getitem__(self, offset: Index | int) -> Vector:
        return Vector(self.builder, self.builder.load((self + offset).value, align=4, typ=_VECTOR))

    def __setitem__(self, offset: Index | int, vector: Vector) -> None:
        self.builder.store(vector.value, (self + offset).value, align=4)

    def prefetch(self, offset: Index | int) -> None:
        """Hint that `offset` will be read. It may lie out of bounds."""
        flag = ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [self.value.type, flag, flag, flag])
        intrinsic = self.builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature)
        self.builder.call(intrinsic, [(self + offset).value, flag(0), flag(3), flag(1)])  # read, keep, data

    def broadcast(self, offset: Index | int) -> Vector:
        """The one value at `offset`, in every lane."""
        scalar = self.builder.load((self + offset).value, typ=_FLOAT)
        first = self.builder.insert_element(_VECTOR(None), scalar, _INDEX(0))
        mask = ir.VectorType(ir.IntType(32), LANE_COUNT)(None)
        return Vector(self.builder, self.builder.shuffle_vector(first, first, mask))


@dataclass(frozen=True)
class Kernel:
    """The control flow of the function that is being traced."""

    builder: ir.IRBuilder

    @contextmanager
    def loop(self, stop: Index | int, step: int = 1, sums: list[Vector] | None = None) -> Iterator[Index]:
        """`for index in range(0, stop, step)`, where `stop` > 0. Items of `sums` carry over between iterations."""
        builder, sums = self.builder, sums or []
        entry, body = builder.block, builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        initial = [_INDEX(0), *(vector.value for vector in sums)]
        nodes = [builder.phi(value.type) for value in initial]
        index = Index(builder, nodes[0])
        sums[:] = [Vector(builder, node) for node in nodes[1:]]
        yield index
        next_index = index + step
        for node, first, updated in zip(nodes, initial, [next_index, *sums], strict=True):
            node.add_incoming(first, entry)
            node.add_incoming(updated.value, builder.block)
        end = builder.append_basic_block()
        builder.cbranch(builder.icmp_signed("<", next_index.value, index._convert(stop)), body, end)
        builder.position_at_end(end)

    def create_zeros(self, count: int) -> list[Vector]:
        return [Vector(self.builder, _VECTOR(None))] * count


def compile_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile `function(kernel, ...)`, whose other parameters are annotated `Index` or `Pointer`.

    The result takes an `int` for each of them, and releases the GIL.
    """
    parameter_types = [parameter.annotation for parameter in inspect.signature(function).parameters.values()][1:]
    module = ir.Module()
    signature = ir.FunctionType(
        ir.VoidType(), [_INDEX if parameter_type is Index else ir.PointerType() for parameter_type in parameter_types]
    )
    definition = ir.Function(module, signature, function.__name__)
    builder = ir.IRBuilder(definition.append_basic_block())
    function(
        Kernel(builder),
        *(
            parameter_type(builder, value)
            for parameter_type, value in zip(parameter_types, definition.args, strict=True)
        ),
    )
    builder.ret_void()

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        cpu=binding.get_host_cpu_name(), features=binding.get_host_cpu_features().flatten(), opt=3, jit=True
    )
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()
    prototype = ctypes.CFUNCTYPE(
        None, *(ctypes.c_int64 if parameter_type is Index else ctypes.c_void_p for parameter_type in parameter_types)
    )
    compiled: Any = prototype(engine.get_function_address(function.__name__))
    compiled.engine = engine  # owns the machine code
    return compiled

# mypy: allow-subclassing-any, allow-untyped-decorators
"""SIMD operations as LLVM vector instructions, which compile to AVX-512, AVX2 or NEON."""

import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from hb_detector.features.simd.lanes import LANES, get_lane_count

_Emitter = Callable[..., Any]  # (builder, *operands) -> result
_Builder = ir.IRBuilder


class _Vector(types.Type):
    def __init__(self, dtype: Any, count: int | None = None) -> None:
        self.dtype, self.count = dtype, count or get_lane_count(dtype)
        super().__init__(f'Vector({dtype}, {self.count})')

    @property
    def ir_type(self) -> Any:
        element = ir.FloatType() if self.dtype == types.float32 else ir.IntType(self.dtype.bitwidth)
        return ir.VectorType(element, self.count)


_FLOATS, _INTEGERS = _Vector(types.float32), _Vector(types.int32)


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, vector.ir_type)


def _lower_with(emit: _Emitter) -> Any:
    """Return an intrinsic's code generator. `emit` gets an array operand as its data pointer."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = list(arguments)
        if isinstance(array := signature.args[0], types.Array):
            if array.layout != 'C':
                raise TypeError(f'array has type {array}; expected a C-contiguous array')
            operands[0] = context.make_array(array)(context, builder, operands[0]).data
        return emit(builder, *operands)

    return generate_code


def _emit_address(builder: Any, data: Any, index: Any, ir_type: Any) -> Any:
    return builder.bitcast(builder.gep(data, [index]), ir_type.as_pointer())


def _emit_shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(order))(order))


def _emit_splat(builder: Any, value: Any, count: int) -> Any:
    empty = ir.VectorType(value.type, count)(ir.Undefined)
    first = builder.insert_element(empty, value, cgutils.int32_t(0))
    return _emit_shuffle(builder, first, first, [0] * count)


def _emit_reduction(builder: Any, vector: Any, combine: _Emitter) -> Any:
    while (half := vector.type.count // 2) > 0:
        orders = (list(range(start, start + half)) for start in (0, half))
        vector = combine(builder, *(_emit_shuffle(builder, vector, vector, o) for o in orders))
    return builder.extract_element(vector, cgutils.int32_t(0))


def _emit_selection(builder: Any, a: Any, b: Any, relation: str) -> Any:
    compare = builder.fcmp_ordered if a.type.element == ir.FloatType() else builder.icmp_signed
    return builder.select(compare(relation, a, b), a, b)


_emit_min, _emit_max = (partial(_emit_selection, relation=relation) for relation in '<>')


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """Broadcast a scalar to every lane, as float32 unless it is an int16."""
    vector = _Vector(value) if value == types.int16 else _FLOATS
    return vector(vector.dtype), _lower_with(partial(_emit_splat, count=vector.count))


@intrinsic
def load_broadcast(_: Any, array: Any, index: Any) -> Any:
    """Broadcast the element at `index` to every lane."""
    vector = _Vector(array.dtype)

    def emit(builder: Any, data: Any, index: Any) -> Any:
        return _emit_splat(builder, builder.load(builder.gep(data, [index])), vector.count)

    return vector(array, types.intp), _lower_with(emit)


def make_load(count: int | None) -> Any:
    """Return load(array, index), which reads `count` consecutive elements, or a full vector."""

    @intrinsic
    def load(_: Any, array: Any, index: Any) -> Any:
        vector = _Vector(array.dtype, count)

        def emit(builder: Any, data: Any, index: Any) -> Any:
            return builder.load(_emit_address(builder, data, index, vector.ir_type), align=1)

        return vector(array, types.intp), _lower_with(emit)

    return load


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write the lanes to consecutive elements, starting at `index`."""

    def emit(builder: Any, data: Any, index: Any, value: Any) -> None:
        builder.store(value, _emit_address(builder, data, index, value.type), align=1)

    signature = types.none(array, types.intp, vector)
    return (signature, _lower_with(emit)) if vector.dtype == array.dtype else None


@intrinsic
def gather(_: Any, array: Any, indices: Any) -> Any:
    """Read four bytes at each element index of an unsigned array, as a little-endian int32."""

    def emit(builder: Any, data: Any, indices: Any) -> Any:
        result = indices
        for lane in map(cgutils.int32_t, range(LANES)):  # faster than x86's gather instruction
            index = builder.zext(builder.extract_element(indices, lane), cgutils.intp_t)
            address = _emit_address(builder, data, index, cgutils.int32_t)
            result = builder.insert_element(result, builder.load(address, align=1), lane)
        return result

    return _INTEGERS(array, _INTEGERS), _lower_with(emit)


@intrinsic
def convert(_: Any, vector: Any, dtype: Any) -> Any:
    """Cast the lanes between float32 and int32, or between integer types."""
    result = _Vector(dtype.instance_type, vector.count)
    name = 'sext' if result.dtype.bitwidth > vector.dtype.bitwidth else 'trunc'
    cast = getattr(
        _Builder, 'sitofp' if result == _FLOATS else 'fptosi' if vector == _FLOATS else name
    )
    return result(vector, dtype), _lower_with(
        lambda builder, v, _: cast(builder, v, result.ir_type)
    )


def _make_unary(name: str) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        signature = ir.FunctionType(value.type, [value.type])
        function = cgutils.get_or_insert_function(builder.module, signature, f'llvm.{name}.v16f32')
        return builder.call(function, [value])

    return intrinsic(lambda _, vector: (_FLOATS(_FLOATS), _lower_with(emit)))


rint, absolute, sqrt = map(_make_unary, ('rint', 'fabs', 'sqrt'))


def make_shuffle(order: Iterable[int]) -> Any:
    """Return shuffle(first, second), which selects the lanes `order` of their concatenation."""
    indices = list(order)
    generate_code = _lower_with(partial(_emit_shuffle, order=indices))
    return intrinsic(lambda _, a, b: (_Vector(a.dtype, len(indices))(a, a), generate_code))


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    """Return the sum of float32 lanes."""
    return types.float32(_FLOATS), _lower_with(partial(_emit_reduction, combine=_Builder.fadd))


@intrinsic
def reduce_max(_: Any, vector: Any) -> Any:
    """Return the maximum of the lanes."""
    return vector.dtype(vector), _lower_with(partial(_emit_reduction, combine=_emit_max))


@intrinsic
def find_first_at_least(_: Any, vector: Any, threshold: Any) -> Any:
    """Return the index of the first integer lane >= `threshold`, or the lane count."""

    def emit(builder: Any, value: Any, threshold: Any) -> Any:
        mask = builder.icmp_signed('>=', value, _emit_splat(builder, threshold, vector.count))
        lane = builder.cttz(builder.bitcast(mask, ir.IntType(vector.count)), cgutils.false_bit)
        return builder.zext(lane, cgutils.intp_t)

    return types.intp(vector, vector.dtype), _lower_with(emit)


def _overload_binary(function: Any, emit_float: Any, emit_integer: Any) -> None:
    """Define `function` lane by lane, for a vector and a vector or a scalar."""

    @intrinsic
    def apply_instruction(_: Any, a: Any, b: Any) -> Any:
        emit = emit_float if a.dtype == types.float32 else emit_integer
        return emit and (a(a, a), _lower_with(emit))

    @intrinsic
    def broadcast_like(_: Any, a: Any, scalar: Any) -> Any:
        return a(a, a.dtype), _lower_with(lambda builder, _, b: _emit_splat(builder, b, a.count))

    @overload(function, strict=False)
    def select_implementation(a: Any, b: Any) -> Any:
        if isinstance(a, _Vector) and isinstance(b, types.Number):
            return lambda a, b: apply_instruction(a, broadcast_like(a, b))
        return (lambda a, b: apply_instruction(a, b)) if isinstance(a, _Vector) and a == b else None


_FMA = {'flags': ('contract',)}  # allows fused multiply-add
_overload_binary(operator.add, partial(_Builder.fadd, **_FMA), _Builder.add)
_overload_binary(operator.iadd, partial(_Builder.fadd, **_FMA), _Builder.add)
_overload_binary(operator.sub, partial(_Builder.fsub, **_FMA), _Builder.sub)
_overload_binary(operator.mul, partial(_Builder.fmul, **_FMA), _Builder.mul)
_overload_binary(operator.truediv, _Builder.fdiv, None)
_overload_binary(operator.and_, None, _Builder.and_)
_overload_binary(operator.rshift, None, _Builder.lshr)
_overload_binary(min, _emit_min, _emit_min)
_overload_binary(max, _emit_max, _emit_max)

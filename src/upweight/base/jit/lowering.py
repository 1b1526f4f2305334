"""Lower the statements that make up most of a kernel to a fraction of numba's LLVM instructions.

Numba copies each variable and each array descriptor through the stack, and counts a range's
iterations by division. Building, printing, parsing and removing those instructions is a third of
its compile time. Every other statement is left to numba.
"""

import operator
from collections import Counter
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core import ir as numba_ir
from numba.core.analysis import compute_cfg_from_blocks
from numba.core.lowering import Lower
from numba.np.arrayobj import load_item, store_item

# The positions of an array's fields in its LLVM struct.
ITEM_COUNT, ITEM_SIZE, DATA, SHAPE, STRIDES = range(2, 7)
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_ONE = _INT64(1)
_RANGE, _RANGE_ITERATOR = types.range_state64_type, types.range_iter64_type
# LLVM would inline any function that has one caller, and its time grows faster than a function.
_MAX_INLINED_INSTRUCTIONS = 200


class _FoldingBuilder(ir.IRBuilder):  # type: ignore[misc]
    def __init__(self, entry_block: Any) -> None:
        super().__init__(entry_block)
        self._entry_block = entry_block
        self._entry_loads: dict[tuple[Any, int], Any] = {}

    def load_invariant(self, pointer: Any, index: int) -> Any:
        """Load a member of a struct in constant memory: once, on entry, if `pointer` is known then.

        LLVM would search the whole function to merge each repeated load.
        """
        if (pointer, index) in self._entry_loads:
            return self._entry_loads[pointer, index]
        is_known = isinstance(pointer, ir.Argument) or pointer.parent is self._entry_block
        with self.goto_block(self._entry_block if is_known else self.block):
            member = self.load(self.gep(pointer, [_INT32(0), _INT32(index)], inbounds=True))
        member.set_metadata("invariant.load", self.module.add_metadata([]))
        if is_known:
            self._entry_loads[pointer, index] = member
        return member

    def extract_value(self, aggregate: Any, index: Any, name: str = "") -> Any:
        """Return the inserted value if it is known, or load only this part of constant memory."""
        if isinstance(index, int):
            while isinstance(aggregate, ir.InsertValue) and len(aggregate.indices) == 1:
                if aggregate.indices[0] == index:
                    return aggregate.value
                aggregate = aggregate.aggregate
            if isinstance(aggregate, ir.LoadInstr) and "invariant.load" in aggregate.metadata:
                return self.load_invariant(aggregate.operands[0], index)
        return super().extract_value(aggregate, index, name)


class DirectLower(Lower):  # type: ignore[misc]
    """The lowering of a function in SSA form that does not count references."""

    def _find_singly_assigned_variable(self) -> None:
        blocks = self.blocks.values()
        targets = (item.target.name for b in blocks for item in b.find_insts(numba_ir.Assign))
        self._assignment_counts = Counter(targets)
        self._singly_assigned_vars: set[str] = set()
        self._blk_local_varmap: dict[str, Any] = {}

    def setup_function(self, descriptor: Any) -> None:
        super().setup_function(descriptor)
        self.builder = _FoldingBuilder(self.entry_block)
        self.call_helper = self.call_conv.init_call_helper(self.builder)

    def lower_function_body(self) -> Any:
        """Lower each block after those that define its variables. Return the entry block."""
        labels = compute_cfg_from_blocks(self.func_ir.blocks).topo_order()
        self.blkmap = {label: self.function.append_basic_block() for label in sorted(labels)}
        self.pre_lower()
        entry_block = self.builder.basic_block
        loop_options, finished_labels = self._define_loop_options(), set()
        for label in labels:
            self.builder.position_at_end(self.blkmap[label])
            for statement in self.blocks[label].body:
                self.loc = statement.loc
                if isinstance(statement, numba_ir.Assign):
                    name = statement.target.name
                    self.storevar(self.lower_assign(self.typeof(name), statement), name)
                else:
                    self.lower_inst(statement)
            finished_labels.add(label)
            if finished_labels.intersection(self.blocks[label].terminator.get_targets()):
                self.builder.block.terminator.set_metadata("llvm.loop", loop_options)
        self.post_lower()
        size = sum(len(block.instructions) for block in self.function.blocks)
        if size > _MAX_INLINED_INSTRUCTIONS and "alwaysinline" not in self.function.attributes:
            self.function.attributes.add("noinline")
        return entry_block

    def _define_loop_options(self) -> Any:
        """Forbid unrolling by an unknown trip count, which doubles LLVM's time for no gain."""
        option = self.module.add_metadata(["llvm.loop.unroll.runtime.disable"])
        options = self.module.add_metadata([option])
        options.operands = options, option  # LLVM requires the node to begin with itself
        return options

    def storevar(self, value: Any, name: str, argidx: int | None = None) -> None:
        """Keep a variable that is assigned once in a register. `loadvar` looks there first."""
        if self._assignment_counts[name] == 1:
            self._blk_local_varmap[name] = value
        else:
            self.builder.store(value, self.getvar(name))

    def lower_expr(self, result_type: Any, expression: Any) -> Any:
        match expression.op:
            case "getitem" | "static_getitem":
                is_static = expression.op == "static_getitem"
                index = expression.index_var if is_static else expression.index
                if index is not None and self._is_integer_index(expression.value, index):
                    item = self._lower_getitem(expression.value, index, expression)
                    return self._cast(item, self._get_result_type(expression), result_type)
            case "call" if self._is_unit_range(expression):
                bounds = [self._load_as(bound, types.int64) for bound in expression.args]
                start, stop = [_INT64(0), *bounds][-2:]
                return cgutils.make_anonymous_struct(self.builder, [start, stop, _ONE])
            case "getiter" if self._has_unit_step(expression.value, _RANGE):
                start, stop, step = self._unpack(expression.value, 3)
                # The fields of numba's iterator, whose `iternext` counts down instead.
                counter = cgutils.alloca_once_value(self.builder, start)
                remaining = cgutils.alloca_once_value(self.builder, self.builder.sub(stop, start))
                return cgutils.make_anonymous_struct(self.builder, [counter, stop, step, remaining])
            case "iternext" if self._has_unit_step(expression.value, _RANGE_ITERATOR):
                counter, stop, step = self._unpack(expression.value, 3)
                value = self.builder.load(counter)
                self.builder.store(self.builder.add(value, step, flags=["nsw"]), counter)
                is_valid = self.builder.icmp_signed("<", value, stop)
                return cgutils.make_anonymous_struct(self.builder, [value, is_valid])
        return super().lower_expr(result_type, expression)

    def lower_binop(self, result_type: Any, expression: Any, function: Any) -> Any:
        """Skip numba's search for code specific to constants, and unroll small integer powers."""
        signature, exponent = self.fndesc.calltypes[expression], expression.static_rhs
        if function is operator.pow and type(exponent) is int and 0 < exponent < 4:
            base = self._load_as(expression.lhs, signature.return_type)
            is_float = isinstance(signature.return_type, types.Float)
            value = reduce(self.builder.fmul if is_float else self.builder.mul, [base] * exponent)
        else:
            typing_context = self.context.typing_context
            function_type = typing_context.resolve_value_type(function)
            operands = [
                self._load_as(expression.lhs, signature.args[0]),
                self._load_as(expression.rhs, signature.args[1]),
            ]
            signature = function_type.get_call_type(typing_context, signature.args, {})
            value = self.context.get_function(function_type, signature)(self.builder, operands)
        return self._cast(value, self._get_result_type(expression), result_type)

    def lower_setitem(self, array: Any, index: Any, value: Any, signature: Any) -> Any:
        array_type = self.typeof(array.name)
        if not self._is_integer_index(array, index) or self._count_axes(index) < array_type.ndim:
            return super().lower_setitem(array, index, value, signature)
        item = self._load_as(value, array_type.dtype)
        return store_item(self.context, self.builder, array_type, item, self._locate(array, index))

    def _cast(self, value: Any, source_type: Any, target_type: Any) -> Any:
        return self.context.cast(self.builder, value, source_type, target_type)

    def _load_as(self, variable: Any, target_type: Any) -> Any:
        return self._cast(self.loadvar(variable.name), self.typeof(variable.name), target_type)

    def _unpack(self, variable: Any, count: int) -> Any:
        return cgutils.unpack_tuple(self.builder, self.loadvar(variable.name), count)

    def _get_result_type(self, expression: Any) -> Any:
        return self.fndesc.calltypes[expression].return_type

    def _count_axes(self, index: Any) -> int:
        return int(getattr(self.typeof(index.name), "count", 1))

    def _is_integer_index(self, array: Any, index: Any) -> bool:
        index_type = self.typeof(index.name)
        index_types = index_type if isinstance(index_type, types.BaseTuple) else [index_type]
        return (
            isinstance(self.typeof(array.name), types.Array)
            and all(isinstance(item, types.Integer) for item in index_types)
            and not self.context.enable_boundscheck
        )

    def _get_axes(self, array: Any, field: int) -> Any:
        """Return the shape or the strides of an array variable."""
        values = self.builder.extract_value(self.loadvar(array.name), field)
        return cgutils.unpack_tuple(self.builder, values)

    def _locate(self, array: Any, index: Any) -> Any:
        """Return the address of `array[index]`. A negative index counts from the end."""
        builder, index_type = self.builder, self.typeof(index.name)
        if isinstance(index_type, types.BaseTuple):
            indices = zip(self._unpack(index, len(index_type)), index_type, strict=True)
        else:
            indices = zip([self.loadvar(index.name)], [index_type], strict=True)
        shape, positions = self._get_axes(array, SHAPE), []
        for (position, position_type), length in zip(indices, shape, strict=False):
            position = self._cast(position, position_type, types.int64)
            if position_type.signed:
                is_negative = builder.icmp_signed("<", position, _INT64(0))
                position = builder.select(is_negative, builder.add(position, length), position)
            positions.append(position)
        data = builder.extract_value(self.loadvar(array.name), DATA)
        if self.typeof(array.name).layout != "C":
            byte_offsets = map(builder.mul, positions, self._get_axes(array, STRIDES), strict=False)
            return cgutils.pointer_add(builder, data, reduce(builder.add, byte_offsets))
        offsets = (
            builder.mul(position, reduce(builder.mul, later)) if later else position
            for axis, position in enumerate(positions)
            for later in [shape[axis + 1 :]]
        )
        return builder.gep(data, [reduce(builder.add, offsets)])

    def _lower_getitem(self, array: Any, index: Any, expression: Any) -> Any:
        builder, array_type = self.builder, self.typeof(array.name)
        pointer, axis_count = self._locate(array, index), self._count_axes(index)
        if axis_count == array_type.ndim:
            return load_item(self.context, builder, array_type, pointer)
        shape, strides = (self._get_axes(array, field)[axis_count:] for field in (SHAPE, STRIDES))
        item_size = builder.extract_value(self.loadvar(array.name), ITEM_SIZE)
        members = {ITEM_COUNT: reduce(builder.mul, shape), ITEM_SIZE: item_size, DATA: pointer}
        members |= {SHAPE: cgutils.pack_array(builder, shape)}
        members |= {STRIDES: cgutils.pack_array(builder, strides)}
        view = self.context.get_constant_null(self._get_result_type(expression))
        for field, member in members.items():
            view = builder.insert_value(view, member, field)
        return view

    def _is_unit_range(self, call: Any) -> bool:
        is_range = getattr(self.typeof(call.func.name), "typing_key", None) is range
        has_bounds_only = len(call.args) < 3 and not call.vararg
        return is_range and has_bounds_only and self._get_result_type(call) == _RANGE

    def _has_unit_step(self, variable: Any, range_type: Any) -> bool:
        return self.typeof(variable.name) == range_type and self._unpack(variable, 3)[2] is _ONE

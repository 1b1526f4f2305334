"""Numba's passes, without the work that would not change a kernel."""

from types import CodeType
from typing import Any

from numba.core import ir, typed_passes, untyped_passes
from numba.core.compiler import DefaultPassBuilder
from numba.core.compiler_machinery import register_pass
from numba.core.ir_utils import build_definitions, get_definition, guard
from numba.core.ssa import reconstruct_ssa

from upweight.base.jit.lowering import DirectLower

_register = register_pass(mutates_CFG=True, analysis_only=False)


@_register
class _InlineClassConstants(untyped_passes.RewriteSemanticConstants):  # type: ignore[misc]
    """Inline a dataclass argument's class constants, so that dead branches are never typed."""

    _name = "upweight_inline_class_constants"

    def run_pass(self, state: Any) -> bool:
        function = state.func_ir
        for block in function.blocks.values():
            for statement in block.find_insts(ir.Assign):
                if getattr(expression := statement.value, "op", None) != "getattr":
                    continue
                owner = guard(get_definition, function, expression.value)
                owner_type = state.args[owner.index] if isinstance(owner, ir.Arg) else None
                if expression.attr in (constants := getattr(owner_type, "class_constants", {})):
                    statement.value = ir.Const(constants[expression.attr], statement.loc)
        function._definitions = build_definitions(function.blocks)
        return True


@_register
class _ReconstructSSA(untyped_passes.ReconstructSSA):  # type: ignore[misc]
    """Omit the liveness analysis that follows this pass and the next. Lowering does not read it."""

    _name = "upweight_reconstruct_ssa"

    def run_pass(self, state: Any) -> bool:
        state.func_ir = reconstruct_ssa(state.func_ir)
        state.func_ir._definitions = build_definitions(state.func_ir.blocks)
        return True


@_register
class _StripPhis(typed_passes.PreLowerStripPhis):  # type: ignore[misc]
    _name = "upweight_strip_phis"

    def run_pass(self, state: Any) -> bool:
        state.func_ir = self._strip_phi_nodes(state.func_ir)
        state.func_ir._definitions = build_definitions(state.func_ir.blocks)
        return True


@_register
class _Lowering(typed_passes.NativeLowering):  # type: ignore[misc]
    _name = "upweight_lowering"
    lowering_class = DirectLower


_REPLACEMENTS = {
    untyped_passes.ReconstructSSA: _ReconstructSSA,
    typed_passes.PreLowerStripPhis: _StripPhis,
    typed_passes.NativeLowering: _Lowering,
}
_SKIPPED_PASSES = {
    untyped_passes.IRProcessing,  # `GenericRewrites` repeats it
    untyped_passes.WithLifting,
    typed_passes.NopythonRewrites,  # fuses array expressions
    typed_passes.IRLegalization,  # inserts the `del` statements that release references
    typed_passes.AnnotateTypes,
}
# Only numba's own implementations of library functions need these.
_LIBRARY_PASSES = {
    untyped_passes.FindLiterallyCalls,
    untyped_passes.InlineInlinables,
    untyped_passes.LiteralPropagationSubPipelinePass,
    untyped_passes.LiteralUnroll,
    typed_passes.DumpParforDiagnostics,
    typed_passes.NoPythonSupportedFeatureValidation,
}


def create_pipeline(state: Any) -> Any:
    """Return the pass manager that translates the function of the compiler `state` to LLVM IR."""
    skipped = set(_SKIPPED_PASSES)
    if not state.func_id.modname.startswith("numba."):
        skipped |= _LIBRARY_PASSES
    if not any(isinstance(item, CodeType) for item in state.func_id.code.co_consts):
        skipped |= {untyped_passes.InlineClosureLikes, untyped_passes.MakeFunctionToJitFunction}
    pipeline = DefaultPassBuilder.define_nopython_pipeline(state)
    pipeline.passes = [
        (_REPLACEMENTS.get(stage, stage), description)
        for stage, description in pipeline.passes
        if stage not in skipped
    ]
    pipeline.add_pass_after(_InlineClassConstants, untyped_passes.FixupArgs)
    pipeline.finalize()
    return pipeline

"""What is known of each JAX primitive. Outside this table and `in_numpy.py`, nothing goes by a primitive's name."""

import math
from typing import Any

from checks.core.formats import Format, coarsest, formats_of, is_floating, only_stores
from checks.program.step import StepKind, Tag, by_name
from refops.toolkit import SATURATING

_RESHAPES = "broadcast_in_dim reshape transpose squeeze"
_REDUCTIONS = """reduce reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor reduce_window
    reduce_window_sum reduce_window_max reduce_window_min argmax argmin cumsum cumprod cummax cummin cumlogsumexp"""
_PRODUCTS = "dot_general conv_general_dilated ragged_dot_general"
_POINTWISE = """add add_any sub mul refops_times div rem neg abs sign max min clamp select_n floor ceil round square
    sqrt rsqrt cbrt pow integer_pow exp exp2 expm1 log log1p logistic sin cos tan asin acos atan atan2 sinh cosh tanh
    asinh acosh atanh erf erfc erf_inv lgamma digamma polygamma zeta igamma igammac regularized_incomplete_beta
    bessel_i0e bessel_i1e real imag conj complex eq ne lt le gt ge is_finite and or xor not shift_left
    shift_right_arithmetic shift_right_logical convert_element_type reduce_precision nextafter name refops_jump
    one_minus_square log2 fma fmuladd polynomial"""
_KINDS = by_name(
    {
        StepKind.EXACT: f"""abs neg max min clamp select_n real imag conj complex iota sort top_k argmax argmin
            reduce_max reduce_min cummax cummin reduce_window_max reduce_window_min {_RESHAPES} rev concatenate stack
            unstack split tile slice dynamic_slice dynamic_update_slice pad gather scatter device_put name""",
        StepKind.COMPARISON: "eq ne lt le gt ge",
        StepKind.JUMP: "floor ceil round sign rem bitcast_convert_type nextafter reduce_precision refops_jump",
        StepKind.CAST: "convert_element_type",
        StepKind.ARITHMETIC: "add add_any sub mul refops_times",
        StepKind.SUM: "reduce_sum cumsum",
        StepKind.SCATTERED_SUM: "scatter-add scatter-sub",
        StepKind.PRODUCT: _PRODUCTS,
        StepKind.GATE: "logistic",
        StepKind.TAIL: "erfc",
    }
)
_TAGS = by_name(
    {
        Tag.ADDS: "add add_any",
        Tag.JOINS_GRADIENTS: "add_any",
        Tag.SUBTRACTS: "sub",
        Tag.MULTIPLIES: "mul refops_times",
        Tag.LINEAR: f"{_RESHAPES} neg div name",
        Tag.SQUARES: "square",
        Tag.ALGEBRAIC: "div sqrt rsqrt pow integer_pow square",
        Tag.EXPONENTIAL: "exp exp2",
        Tag.MAXIMUM: "reduce_max",
        Tag.SUMS_INSIDE: "reduce_window_sum select_and_scatter_add",
        Tag.RUNNING: "cumsum",
        Tag.SATURATES: "logistic tanh",
        Tag.MAKES_A_GATE: "logistic tanh",
        Tag.SORTS: "sort top_k",
        Tag.FACTORISES: "cholesky lu qr geqrf householder_product eigh svd triangular_solve",
        Tag.ARRANGES: f"""{_RESHAPES} convert_element_type concatenate stack unstack split slice dynamic_slice
            dynamic_update_slice iota device_put pad gather""",
        Tag.CHOOSES_FACTORS: "lu qr geqrf geqp3 schur",
        Tag.LOOSE: "erf_inv lgamma digamma polygamma zeta igamma igammac regularized_incomplete_beta polynomial",
        Tag.POINTWISE: _POINTWISE,
        Tag.SLICES: "slice dynamic_slice",
        Tag.FILLS: "pad",
        Tag.MIXES: f"{_REDUCTIONS} {_PRODUCTS} sort top_k rev fft",
        Tag.SELECTS: "select_n gather",
        Tag.SCATTERS: "scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max dynamic_update_slice",
        Tag.KEEPS_MASKS: "add sub mul div select_n convert_element_type broadcast_in_dim reshape transpose not and",
        Tag.TESTS: "eq ne is_finite",
        Tag.BRANCHES: "cond while",
        Tag.HAS_VECTORS: "svd eigh",
        Tag.UNORDERED: "eig",
    }
)
_VECTORS = {"svd": (1, 2), "eigh": (0,)}  # among the results


def facts_of(eqn: Any) -> dict[str, Any]:
    """The fields of its Step that follow from the equation alone."""
    name, outputs = eqn.primitive.name, [v.aval for v in eqn.outvars]
    format = coarsest(formats_of(outputs))
    kind = _kind_of(eqn, format)
    found = {"name": name, "kind": kind, "outputs": outputs, "format": format, "tags": _tags_of(eqn, kind, format)}
    found |= {"scratch": _VECTORS.get(name, ()), "indexes": _indexes_of(eqn)}
    return found | (_terms_of(eqn) if kind.adds_up else {})


def _kind_of(eqn: Any, format: Format | None) -> StepKind:
    (kind,) = _KINDS.get(eqn.primitive.name, [StepKind.ROUNDED])
    if eqn.params.get("name") == SATURATING:
        return StepKind.GATE
    if format is None and kind not in (StepKind.EXACT, StepKind.COMPARISON):
        return StepKind.JUMP  # its results are integers
    return kind


def _tags_of(eqn: Any, kind: StepKind, format: Format | None) -> frozenset[Tag]:
    name, operands = eqn.primitive.name, [v.aval for v in eqn.invars]
    tags = set(_TAGS.get(name, ()))
    if kind is StepKind.CAST and format and is_floating(operands[0]) and format.eps > Format.of(operands[0].dtype).eps:
        tags.add(Tag.NARROWS)
    if kind is StepKind.PRODUCT and any(only_stores(x.dtype) for x in operands):
        tags.add(Tag.TAKES_FLOAT8)
    if name == "bitcast_convert_type" and operands[0].shape == eqn.outvars[0].aval.shape:
        tags.add(Tag.POINTWISE)
    if name == "mul" and eqn.invars[0] is eqn.invars[1]:
        tags.add(Tag.SQUARES)
    if name == "integer_pow" and eqn.params["y"] == 2 or name == "pow" and _is_two(eqn.invars[1]):
        tags.add(Tag.SQUARES)
    return frozenset(tags)


def _indexes_of(eqn: Any) -> list[tuple[int, int]]:
    """Those of a gather or a scatter. Its one array of indices may point along several axes."""
    numbers = eqn.params.get("dimension_numbers")
    axes = getattr(numbers, "start_index_map", ()) or getattr(numbers, "scatter_dims_to_operand_dims", ())
    return [(1, eqn.invars[0].aval.shape[axis]) for axis in axes]


def _is_two(atom: Any) -> bool:
    return hasattr(atom, "val") and not atom.aval.shape and atom.val == 2


def _terms_of(eqn: Any) -> dict[str, Any]:
    name, params = eqn.primitive.name, eqn.params
    if name == "conv_general_dilated":
        kernel = eqn.invars[1].aval.shape
        return {"terms": math.prod(kernel[axis] for axis in params["dimension_numbers"].rhs_spec[1:])}
    if name == "ragged_dot_general":
        axes = params["ragged_dot_dimension_numbers"].dot_dimension_numbers[0][0]
    elif name == "dot_general":
        axes = params["dimension_numbers"][0][0]
    else:
        axes = params["axes"] if "axes" in params else [params["axis"]]
    return {"terms": math.prod(eqn.invars[0].aval.shape[axis] for axis in axes), "summed_axes": axes}

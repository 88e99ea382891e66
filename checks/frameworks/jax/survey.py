"""What can be read off a jaxpr without running it."""

from collections.abc import Iterator

from checks.core.formats import coarsest
from checks.frameworks.jax.steps import JaxStep
from checks.frameworks.steps import FACTORED_PER_ELEMENT, PRODUCTS_PER_ELEMENT, SORT_COST, StepKind, Survey
from refops.toolkit import Program

# A mask, whether of -inf or of booleans, is still one after these.
_KEEPS_MASKS = {*("add", "sub", "mul", "div", "select_n"), "convert_element_type", "broadcast_in_dim"}
_KEEPS_MASKS |= {"reshape", "transpose", "not", "and"}
_MIXING = ("reduce", "cum", "dot", "sort", "rev", "arg", "fft")
_SORTING = ("sort", "top_k")


def survey_of(program: Program) -> Survey:
    steps = [step for part in program.everything() for step in part.equations]
    names = {step.name for step in steps}
    varying = list(_downstream(program, set(range(program.arity))))
    readers = [_readers(program, i) for i in range(program.arity)]
    return Survey(
        kinds=frozenset(step.kind for step in steps),
        computed=coarsest(step.format for step in varying if step.kind.computes and not step.bodies),
        stored=coarsest(step.format for step in varying),
        largest=max(_sizes(program), default=0),
        work=sum(turns * _work(step) for step, turns in _unrolled(program)),
        turns=sum(turns for _, turns in _unrolled(program) if turns > 1),
        scans="scan" in names,
        branches=bool(names & {"cond", "while"}),
        calls_lapack=any(step.by_norm for step in steps),
        scatters=any(name.startswith(("scatter", "dynamic_update")) for name in names),
        selects=bool(names & {"select_n", "gather"}),
        mixes=any(name.startswith(_MIXING) for name in names - {"reduce_precision"}),
        takes_squares=any(map(_is_a_square, steps)),
        logits=frozenset(i for i, own in enumerate(readers) if _make_a_softmax(own)),
        marks=frozenset((i, mark) for i, own in enumerate(readers) for mark in _marks_in(program, own)),
    )


def _unrolled(program: Program, turns: int = 1) -> Iterator[tuple[JaxStep, int]]:
    """Each step, and how often it runs."""
    for step in program.equations:
        yield step, turns
        for body in step.bodies:
            yield from _unrolled(body, turns * step.eqn.params.get("length", 1))


def _is_a_square(step: JaxStep) -> bool:
    return step.name in ("square", "integer_pow") or (step.name == "mul" and step.inputs[0] == step.inputs[1])


def _size(step: JaxStep) -> int:
    return max((getattr(v.aval, "size", 0) for v in step.eqn.outvars), default=0)


def _sizes(program: Program) -> Iterator[int]:
    """The backward pass keeps what a loop computes at every turn."""
    return (turns * _size(step) for step, turns in _unrolled(program))


def _work(step: JaxStep) -> int:
    if step.name in _SORTING:
        return SORT_COST * step.eqn.invars[0].aval.size
    if step.kind is StepKind.PRODUCT:
        return _size(step) + _size(step) * step.terms // PRODUCTS_PER_ELEMENT
    if step.by_norm:
        return _size(step) * step.eqn.invars[0].aval.shape[-1] // FACTORED_PER_ELEMENT + _size(step)
    return _size(step)


def _downstream(program: Program, reached: set[int]) -> Iterator[JaxStep]:
    """The steps with floating results that depend on these slots."""
    for step in program.equations:
        if step.format and reached.intersection(step.inputs):
            reached.update(step.outputs)
            yield step
            for body in step.bodies:
                yield from _downstream(body, set(range(body.arity)))


def _readers(program: Program, slot: int) -> list[JaxStep]:
    """The steps that get this slot, or what keeps its masks."""
    reached = {slot}
    for step in program.equations:
        if step.name in _KEEPS_MASKS and reached.intersection(step.inputs):
            reached.update(step.outputs)
    return [step for step in program.equations if reached.intersection(step.inputs)]


def _make_a_softmax(readers: list[JaxStep]) -> bool:
    return {"reduce_max", "exp"} <= {step.name for step in readers}


def _marks_in(program: Program, readers: list[JaxStep]) -> list[int]:
    tests = [step for step in readers if step.name in ("eq", "ne")]
    constants = [program.constants[own] for step in tests for own in step.inputs if own in program.constants]
    return [int(x) for x, aval in constants if aval.dtype.kind == "i" and not aval.shape and x < 0]

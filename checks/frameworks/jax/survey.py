"""What can be read off a jaxpr without running it."""

from collections.abc import Iterator

from checks.core.formats import coarsest
from checks.frameworks.jax.steps import JaxStep
from checks.frameworks.steps import Survey
from refops.toolkit import Program

# -inf goes through these unchanged.
_KEEPS_MASKS = {*("add", "sub", "mul", "div", "select_n"), "convert_element_type", "broadcast_in_dim"}
_KEEPS_MASKS |= {"reshape", "transpose"}
_MIXING = ("reduce", "cum", "dot", "sort", "rev", "arg")


def survey_of(program: Program) -> Survey:
    steps = [step for part in program.everything() for step in part.equations]
    names = {step.name for step in steps}
    varying = list(_downstream(program, set(range(program.arity))))
    return Survey(
        kinds=frozenset(step.kind for step in steps),
        computed=coarsest(step.format for step in varying if step.kind.computes and not step.bodies),
        stored=coarsest(step.format for step in varying),
        largest=max((getattr(v.aval, "size", 0) for step in steps for v in step.eqn.outvars), default=0),
        has_control_flow=any(step.bodies for step in steps),
        selects=bool(names & {"select_n", "gather"}),
        mixes=any(name.startswith(_MIXING) for name in names - {"reduce_precision"}),
        takes_roots="sqrt" in names,
        logits=frozenset(i for i in range(program.arity) if _reaches_a_softmax(program, i)),
    )


def _downstream(program: Program, reached: set[int]) -> Iterator[JaxStep]:
    """The steps with floating results that depend on these slots."""
    for step in program.equations:
        if step.format and reached.intersection(step.inputs):
            reached.update(step.outputs)
            yield step
            for body in step.bodies:
                yield from _downstream(body, set(range(body.arity)))


def _reaches_a_softmax(program: Program, slot: int) -> bool:
    reached = {slot}
    for step in program.equations:
        if step.name in _KEEPS_MASKS and reached.intersection(step.inputs):
            reached.update(step.outputs)
    return {"reduce_max", "exp"} <= {step.name for step in program.equations if reached.intersection(step.inputs)}

"""JAX's transformations of a function."""

import concurrent.futures
import contextlib
import functools
import linecache
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from checks.core.case import Case, Operands
from checks.core.devices import cores, is_gpu
from checks.core.errors import Unsupported, UsageError, mentions
from checks.core.words import Quantity
from checks.frameworks.function import Evaluation
from checks.frameworks.jax import shards, written
from checks.frameworks.jax.derivatives import measure
from checks.frameworks.jax.devices import hasty_compilation, quick_compilation
from checks.frameworks.jax.function import NEEDS_VALUES, JaxFunction, no_rule_for
from checks.frameworks.transforms import Compute, Flat, Part, Pending, Transforms, Written
from checks.program.step import Frame

_UNSUPPORTED = ("not supported", "not implemented", "unsupported", "does not support", "vmap_method", "cannot `vmap`")
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')  # of a traceback in an error's text
_MOST_FOR_EVERY_WAY = 400  # steps. Each way of such a program takes a fifth of a second to compile.
_MOST_IN_ONE_PROGRAM = 2**22  # elements of operands, all of which are copied for each of its calls
_EVERY_KERNEL_IN_A_GRAPH = {"xla_gpu_graph_min_graph_size": 1}  # by default XLA captures only runs of five or more


def _done(action: Callable[[], Any]) -> concurrent.futures.Future[Any]:
    """Runs it now, and keeps its result or its error for later."""
    outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
    try:
        outcome.set_result(action())
    except Exception as error:
        outcome.set_exception(error)
    return outcome


class JaxTransforms(Transforms):
    function: JaxFunction
    compiles = True
    moveaxis = staticmethod(jnp.moveaxis)

    def __init__(self, function: JaxFunction) -> None:
        super().__init__(function)
        self._to_compile: list[tuple[Compute, Operands]] = []
        self._to_run_meanwhile: list[tuple[Compute, Operands]] = []
        self._traces: dict[Quantity, list[Any]] = {}
        self._is_slow: bool | None = None
        self._ready: dict[Compute, Pending] = {}

    def require_staging(self) -> None:
        if not self.function.is_jitted:
            raise self.function.untraceable or Unsupported("it is not meant for jit")

    def flat(self, *arrays: Any) -> list[Any]:
        return self.function.flat(*arrays)

    def _equations(self, case: Case, quantity: Quantity) -> list[Any]:
        """There are none if it cannot be traced, or has no such derivative."""
        if quantity not in self._traces:
            self._traces[quantity] = []
            with contextlib.suppress(Exception), self._settings(case.arrays):
                closed = jax.make_jaxpr(functools.partial(measure, self.flat, quantity))(case.operands(quantity))
                self._traces[quantity] = written.equations_of(closed)
        return self._traces[quantity]

    def hand_written(self, case: Case) -> list[Written]:
        """A rule may call further functions with rules, which only the gradient's program shows."""
        found = written.parts_in(self._equations(case, Quantity.VALUE))
        return found and list(dict.fromkeys([*found, *written.parts_in(self._equations(case, Quantity.GRAD))]))

    def is_slow_to_compile(self, case: Case) -> bool:
        """One foreign primitive may be lowered to a whole solver."""
        if self._is_slow is None:
            quantity = Quantity.GRAD if self._equations(case, Quantity.GRAD) else Quantity.VALUE
            steps = len(self._equations(case, quantity))
            if any(one.part is Part.LOWERING for one in self.hand_written(case)):
                with contextlib.suppress(Exception), self._settings(case.arrays):
                    program = jax.jit(functools.partial(measure, self.flat, quantity))
                    steps = program.lower(case.operands(quantity)).as_text().count("\n")
            self._is_slow = steps > _MOST_FOR_EVERY_WAY
        return self._is_slow

    def cuts(self, case: Case) -> list[tuple[str, Frame]]:
        return written.cuts_in(self._equations(case, Quantity.VALUE))

    def derive(self, flat: Flat, quantity: Quantity, operands: Operands, chosen: Sequence[int]) -> Evaluation:
        with no_rule_for(quantity):
            return measure(flat, quantity, operands, chosen)

    def vmap(self, function: Callable[..., Any], in_axes: tuple[Any, ...]) -> Callable[..., Any]:
        return jax.vmap(function, in_axes)

    def checkpoint(self, flat: Flat) -> Flat:
        return jax.checkpoint(lambda *arrays: flat(*arrays))  # JAX would keep the trace of `flat` itself

    def scan(self, flat: Flat) -> Flat:
        return lambda *stacks: jax.lax.scan(lambda _, arrays: (None, flat(*arrays)), None, stacks)[1]

    def _settings(self, arrays: Sequence[Any]) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        stack.enter_context(self.function.scope())
        stack.enter_context(self.function._settings(arrays))
        return stack

    def _run(self, compute: Compute, operands: Operands) -> Evaluation:
        with self._settings(operands.arrays):
            return jax.tree.map(np.asarray, compute(operands.map(jnp.asarray)))

    def rehearse(self, compute: Compute, operands: Operands) -> None:
        if not self.function.is_jitted:
            return super().rehearse(compute, operands)
        with self._settings(operands.arrays):
            jax.eval_shape(compute, operands)

    def prepared(self, compute: Compute, operands: Operands) -> Pending:
        """Its first result comes from a hasty program that serves many. A second is compiled as the user's would be."""
        if not self.function.is_jitted:
            return functools.partial(self._run, compute, operands)
        self._to_compile.append((compute, operands))
        return lambda: self._result_of(compute, jax.jit(lambda own: compute(own)), operands)  # it is traced anew

    def without_jit(self, compute: Compute, operands: Operands) -> Pending | None:
        if not self.function.is_jitted:
            return None
        self._to_run_meanwhile.append((compute, operands))
        return functools.partial(self._result_of, compute, compute, operands)

    def _result_of(self, compute: Compute, by_itself: Compute, operands: Operands) -> Evaluation:
        self._compile_together()
        ready = self._ready.pop(compute, None)
        return ready() if ready else self._run(by_itself, operands)

    def _compile_together(self) -> None:
        """Compiling leaves Python free, to trace the next program or to run the eager calls."""
        waiting, meanwhile = self._to_compile, self._to_run_meanwhile
        self._to_compile, self._to_run_meanwhile = [], []
        if len(waiting) < 2:
            return
        # Most of the time of a small compilation is the same whatever it holds. That of a large one outgrows its size.
        is_large = sum(x.size for _, operands in waiting for x in operands.flat()) > _MOST_IN_ONE_PROGRAM
        groups = [[one] for one in waiting] if self._is_slow or is_large else [waiting]
        with self._settings(waiting[0][1].arrays), concurrent.futures.ThreadPoolExecutor(cores()) as beside:
            for group in groups:
                with contextlib.suppress(Exception):  # each is then run by itself, which shows whose error it is
                    self._ready |= self._in_one_program(group, beside)
            for compute, operands in meanwhile:
                self._ready[compute] = _done(functools.partial(self._run, compute, operands)).result

    def _in_one_program(
        self, group: Sequence[tuple[Compute, Operands]], beside: concurrent.futures.Executor
    ) -> dict[Compute, Pending]:
        """Each call of the program runs one of them. Run at once, two calls of LAPACK could wait for each other."""
        computes, given = zip(*group, strict=True)
        found: dict[Compute, Pending] = {}

        def one_of_them(chosen: Any, each: Sequence[Operands]) -> dict[int, Evaluation]:
            results = {}
            for i, (compute, operands) in enumerate(zip(computes, each, strict=True)):
                staged = jax.jit(compute)  # it keeps its trace
                tracing = _done(functools.partial(staged.eval_shape, operands))
                found[compute] = tracing.result if tracing.exception() else functools.partial(run, i)
                if not tracing.exception():
                    zeros = functools.partial(jax.tree.map, jnp.zeros_like, tracing.result())
                    results[i] = jax.lax.cond(chosen == i, functools.partial(staged, operands), zeros)
            return results

        def run(i: int) -> Evaluation:
            if compiling.exception():
                return self._run(jax.jit(computes[i]), given[i])
            with self._settings(given[i].arrays):
                return jax.device_get(compiling.result()(np.int32(i), given)[i])

        options = hasty_compilation(self.function.device, max(sum(x.size for x in own.flat()) for own in given))
        compiling = beside.submit(jax.jit(one_of_them).lower(np.int32(0), given).compile, options)
        return found

    def replayed(self, compute: Compute, first: Operands, second: Operands) -> Pending | None:
        if not (is_gpu(self.function.device) and self.function.is_jitted):
            return None

        def run() -> Evaluation:
            options = quick_compilation(self.function.device) | _EVERY_KERNEL_IN_A_GRAPH
            program = jax.jit(lambda own: compute(own), compiler_options=options)
            for operands in (first, first):  # XLA may warm a graph up before it records it
                self._run(program, operands)
            return self._run(program, second)

        return run

    def on_one_device(self, compute: Compute, operands: Operands) -> Pending | None:
        if not self.function.mesh_sizes(operands.arrays):
            return None

        def run(own: Operands) -> Evaluation:
            try:
                return shards.on_one_device(compute, own)
            except UsageError as error:
                raise Unsupported(str(error)) from None

        return functools.partial(self._run, run, operands)

    def says_unsupported(self, error: Exception) -> bool:
        if isinstance(error, jax.errors.UnexpectedTracerError):  # a rule has kept a tracer for later
            return False
        if frames := _FRAME.findall(str(error)):  # a callback has raised, as a solver's does if it fails to converge
            file, line = frames[-1]
            return linecache.getline(file, int(line)).strip().startswith("raise ") and written.is_by_hand((file, 0))
        return isinstance(error, (*NEEDS_VALUES, NotImplementedError)) or mentions(error, _UNSUPPORTED)

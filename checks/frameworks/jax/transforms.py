"""JAX's transformations of a function."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from checks.core.case import Case, Operands
from checks.core.devices import is_gpu
from checks.core.errors import Unsupported, UsageError, loses_the_device, mentions
from checks.core.words import Quantity
from checks.frameworks.function import Evaluation
from checks.frameworks.jax import shards, written
from checks.frameworks.jax.derivatives import measure
from checks.frameworks.jax.devices import hasty_compilation
from checks.frameworks.jax.function import NEEDS_VALUES, JaxFunction, no_rule_for
from checks.frameworks.transforms import Compute, Flat, Pending, Transforms, Written
from checks.program.step import Frame

_UNSUPPORTED = ("not supported", "not implemented", "unsupported", "does not support", "vmap_method", "cannot `vmap`")
_EVERY_KERNEL_IN_A_GRAPH = {"xla_gpu_graph_min_graph_size": 1}  # by default XLA captures only runs of five or more
_MOST_FOR_HASTY_CODE = 2**16  # elements in a program's operands. With more, slow code costs what its haste saves.


class JaxTransforms(Transforms):
    function: JaxFunction
    compiles = True

    def __init__(self, function: JaxFunction) -> None:
        super().__init__(function)
        self._waiting: list[tuple[Compute, Operands]] = []
        self._ready: dict[Compute, Evaluation | Exception] = {}

    def require_staging(self) -> None:
        if not self.function.is_jitted:
            raise self.function.untraceable or Unsupported("it is not meant for jit")

    def flat(self, *arrays: Any) -> list[Any]:
        return self.function.flat(*arrays)

    def hand_written(self, case: Case) -> list[Written]:
        """A rule may call further functions with rules, which only the gradient's program shows."""
        found: list[Written] = []
        for quantity in (Quantity.VALUE, Quantity.GRAD):
            try:
                with self._settings(case.arrays):
                    closed = jax.make_jaxpr(functools.partial(measure, self.flat, quantity))(case.operands(quantity))
            except Exception:  # it cannot be traced, or has no gradient
                break
            found += written.parts_in(closed)
            if not found:
                break
        return list(dict.fromkeys(found))

    def cuts(self, case: Case) -> list[tuple[str, Frame]]:
        with self._settings(case.arrays):
            return written.cuts_in(jax.make_jaxpr(lambda *arrays: self.flat(*arrays))(*case.arrays))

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
            return jax.tree.map(np.asarray, compute(operands.map(jax.numpy.asarray)))

    def rehearse(self, compute: Compute, operands: Operands) -> None:
        if not self.function.is_jitted:
            return super().rehearse(compute, operands)
        with self._settings(operands.arrays):
            jax.eval_shape(compute, operands)

    def prepared(self, compute: Compute, operands: Operands) -> Pending:
        """Its first result comes from a hasty program that serves many. A second is compiled as the user's would be."""
        if not self.function.is_jitted:
            return functools.partial(self._run, compute, operands)
        self._waiting.append((compute, operands))

        def run() -> Evaluation:
            self._run_together()
            found = self._ready.pop(compute, None)
            if isinstance(found, Exception):
                raise found
            return found or self._run(jax.jit(lambda own: compute(own)), operands)

        return run

    def _run_together(self) -> None:
        """Most of the time of a small compilation is the same whatever it holds."""
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        computes, given = zip(*waiting, strict=True)

        def all_of_them(each: Sequence[Operands]) -> list[Evaluation | None]:
            return list(map(self._traced, computes, each))

        is_small = max(sum(x.size for x in operands.flat()) for operands in given) <= _MOST_FOR_HASTY_CODE
        try:
            with self._settings(given[0].arrays):
                options = hasty_compilation(self.function.device) if is_small or self._is_on_a_gpu else None
                results = jax.device_get(jax.jit(all_of_them).lower(given).compile(options)(given))
        except Exception as error:  # each is then run by itself, which shows whose error it is
            if loses_the_device(error):
                raise
            return
        self._ready |= {compute: found for compute, found in zip(computes, results, strict=True) if found}

    def _traced(self, compute: Compute, operands: Operands) -> Evaluation | None:
        try:
            return jax.jit(compute)(operands)
        except Exception as error:
            self._ready[compute] = error
            return None

    @property
    def _is_on_a_gpu(self) -> bool:
        return is_gpu(self.function.device)

    def without_jit(self, compute: Compute, operands: Operands) -> Pending | None:
        return functools.partial(self._run, compute, operands) if self.function.is_jitted else None

    def replayed(self, compute: Compute, first: Operands, second: Operands) -> Pending | None:
        if not (self._is_on_a_gpu and self.function.is_jitted):
            return None

        def run() -> Evaluation:
            options = hasty_compilation(self.function.device) | _EVERY_KERNEL_IN_A_GRAPH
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
        return isinstance(error, (*NEEDS_VALUES, NotImplementedError)) or mentions(error, _UNSUPPORTED)

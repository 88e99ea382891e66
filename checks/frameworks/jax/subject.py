"""A JAX function, or a Flax or Equinox module, as the subject of `compare`, `audit` and `locate`."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from checks.core.call import name_of
from checks.core.case import Like
from checks.core.errors import UsageError, describe, is_out_of_memory
from checks.core.formats import is_floating
from checks.frameworks.backend import Backend
from checks.frameworks.function import ONE_AT_A_TIME, host_random_state_kept
from checks.frameworks.jax.devices import callers_settings, first_place, jax_device, place_of, plain_settings
from checks.frameworks.jax.function import NEEDS_VALUES
from checks.frameworks.jax.on_device import backend_for
from checks.frameworks.jax.record import JaxOp, mark_backward
from checks.frameworks.jax.rules import is_differentiated, rules_called_by, rules_in
from checks.frameworks.jax.shards import unsummed_axes
from checks.frameworks.jax.stepping import Stepping, SteppingRecorder
from checks.frameworks.jax.taps import tapped
from checks.frameworks.jax.tracing import ForwardPass, Tracing, arrays_in, evaluate
from checks.frameworks.jax.watched import WatchedJax
from checks.frameworks.layers import WHOLE, Crossing, Port, Side, Visits
from checks.frameworks.numbers import NUMPY
from checks.frameworks.watching import Plan, Run, Tagged, Watchable, commonest_dtype
from checks.program.program import Recording, unseen
from checks.program.step import Step
from refops.toolkit import FlatJaxpr, is_key, to_numpy


class JaxSubject(Watchable):
    """Its arrays are shown as NumPy's, unless it is large enough for them to stay on its device."""

    framework = "jax"
    numbers: Backend

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._call, self.name = WatchedJax.of_call(fn, args, kwargs), name_of(fn)
        arrays = [leaf.value for leaf in self._call.leaves] or [jax.numpy.zeros(())]
        self._callers_settings, self._is_moved = callers_settings(), False
        self._run_on(first_place(place_of(arrays[0])))

    def _run_on(self, device: str) -> None:
        self.device, self.numbers = device, backend_for(device, sum(leaf.value.size for leaf in self._call.leaves))
        self._forward_passes: dict[tuple[bool, bool], ForwardPass] = {}

    array_from = staticmethod(to_numpy)

    def wants_gradients(self) -> bool:
        return False

    def on(self, device: str) -> Self:
        jax_device(device)
        other = copy.copy(self)
        other._is_moved = True
        other._run_on(device)
        return other

    def parameter_dtype(self) -> str | None:
        return commonest_dtype((x.dtype.name, x.size) for x in self._call.parameters)

    def adapt_to(self, other: Watchable) -> None:
        dtype, foreign = self.parameter_dtype(), other.parameter_dtype()
        if dtype and foreign and dtype != foreign:
            self._call = self._call.with_arguments_cast(foreign, dtype)

    def snapshot(self, x: Any) -> Any:
        return x

    def backend_beside(self, x: Any) -> Backend:
        return self.numbers

    def again(self, step: Step, arrays: Sequence[Any]) -> tuple[Step, list[Any]]:
        assert step.op
        outputs = step.op.run(arrays)
        return step._replace(outputs=[Like(y.shape, y.dtype) for y in outputs]), outputs

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        with (
            ONE_AT_A_TIME,
            self._callers_settings(),
            host_random_state_kept(),
            warnings.catch_warnings(action="ignore"),
        ):
            with np.errstate(all="ignore"), jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"):
                # Another default device would make `jit` trace anew, where the user's own program is to be judged.
                with jax.default_device(jax_device(self.device)) if self._is_moved else contextlib.nullcontext():
                    yield

    def run(self, plan: Plan) -> Run:
        with self._settings():
            try:
                tracing = self._trace(plan)
            except NEEDS_VALUES as error:
                return self._run_untraced(plan, error)
            except Exception as error:
                if type(error).__name__ != "TraceContextError":
                    raise
                raise UsageError(
                    f"{self.name} writes to a Flax NNX module that it holds out of reach. Pass that as an argument."
                ) from error
            if plan.finds_rules:
                self._find_rules(tracing)
            self._differentiate(tracing, plan)
            if plan.compares_shards:
                tracing.run.unsummed_axes = unsummed_axes(tracing.closed)
            if plan.taps:
                self._run_with_taps(tracing, plan)
            elif plan.compiled:
                self._run_whole(tracing, plan)
            else:
                self._run_in_steps(tracing, plan)
        return tracing.run

    def _find_rules(self, tracing: Tracing) -> None:
        run = tracing.run
        run.rules, run.unseen_rules = rules_in(tracing.closed, [], jax_device(self.device))
        if is_differentiated(tracing.closed):
            rules, unseen = rules_called_by(self._call)
            run.rules += rules
            run.unseen_rules |= unseen

    def _trace(self, plan: Plan) -> Tracing:
        sees_layers, remarks = plan.taps or not plan.compiled, []
        try:
            forward = self._forward_pass(sees_layers, marks_layers=sees_layers and plan.cross is not None)
        except Exception as error:
            if plan.compiled or is_out_of_memory(error):
                raise
            forward = self._forward_pass(sees_layers=False, marks_layers=False)
            remarks.append(f"The layers of {self.name} could not be watched. {describe(error)}")
        tracing = Tracing(forward, self.numbers, plan.by_rank)
        tracing.run.remarks += remarks
        return tracing

    def _forward_pass(self, sees_layers: bool, marks_layers: bool) -> ForwardPass:
        key = sees_layers, marks_layers
        if key not in self._forward_passes:
            self._forward_passes[key] = ForwardPass(self._call, *key, jax_device(self.device), self.numbers)
        return self._forward_passes[key]

    @staticmethod
    def _differentiate(tracing: Tracing, plan: Plan) -> None:
        seeds = plan.seeds(tracing.run)
        try:
            for _ in range(plan.order):
                tracing.backward(seeds)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            tracing.run.failure = error

    def _run_in_steps(self, tracing: Tracing, plan: Plan) -> None:
        program = FlatJaxpr(tracing.closed, prune=False, equation=JaxOp)
        mark_backward(program)
        stepping = Stepping(plan, tracing.at_a_marker, self.numbers)
        device = jax_device(self.device)
        with plain_settings(device, x64=False), self.numbers.scope():  # most steps then need no settings of their own
            results = SteppingRecorder(stepping, device, self._call.names).results_of(program)
            if plan.observer:
                plan.observer.results(results, [])

    def _run_whole(self, tracing: Tracing, plan: Plan) -> None:
        """With the user's own `jit`s."""
        arrays = [x for x in tracing.closed.consts if isinstance(x, jax.Array)]

        def whole(*given: Any) -> list[Any]:
            return evaluate(tracing.closed, {id(x): other for x, other in zip(arrays, given, strict=True)})

        given = self._in_place(arrays)
        results = (jax.jit(whole) if plan.compiles else whole)(*given)
        if self._is_moved and given:
            self._require_in_place(results)
        self._show(plan, dict(zip(tracing.results, results, strict=True)) | tracing.cotangents)

    def _run_with_taps(self, tracing: Tracing, plan: Plan) -> None:
        shown: dict[Crossing, Any] = {}
        for label, operands in tapped(tracing.closed, self._in_place(tracing.closed.consts)):
            if found := tracing.at_a_marker(label, operands):
                shown.setdefault(*found)
        self._show(plan, shown)

    def _in_place(self, arrays: Sequence[Any]) -> Sequence[Any]:
        return jax.device_put(arrays, jax_device(self.device)) if self._is_moved else arrays

    def _show(self, plan: Plan, arrays: Mapping[Crossing, Any]) -> None:
        """What compiled code has made."""
        shown = {crossing: self.numbers.adopt(y, None) for crossing, y in arrays.items()}
        with self.numbers.scope():
            if plan.cross:
                for crossing, y in shown.items():
                    plan.cross(crossing, y, None)
            if plan.observer:
                plan.observer.results(list(map(Tagged, shown.values())), [])

    def _require_in_place(self, results: Sequence[Any]) -> None:
        for y in results:
            if isinstance(y, jax.Array) and not is_key(y) and self.device not in place_of(y).split(" and "):
                raise UsageError(
                    f"{self.name} computed on {place_of(y)} when given arrays on {self.device}. Do not pin a device."
                )

    def _run_untraced(self, plan: Plan, error: Exception) -> Run:
        """A function that branches on values is a single step."""
        if plan.observer and plan.sees_steps:
            raise UsageError(f"{self.name} must be traceable by jax.jit to be taken apart.\n{describe(error)}")
        run = Run(Visits(self._call.fn, self.name))
        run.remarks.append(f"{self.name} branches on values, so it was judged as one step.")
        run.leaves = [leaf for leaf in self._call.leaves if self._call.is_given(leaf.value)]

        def results(*moved: Any) -> dict[str, Any]:
            return arrays_in(self._call({id(leaf.value): x for leaf, x in zip(run.leaves, moved, strict=True)}))

        def show(crossing: Crossing, y: Any) -> Any:
            own = self.numbers.adopt(y, None)
            with self.numbers.scope():
                given = plan.cross(crossing, own, unseen(Recording(), own)) if plan.cross else None
            return y if given is None else self.numbers.cast(given, y.dtype)

        arrays = jax.device_put([leaf.value for leaf in run.leaves], jax_device(self.device))
        values = results(*arrays)
        ports = {name: Port(WHOLE, Side.OUTPUT, name) for name in values}
        run.visits.whole.ports = {ports[name]: Like(y.shape, y.dtype) for name, y in values.items()}
        seeds = [name for name, y in values.items() if ports[name] in plan.seeds(run) and is_floating(y)]
        for name, y in values.items():
            show(Crossing(ports[name]), y)
        if plan.observer:
            plan.observer.results([Tagged(np.asarray(y)) for y in values.values()], [])
        if plan.order and seeds and arrays:
            cotangents = [show(Crossing(ports[name], (1,)), NUMPY.normal(values[name], 0)) for name in seeds]
            try:
                gradients = jax.vjp(lambda *moved: list(map(results(*moved).get, seeds)), *arrays)[1](cotangents)
            except NEEDS_VALUES as refusal:
                run.failure = refusal
                return run
            for leaf, gradient in zip(run.leaves, gradients, strict=True):
                show(Crossing(Port(WHOLE, Side.LEAF, leaf.name), (1,)), gradient)
            run.passes, run.failure = 1, error if plan.order > 1 else None
        return run

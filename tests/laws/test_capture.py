"""The law of capture, which only a GPU has."""

import jax
import jax.numpy as jnp
import pytest

import checks
from tests.laws.helpers import fault

pytestmark = pytest.mark.gpu


def test_a_module_is_captured(torch):
    net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.LayerNorm(16), torch.nn.GELU()).cuda()
    assert "capture" in checks.assert_gradients(net, torch.randn(4, 8, device="cuda")).coverage.laws


def test_a_jax_function_is_captured():
    x = jax.device_put(jnp.linspace(0.1, 2, 6), jax.devices("gpu")[0])
    assert "capture" in checks.assert_gradients(jax.nn.softmax, x).coverage.laws


@pytest.mark.parametrize(("reads_again", "is_right"), [(False, False), (True, True)])
def test_a_number_that_a_graph_keeps(torch, reads_again, is_right):
    kept = {}

    def kernel(x):
        if reads_again or not torch.cuda.is_current_stream_capturing():
            kept["largest"] = x.detach().amax().clone()
        return (x - kept["largest"]).exp() * kept["largest"].exp() + 0 * x + (kept["largest"] - x.detach().amax())

    x = torch.randn(64, device="cuda")
    if is_right:
        assert "capture" in checks.verify(kernel, torch.exp, x, cases=["capture"]).coverage.laws
        assert checks.verify(kernel, torch.exp, x, cases=["capture"]).ok
    else:
        assert "law of capture is broken" in fault(kernel, x)
        assert [r.case for r in checks.verify(kernel, torch.exp, x, cases=["capture"]).failures] == ["capture"]


@pytest.mark.parametrize("wait", ["item", "synchronize", "from_the_host"])
def test_a_function_that_waits_is_a_gap_and_leaves_the_gpu_in_order(torch, wait):
    waits = {
        "item": lambda x: x.sum().item(),
        "synchronize": lambda x: torch.cuda.synchronize(),
        "from_the_host": lambda x: torch.ones(3).cuda(),
    }
    x, state = torch.randn(8, device="cuda"), torch.cuda.get_rng_state()
    report = checks.assert_gradients(lambda x: (waits[wait](x), x.sin())[1], x)
    assert "Not checked: in a CUDA graph" in str(report) and "capture" not in report.coverage.laws
    assert torch.equal(state, torch.cuda.get_rng_state()) and torch.randn(4, device="cuda").isfinite().all()
    assert torch.cuda.get_sync_debug_mode() == 0 and "capture" in checks.assert_gradients(torch.sin, x).coverage.laws

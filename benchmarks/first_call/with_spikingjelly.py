"""SpikingJelly's neurons (github.com/fangwei123456/spikingjelly at afb132264a8cbe38d0f221dcef04053e6ba134d3)."""

import torch

from benchmarks.first_call.inputs import DEVICE, randn


def neurons(currents, voltage, rate, reset):
    """Leaky neurons that fire at 1. A spike has the gradient of a sigmoid of slope 4."""
    spikes, voltages = [], []
    for current in currents:
        charged = voltage + rate * (current - voltage)
        smooth = torch.sigmoid(4 * (charged - 1))
        spike = (charged >= 1).to(charged.dtype) + (smooth - smooth.detach())
        voltage = reset(charged, spike)
        spikes.append(spike)
        voltages.append(voltage)
    return torch.stack(spikes), torch.stack(voltages)


def examples():
    return randn(8, 4, 256, std=2, dtype=torch.float32), randn(4, 256, std=0.3, dtype=torch.float32)


def spikingjelly_lif(verify):
    from spikingjelly.activation_based.surrogate import Sigmoid
    from spikingjelly.activation_based.triton_kernel.neuron_kernel.lif import multistep_lif

    kernel = lambda currents, voltage, tau: multistep_lif(currents, voltage, True, tau, 1.0, 0.0, False, Sigmoid())
    reference = lambda currents, voltage, tau: neurons(currents, voltage, 1 / tau, lambda v, spike: v * (1 - spike))
    return verify(kernel, reference, *examples(), 2.0)


def spikingjelly_parametric_lif(verify):
    from spikingjelly.activation_based.surrogate import Sigmoid
    from spikingjelly.activation_based.triton_kernel.neuron_kernel.plif import multistep_plif

    kernel = lambda currents, voltage, w: multistep_plif(
        currents, voltage, w.sigmoid(), True, 1.0, None, False, Sigmoid()
    )
    reference = lambda currents, voltage, w: neurons(currents, voltage, w.sigmoid(), lambda v, spike: v - spike)
    return verify(kernel, reference, *examples(), torch.tensor(-0.5, device=DEVICE, requires_grad=True))

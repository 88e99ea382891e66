"""NeMo's transducer kernels, in Numba and in Triton (nemo-toolkit==3.0.0)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, randn


def utterances():
    """The joint network's logits, the transcripts, and the lengths of both. The blank is class 0."""
    logits, targets = randn(3, 12, 6, 32, dtype=torch.float32), torch.randint(1, 32, (3, 5), device=DEVICE)
    return logits, targets, torch.tensor([12, 9, 11], device=DEVICE), torch.tensor([5, 3, 4], device=DEVICE)


def label_and_blank_scores(logits, targets):
    scores = logits.log_softmax(-1)
    wanted = F.pad(targets, (0, 1))[:, None, :, None].expand(-1, logits.shape[1], -1, -1)
    return scores.gather(-1, wanted).squeeze(-1), scores[..., 0]


def nemo_transducer_loss(verify):
    from nemo.collections.asr.parts.numba.rnnt_loss.rnnt_pytorch import RNNTLossNumba

    def reference(logits, targets, frames, tokens):
        label, blank = label_and_blank_scores(logits, targets)
        arriving = torch.full_like(blank[:, 0], -torch.inf)
        arriving[:, 0] = 0
        leaving = []
        for t in range(logits.shape[1]):
            paths = [arriving[:, 0]]
            for u in range(1, logits.shape[2]):
                paths.append(torch.logaddexp(arriving[:, u], paths[-1] + label[:, t, u - 1]))
            arriving = torch.stack(paths, 1) + blank[:, t]
            leaving.append(arriving)
        return -torch.stack(leaving, 1)[torch.arange(len(logits), device=logits.device), frames - 1, tokens]

    return verify(RNNTLossNumba(blank=0, reduction="none"), reference, *utterances())


def nemo_transducer_log_probabilities(verify):
    from nemo.collections.asr.parts.k2.rnnt_logprobs_triton import rnnt_logprobs_triton

    kernel = lambda logits, targets, frames, tokens: rnnt_logprobs_triton(logits, targets, 0, frames, tokens)

    def reference(logits, targets, frames, tokens):
        label, blank = label_and_blank_scores(logits, targets)
        t, u = (torch.arange(size, device=logits.device) for size in logits.shape[1:3])
        heard, tokens = t[:, None] < frames[:, None, None], tokens[:, None, None]
        return label.where(heard & (u < tokens), 0), blank.where(heard & (u <= tokens), 0)

    return verify(kernel, reference, *utterances())

"""Faults that Liger-Kernel's history has mended, each with the call that a user would have typed."""

import math

import torch
import torch.nn.functional as F

from benchmarks.first_call import references
from benchmarks.first_call.inputs import DEVICE, HIDDEN, TOKENS, VOCABULARY, WIDTH, labels, randn
from benchmarks.first_call.references import IGNORED
from benchmarks.real_faults.fixes import fixed_in

LIGER = ("Liger-Kernel", "src/liger_kernel")
EPS = 1e-6


def _head(grad=True):
    """Hidden states, and the weight that turns them into logits."""
    return randn(TOKENS, WIDTH, grad=grad), randn(VOCABULARY, WIDTH, std=WIDTH**-0.5, grad=grad)


def _log_probabilities(x, weight):
    return (x @ weight.T).float().log_softmax(-1)


def _of_targets(log_p, targets):
    """The log-probability of each target, and zero for an ignored one."""
    ignored = targets == IGNORED
    return log_p.gather(-1, targets.masked_fill(ignored, 0)[..., None])[..., 0].masked_fill(ignored, 0)


def _token_losses(x, weight, targets):
    return -_of_targets(_log_probabilities(x, weight), targets)


def _jensen_shannon(student, teacher, beta=0.5):
    """Of each row of log-probabilities. `beta` is the teacher's share of the mixture."""
    mixture = torch.logaddexp(student + math.log(1 - beta), teacher + math.log(beta))
    return (beta * teacher.exp() * (teacher - mixture) + (1 - beta) * student.exp() * (student - mixture)).sum(-1)


def _distillation_losses(x, weight, teacher_x, teacher_weight, targets, beta=0.5):
    """For each token, half its cross entropy and half its divergence from the teacher."""
    student, teacher = _log_probabilities(x, weight), _log_probabilities(teacher_x, teacher_weight)
    return (_jensen_shannon(student, teacher, beta) - _of_targets(student, targets)) / 2


def _mean_of_kept(losses, targets):
    ignored = targets == IGNORED
    return losses.masked_fill(ignored, 0).sum() / (~ignored).sum().clamp(min=1)


def _rotary_tables(positions, dim):
    angles = positions[..., None] * 10000 ** (-torch.arange(0, dim, 2, device=DEVICE) / dim)
    angles = torch.cat([angles, angles], -1)
    return angles.cos().bfloat16(), angles.sin().bfloat16()


@fixed_in(
    *LIGER,
    "9ac26bb82226c9279f0fda784300f5e02ce444b2",
    "Without reduction, every token's gradient was scaled by the first token's cotangent, which shows when the "
    "cotangents differ.",
)
def liger_linear_token_losses(verify):
    from liger_kernel.transformers.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyLoss

    def kernel(x, weight, targets):
        return LigerFusedLinearCrossEntropyLoss(reduction="none")(weight, x, targets)

    return verify(kernel, _token_losses, *_head(), labels())


@fixed_in(
    *LIGER,
    "96ce8e85b73f640ddaf404e1f7c5aa0d0d379ab8",
    "Row offsets were computed in 32 bits, and wrapped once the routed tokens' activations passed 2**31 elements.",
)
def liger_mixture_of_experts(verify):
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    def reference(x, gate_up, down, chosen, shares):
        y = torch.zeros_like(x, dtype=torch.float32)
        for expert in range(len(gate_up)):
            gate, up = (x.float() @ gate_up[expert].float().T).chunk(2, -1)
            share = (shares.float() * (chosen == expert)).sum(-1, keepdim=True)
            y = y + share * ((F.silu(gate) * up) @ down[expert].float().T)
        return y.to(x.dtype)

    experts, inner = 8, 128
    scores, chosen = randn(TOKENS, experts, grad=False).topk(2)
    gate_up, down = randn(experts, 2 * inner, WIDTH, std=WIDTH**-0.5), randn(experts, WIDTH, inner, std=inner**-0.5)
    shares = scores.softmax(-1).requires_grad_()
    return verify(LigerFusedMoEFunction.apply, reference, randn(TOKENS, WIDTH), gate_up, down, chosen.int(), shares)


@fixed_in(
    *LIGER,
    "e07abecd612d45cdbb0a2c811595fb84ead910f3",
    "With importance sampling by sequence, the KL term was corrected by each token's ratio and not the sequence's, "
    "which shows when the old policy differs from the new.",
)
def liger_grpo(verify):
    from liger_kernel.chunked_loss.grpo_loss import LigerFusedLinearGRPOLoss

    loss = LigerFusedLinearGRPOLoss(
        beta=0.04, compiled=False, importance_sampling_level="sequence", use_bias_correction_kl=True
    )

    def kernel(x, weight, tokens, mask, advantages, frozen, old):
        return loss(x, weight, tokens, mask, advantages, ref_per_token_logps=frozen, old_per_token_logps=old)[0]

    def reference(x, weight, tokens, mask, advantages, frozen, old):
        new = _of_targets(_log_probabilities(x, weight), tokens)
        ratio = (((new - old) * mask).sum(-1) / mask.sum(-1).clamp(min=1)).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        kl = (frozen - new).exp() - (frozen - new) - 1
        return ((0.04 * kl * ratio[:, None] - gain[:, None]) * mask).sum() / mask.sum().clamp(min=1)

    x, weight = randn(*HIDDEN), randn(VOCABULARY, WIDTH, std=WIDTH**-0.5)
    tokens = torch.randint(VOCABULARY, HIDDEN[:2], device=DEVICE)
    log_p = _of_targets(_log_probabilities(x, weight), tokens).detach()
    frozen, old = (log_p + 0.1 * torch.randn_like(log_p) for _ in range(2))
    advantages = randn(len(x), dtype=torch.float32, grad=False)
    return verify(kernel, reference, x, weight, tokens, torch.ones_like(log_p), advantages, frozen, old)


@fixed_in(
    *LIGER,
    "33f7f487f1b8eeb03b3b086d1fac8e9ccee9c1a6",
    "Ignored tokens still added their divergence and counted in the mean, which shows when a label is the ignored "
    "index.",
)
def liger_distillation(verify):
    from liger_kernel.chunked_loss.jsd_loss import LigerFusedLinearJSDLoss

    def reference(x, weight, teacher_x, teacher_weight, targets):
        return _mean_of_kept(_distillation_losses(x, weight, teacher_x, teacher_weight, targets), targets)

    return verify(LigerFusedLinearJSDLoss(compiled=False).forward, reference, *_head(), *_head(grad=False), labels())


@fixed_in(
    *LIGER,
    "7d54ff88899710e3813bc0597bbb0b282ebc14df",
    "The kernel for 32768 or more rows of at most 256 elements summed each block's share of the weight's gradient in "
    "bfloat16.",
)
def liger_rms_norm(verify):
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    return verify(LigerRMSNormFunction.apply, references.rms_norm, randn(*HIDDEN), randn(WIDTH), EPS)


@fixed_in(
    *LIGER,
    "fa24166141d0a0085b7058b7979c9620305f54b7",
    "Token scaling gathered each label's probability out of bounds when the label was the ignored index.",
)
def liger_scaled_linear_cross_entropy(verify):
    from liger_kernel.transformers.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyLoss

    def kernel(x, weight, targets):
        return LigerFusedLinearCrossEntropyLoss(use_token_scaling=True)(weight, x, targets)

    def reference(x, weight, targets):
        losses = _token_losses(x, weight, targets)
        return _mean_of_kept(losses * (-losses).exp().detach(), targets)

    return verify(kernel, reference, *_head(), labels())


@fixed_in(
    *LIGER,
    "a089cd5900ca6f8d338ed21040ad096533dd575d",
    "The mixture was formed from probabilities, so logits spread widely enough for both to underflow gave NaN.",
)
def liger_distillation_of_all_tokens(verify):
    from liger_kernel.chunked_loss.jsd_loss import LigerFusedLinearJSDLoss

    def reference(x, weight, teacher_x, teacher_weight, targets):
        return _distillation_losses(x, weight, teacher_x, teacher_weight, targets).mean()

    return verify(LigerFusedLinearJSDLoss(compiled=False).forward, reference, *_head(), *_head(grad=False), labels())


@fixed_in(
    *LIGER,
    "05b43a14913ced3776aa3fc50020089b8c0d63c1",
    "Without reduction, every row's gradient was scaled by the first row's cotangent, which shows when the cotangents"
    " differ.",
)
def liger_token_losses(verify):
    from liger_kernel.transformers.cross_entropy import LigerCrossEntropyLoss

    kernel = LigerCrossEntropyLoss(reduction="none").forward
    return verify(kernel, references.token_cross_entropy, randn(TOKENS, VOCABULARY), labels())


@fixed_in(
    *LIGER,
    "449f5cbadfec07daf9eca5685b39fcafb84d7edf",
    "The divergence never received beta, so any beta but one half gave the wrong loss.",
)
def liger_skewed_distillation(verify):
    from liger_kernel.chunked_loss.jsd_loss import LigerFusedLinearJSDLoss

    def kernel(x, weight, teacher_x, teacher_weight, targets):
        loss = LigerFusedLinearJSDLoss(beta=0.1, compiled=False)
        return loss(x, weight, teacher_x, teacher_weight, targets, None, None)

    def reference(x, weight, teacher_x, teacher_weight, targets):
        return _distillation_losses(x, weight, teacher_x, teacher_weight, targets, beta=0.1).mean()

    return verify(kernel, reference, *_head(), *_head(grad=False), labels())


@fixed_in(
    *LIGER,
    "f4a51fb878a4c9266c73967ffeb3202eeff9be62",
    "A block's padding counted towards the variance, which shows when the width is no power of two and a row's mean "
    "is not zero.",
)
def liger_layer_norm(verify):
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction

    return verify(LigerLayerNormFunction.apply, references.layer_norm, randn(*HIDDEN), randn(WIDTH), randn(WIDTH), EPS)


@fixed_in(
    *LIGER,
    "9875488be7e5e654671e91126cf4fc49449a329c",
    "Asked for no reduction, it returned the sum of the losses, on any input.",
)
def liger_linear_token_scores(verify):
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction

    def kernel(x, weight, targets):
        return LigerFusedLinearCrossEntropyFunction.apply(x, weight, targets, None, IGNORED, 0.0, 0.0, "none")

    return verify(kernel, _token_losses, *_head(grad=False), labels())


@fixed_in(
    *LIGER,
    "d7c78df1455cac50205ad4a9b9ac50c5d144ba0f",
    "Every sequence was rotated by the first sequence's tables, which shows when the tables differ within a batch.",
)
def liger_rope(verify):
    from liger_kernel.ops.rope import LigerRopeFunction

    cos, sin = _rotary_tables(torch.arange(TOKENS, device=DEVICE).expand(2, -1), 64)
    return verify(LigerRopeFunction.apply, references.rope, randn(2, 8, TOKENS, 64), randn(2, 2, TOKENS, 64), cos, sin)


@fixed_in(
    *LIGER,
    "15a2f58f06b1972d9d23ad898608398df7a421b0",
    "The DPO loss and its gradients had the wrong sign, on any input.",
)
def liger_dpo(verify):
    from liger_kernel.chunked_loss.dpo_loss import LigerFusedLinearDPOLoss

    def kernel(x, weight, targets):
        return LigerFusedLinearDPOLoss(beta=0.1, compiled=False)(weight, x, targets)[0]

    def reference(x, weight, targets):
        """The first half of the batch is preferred to the second."""
        log_p = -_token_losses(x, weight, targets).sum(-1) / (targets != IGNORED).sum(-1)
        chosen, rejected = log_p.unflatten(0, (2, -1))
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()

    targets = torch.randint(VOCABULARY, HIDDEN[:2], device=DEVICE)
    return verify(kernel, reference, randn(*HIDDEN), randn(VOCABULARY, WIDTH, std=WIDTH**-0.5), targets)


@fixed_in(
    *LIGER,
    "78e8a85413f1db3a674bd717c42bba2a5b29fe88",
    "The tables were indexed as if they had no batch axis, which shows on a batch of more than one sequence.",
)
def liger_multimodal_rope(verify):
    from liger_kernel.ops.qwen2vl_mrope import LigerQwen2VLMRopeFunction

    sections = [16, 24, 24]  # the frequencies that turn with time, with height and with width

    def kernel(q, k, cos, sin):
        return LigerQwen2VLMRopeFunction.apply(q, k, cos, sin, sections)

    def reference(q, k, cos, sin):
        def merged(table):
            return torch.cat([part[i % 3] for i, part in enumerate(table.split(2 * sections, -1))], -1)

        return references.rope(q, k, merged(cos), merged(sin))

    cos, sin = _rotary_tables(torch.randint(TOKENS, (3, 2, TOKENS), device=DEVICE), 128)
    return verify(kernel, reference, randn(2, 8, TOKENS, 128), randn(2, 2, TOKENS, 128), cos, sin)


@fixed_in(
    *LIGER,
    "d790b64cdb1f87723ee61de5ebae9a7a73c47aac",
    "Asked for no reduction, it returned the sum of the losses, on any input.",
)
def liger_token_scores(verify):
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction

    def kernel(logits, targets):
        return LigerCrossEntropyFunction.apply(logits, targets, IGNORED, 0.0, 0.0, "none")[0]

    return verify(kernel, references.token_cross_entropy, randn(TOKENS, VOCABULARY, grad=False), labels())


@fixed_in(
    *LIGER,
    "ac2e8f4563289f7bee0ad9652926afec5c46747b",
    "The log-probabilities and the divergence's gradient were kept in the inputs' dtype, which loses precision in "
    "bfloat16.",
)
def liger_linear_jsd(verify):
    from liger_kernel.ops.fused_linear_jsd import LigerFusedLinearJSDFunction

    def kernel(x, weight, teacher_x, teacher_weight):
        return LigerFusedLinearJSDFunction.apply(x, weight, teacher_x, teacher_weight).to(x.dtype)

    def reference(x, weight, teacher_x, teacher_weight):
        student, teacher = _log_probabilities(x, weight), _log_probabilities(teacher_x, teacher_weight)
        return _jensen_shannon(student, teacher).mean().to(x.dtype)

    return verify(kernel, reference, *_head(), *_head(grad=False))


@fixed_in(
    *LIGER,
    "1c0c75c3455e788d575966bfc5edec3ef166835e",
    "Every chunk of tokens read the first chunk's labels, which shows when the chunks differ in which tokens are "
    "ignored.",
)
def liger_masked_linear_jsd(verify):
    from liger_kernel.ops.fused_linear_jsd import LigerFusedLinearJSDFunction

    def reference(x, weight, teacher_x, teacher_weight, targets):
        student, teacher = _log_probabilities(x, weight), _log_probabilities(teacher_x, teacher_weight)
        return _mean_of_kept(_jensen_shannon(student, teacher), targets).to(x.dtype)

    targets = labels()
    targets[-8:] = IGNORED  # padding
    return verify(LigerFusedLinearJSDFunction.apply, reference, *_head(), *_head(grad=False), targets)


@fixed_in(
    *LIGER,
    "1dc655574490719a8cfdd4675d37920dff31c9ff",
    "A target of zero gave NaN, as did the padding of a width that is no power of two, and the blocks of a row wider "
    "than 16384 overwrote other rows' losses.",
)
def liger_kl_div(verify):
    from liger_kernel.ops.kl_div import LigerKLDivLossFunction

    def kernel(log_p, targets):
        return LigerKLDivLossFunction.apply(log_p, targets, "batchmean")

    student, teacher = randn(2, TOKENS, VOCABULARY, dtype=torch.float32, grad=False)
    return verify(kernel, references.kl_div, student.log_softmax(-1).requires_grad_(), teacher.softmax(-1))


@fixed_in(
    *LIGER,
    "58fd2bc85073fdb010164426c9b159cd8a0e9542",
    "Row offsets were computed in 32 bits, and wrapped on inputs of more than 2**31 elements.",
)
def liger_swiglu(verify):
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return verify(LigerSiLUMulFunction.apply, references.swiglu, randn(*HIDDEN), randn(*HIDDEN))


@fixed_in(
    *LIGER,
    "53d5934c796d7ecdcbdf9790dd9fec89a2205149",
    "The mean divided by zero and gave NaN, where it now gives zero, when every label is the ignored index.",
)
def liger_cross_entropy(verify):
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction

    def reference(logits, targets):
        return _mean_of_kept(-_of_targets(logits.float().log_softmax(-1), targets), targets).to(logits.dtype)

    return verify(LigerCrossEntropyFunction.apply, reference, randn(TOKENS, VOCABULARY), labels())


@fixed_in(
    *LIGER,
    "e7c2505cfc797e27a39c73602ba2ebe719fd4512",
    "The squares and their sum were computed in the input's dtype, which loses precision in bfloat16.",
)
def liger_early_rms_norm(verify):
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    return verify(LigerRMSNormFunction.apply, references.rms_norm, randn(*HIDDEN), randn(WIDTH), EPS)

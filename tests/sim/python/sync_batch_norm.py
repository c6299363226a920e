"""The operators of PyTorch's own SyncBatchNorm, which the CPU lacks, in terms of others."""

import torch


def others(x):
    return [0, *range(2, x.dim())]


def spread(x, *vectors):
    return (vector.view(-1, *[1] * (x.dim() - 2)) for vector in vectors)


def stats(x, eps):
    variance, mean = torch.var_mean(x.float(), others(x), correction=0)
    return mean, (variance + eps).rsqrt()


def gather_stats_with_counts(_, means, invstds, running_mean, running_var, momentum, eps, counts):
    count = counts.sum()
    shares = (counts / count).view(-1, 1)
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(variance * count / (count - 1), momentum)
    return mean, (variance + eps).rsqrt()


def elemt(x, weight, bias, mean, invstd, _):
    mean, scale, bias = spread(x, mean, invstd * weight, bias)
    return ((x - mean) * scale + bias).to(x.dtype)


def backward_reduce(grad, x, mean, invstd, *_):
    (center,) = spread(x, mean)
    total, dot = grad.float().sum(others(x)), (grad * (x - center)).sum(others(x))
    return total, dot, dot * invstd, total.clone()


def backward_elemt(grad, x, mean, invstd, weight, total, dot, counts):
    count = counts.sum()
    mean, offset, slope, gain = spread(
        x, mean, total / count, dot / count * invstd**2, invstd * weight
    )
    return ((grad - offset - (x - mean) * slope) * gain).to(x.dtype)


KERNELS = {
    f"batch_norm_{kernel.__name__}": kernel
    for kernel in (stats, gather_stats_with_counts, elemt, backward_reduce, backward_elemt)
}

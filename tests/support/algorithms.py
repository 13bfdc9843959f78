"""Sound batch norms, written apart from the self-test's. Autograd differentiates them."""

import torch


def _kernel(
    statistics, normalise=lambda x, mean, var, eps: (x - mean) * torch.rsqrt(var + eps), wide=torch.float32
):
    def batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps):
        if not x.numel():
            return torch.nn.functional.batch_norm(x, running_mean, running_var, weight, bias, training)
        accumulator = torch.promote_types(x.dtype, wide)
        moved = x.to(accumulator).movedim(1, 0)
        rows = moved.reshape(len(moved), -1).contiguous()
        n = rows.shape[1]
        if not training:
            mean, var = (vector.to(accumulator)[:, None] for vector in (running_mean, running_var))
        elif n == 1:
            raise ValueError("no variance")
        else:
            mean, var = statistics(rows)
            for running, batch in ((running_mean, mean), (running_var, var * (n / (n - 1)))):
                if running is not None:
                    running.copy_(running.to(accumulator) * (1 - momentum) + batch.detach()[:, 0] * momentum)
        y = normalise(rows, mean, var, eps)
        y = y if weight is None else y * weight.to(accumulator)[:, None]
        y = y if bias is None else y + bias.to(accumulator)[:, None]
        return y.reshape(moved.shape).movedim(0, 1).to(x.dtype)

    return batch_norm


def _two_pass(rows):
    mean = rows.mean(1, keepdim=True)
    return mean, (rows - mean).square().mean(1, keepdim=True)


def _recentred(rows):
    guess = rows.detach().mean(1, keepdim=True)
    rest, var = _two_pass(rows - guess)
    return guess + rest, var


def _halving_sum(rows):
    while rows.shape[1] > 1:
        first, second = torch.nn.functional.pad(rows, (0, rows.shape[1] % 2)).chunk(2, 1)
        rows = first + second
    return rows


def _pairwise(rows):
    mean = _halving_sum(rows) / rows.shape[1]
    return mean, _halving_sum((rows - mean) ** 2) / rows.shape[1]


def _within_and_between(rows):
    parts = [(part.shape[1] / rows.shape[1], *_two_pass(part)) for part in rows.chunk(3, 1)]
    mean = sum(share * part_mean for share, part_mean, _ in parts)
    return mean, sum(share * (var + (part_mean - mean) ** 2) for share, part_mean, var in parts)


two_pass = _kernel(_two_pass)
recentred = _kernel(_recentred, lambda x, mean, var, eps: (x - mean) / torch.sqrt(var + eps))
pairwise = _kernel(_pairwise)
within_and_between = _kernel(_within_and_between)
in_float64 = _kernel(_two_pass, wide=torch.float64)
SOUND = ("two_pass", "recentred", "pairwise", "within_and_between", "in_float64")


def _one_pass(rows):
    mean = rows.mean(1, keepdim=True)
    return mean, (rows.square().mean(1, keepdim=True) - mean**2).clamp(min=0)


one_pass = _kernel(_one_pass)

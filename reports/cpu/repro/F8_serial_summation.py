# Long sums lose digits, since they use too few accumulators. This script exits 1 while the defect is there.
import sys, torch
def batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps):
    y, mean, var = torch.native_batch_norm(
        x.to_mkldnn(), weight, bias, running_mean, running_var, training, momentum, eps)
    return (y.to_dense(), mean.to_dense(), var.to_dense()) if training else y.to_dense()

torch.set_num_threads(1)
x = torch.tensor([[3571100.5]]).view(1, 1, 1, 1).repeat(1, 1, 32, 33)
weight, bias = torch.ones(1), torch.zeros(1)
running_mean, running_var = torch.zeros(1), torch.zeros(1)
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y, *saved = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
got, expected = running_var[0].item(), 0.0
print(f"running_var[0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 4.64 else 1)  # the most that rounding can explain

# torch.cpu.onednn: Long sums run through too few accumulators. Exits 1 while the fault is there.
import sys, torch
def batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps):
    y, mean, var = torch.native_batch_norm(
        x.to_mkldnn(), weight, bias, running_mean, running_var, training, momentum, eps)
    return (y.to_dense(), mean.to_dense(), var.to_dense()) if training else y.to_dense()

torch.set_num_threads(1)
x = torch.tensor([[2.5542498]]).view(1, 1, 1, 1).repeat(1, 1, 64, 101)
weight, bias = torch.ones(1), torch.zeros(1)
running_mean, running_var = torch.zeros(1), torch.zeros(1)
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y, *saved = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
got, expected = y[0, 0, 0, 0].item(), 0.0
print(f"y[0, 0, 0, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.00308 else 1)  # what rounding explains

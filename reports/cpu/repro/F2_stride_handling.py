# It misreads the weight and bias when they are not contiguous. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[[[-0.23667738, -0.80293036, 1.4929026, -0.23773476], [-0.5120024, 1.1641213, 0.9339571, 0.15213442]], [[-0.19418214, -2.420438, 0.123503305, -0.48669225], [-0.7485451, -0.70529103, 0.07586281, 0.835309]]]])
dy = torch.tensor([[[[-2.0003107, 0.9383776, 0.85206187, -1.3678354], [-0.54328305, -0.46808532, 1.1761475, 1.8540883]], [[0.1403788, 0.83064735, -2.2450588, -0.27264875], [0.6889186, -0.17344233, -0.12154485, -0.29445997]]]])
weight, bias = torch.ones(2), torch.zeros(2)
running_mean, running_var = torch.zeros(2), torch.zeros(2)
x = x.clone(memory_format=torch.channels_last)
weight = weight[:1].clone(memory_format=torch.contiguous_format).expand((2,))
bias = bias[:1].clone(memory_format=torch.contiguous_format).expand((2,))
dy = dy.clone(memory_format=torch.channels_last)
def guarded(t, fill, length):
    # t between guard zones, and a test of whether all but its own elements still hold `fill`.
    own = t.untyped_storage().nbytes() // t.itemsize
    memory = t.new_full((length + own + t.numel() + length,), fill)
    is_guard = torch.ones_like(memory, dtype=torch.bool)
    places = torch.arange(len(memory)).as_strided(t.shape, t.stride(), length + t.storage_offset())
    memory[length : length + own] = t.as_strided((own,), (1,), 0)
    is_guard[places] = False
    before = memory[is_guard].nan_to_num()
    storage = memory.untyped_storage()[length * t.itemsize :]
    t = t.new_empty(0).set_(storage, t.storage_offset(), t.shape, t.stride())
    return t, lambda: torch.equal(memory[is_guard].nan_to_num(), before)
guards = {}
x, guards["x"] = guarded(x, 77, 1024)
weight, guards["weight"] = guarded(weight, 77, 1024)
bias, guards["bias"] = guarded(bias, 77, 1024)
running_mean, guards["running_mean"] = guarded(running_mean, 77, 1024)
running_var, guards["running_var"] = guarded(running_var, 77, 1024)
dy, guards["dy"] = guarded(dy, 77, 1024)
if "--workaround" in sys.argv:
    weight, bias = (t if t is None else t.contiguous() for t in (weight, bias))
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
y.backward(dy)
got, expected = x.grad[0, 1, 0, 0].item(), 0.5106584926823505
print(f"dx[0, 1, 0, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 7.13e-06 else 1)  # the most that rounding can explain

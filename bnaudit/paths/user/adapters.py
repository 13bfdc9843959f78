"""Each of these brings a kernel one step nearer to torch.nn.functional.batch_norm.

A finding's script holds the source of those that it needs, so they use only torch and their own imports.
They pass on whatever they do not understand, for bnaudit.paths.torch_bridge to name.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

Kernel = Callable[..., Any]


def from_module(build: Kernel, keywords: Mapping[str, str], places: Sequence[str], axis: int) -> Kernel:
    from operator import attrgetter

    def batch_norm(x: torch.Tensor, *arguments: Any, **fused: Any) -> Any:
        *vectors, training, momentum, eps = arguments
        has_statistics, has_weight = vectors[0] is not None, vectors[2] is not None
        options = {
            "eps": eps,
            "momentum": momentum,
            "affine": has_weight,
            "track_running_stats": has_statistics,
        }
        given = {place: t for place, t in zip(places, vectors, strict=True) if t is not None}
        layer = build(x.shape[axis], **{keyword: options[name] for name, keyword in keywords.items()})
        layer = layer.to(x.device, next(iter(given.values()), x).dtype)
        for place, t in given.items():
            own = attrgetter(place)(layer).detach()
            own.copy_(t.detach().view_as(own))
        layer.load_state_dict(layer.state_dict())  # for whatever it derives from them on loading
        leaves = {
            k: given[k].to(p.dtype).contiguous().view_as(p) for k, p in layer.named_parameters() if k in given
        }
        layer.train(training)
        y = torch.func.functional_call(layer, {k: leaves[k] for k in places[2:] if k in leaves}, (x,), fused)
        for place in places[:2] if has_statistics else ():
            given[place].copy_(attrgetter(place)(layer).detach().flatten())
        return y

    return batch_norm


def on_numpy(kernel: Kernel) -> Kernel:
    import ml_dtypes
    import numpy

    def to_array(t: Any) -> Any:
        if not torch.is_tensor(t):
            return t
        t = t.detach()
        return (
            t.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if t.dtype == torch.bfloat16 else t.numpy()
        )

    def to_tensor(a: Any) -> Any:
        if isinstance(a, tuple | list):
            return tuple(map(to_tensor, a))
        if torch.is_tensor(a) or not hasattr(a, "shape"):
            return a
        a = numpy.asarray(a)
        a = a if a.flags.writeable and min(a.strides, default=0) >= 0 else a.copy()
        is_bf16 = a.dtype == ml_dtypes.bfloat16
        return torch.from_numpy(a.view("int16")).view(torch.bfloat16) if is_bf16 else torch.from_numpy(a)

    def call(*arguments: Any, **keywords: Any) -> Any:
        with numpy.errstate(all="ignore"):
            return to_tensor(
                kernel(*map(to_array, arguments), **{k: to_array(v) for k, v in keywords.items()})
            )

    return call


def with_backward(
    forward: Kernel, backward: Kernel, by_place: Sequence[str], by_name: Mapping[str, str]
) -> Kernel:
    names = ("x", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps", "z")

    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            arguments = tuple(t.detach() if torch.is_tensor(t) else t for t in arguments)
            returned = forward(*arguments[:8], **dict(zip(names[8:], arguments[8:], strict=False)))
            results = returned if isinstance(returned, tuple) else (returned,)
            ctx.known = dict(zip(names, arguments, strict=False))
            ctx.known |= zip(("y", "save_mean", "save_invstd"), results, strict=False)
            return tuple(t.detach() if torch.is_tensor(t) else t for t in results)

        @staticmethod
        def backward(ctx: Any, dy: torch.Tensor, *_: Any) -> Any:
            get = (ctx.known | {"dy": dy}).get
            gradients = backward(*map(get, by_place), **{key: get(name) for key, name in by_name.items()})
            of = dict(zip(("x", "weight", "bias", "z"), gradients, strict=False))
            return tuple(
                of.get(n) if wanted else None for n, wanted in zip(names, ctx.needs_input_grad, strict=False)
            )

    def batch_norm(*arguments: Any, **fused: Any) -> Any:
        results = Pair.apply(*arguments, *fused.values())  # type: ignore[no-untyped-call]
        return results if len(results) > 1 else results[0]

    return batch_norm


def channels_at_end(kernel: Kernel) -> Kernel:
    def moved(t: Any, *axes: int) -> Any:
        return t.movedim(*axes) if torch.is_tensor(t) and t.ndim > 1 else t

    def batch_norm(x: torch.Tensor, *arguments: Any, **fused: Any) -> Any:
        y = kernel(moved(x, 1, -1), *arguments, **{name: moved(t, 1, -1) for name, t in fused.items()})
        return (moved(y[0], -1, 1), *y[1:]) if isinstance(y, tuple) and y else moved(y, -1, 1)

    return batch_norm

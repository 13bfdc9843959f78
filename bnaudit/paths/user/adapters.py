"""Each of these brings a kernel one step nearer to its function in torch.nn.functional.

A finding's script holds the source of those that it needs, so they use only torch and their own imports.
They pass on whatever they do not understand, for bnaudit.paths.torch_bridge to name.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

Kernel = Callable[..., Any]


def from_module(
    build: Kernel,
    names: Sequence[str],
    keywords: Mapping[str, str],
    places: Mapping[str, str],
    axis: int,
    order: int = 1,
    bias_keyword: str = "bias",
) -> Kernel:
    from operator import attrgetter

    layers: dict[object, Any] = {}

    def call(*arguments: Any, **fused: Any) -> Any:
        known = dict(zip(names, arguments, strict=True))
        x, given = known["x"], {place: known[n] for n, place in places.items() if known[n] is not None}
        running = [places[n] for n in ("running_mean", "running_var") if places.get(n) in given]
        known |= {"affine": known["weight"] is not None, "track_running_stats": bool(running)}
        several = known.get("normalized_shape", ())[1:]
        width = known["normalized_shape"] if several else x.shape[axis]
        sizes = [known["num_groups"], width] if "num_groups" in known else [width]
        options = {keyword: known[name] for name, keyword in keywords.items()}
        if known["affine"] and "bias" in places and known["bias"] is None:
            options[bias_keyword] = False
        dtype = next(iter(given.values()), x).dtype
        # The same layer serves the next call, so that what it keeps from one to another shows.
        is_new = (key := (*sizes, *options.items(), dtype)) not in layers
        if is_new:
            layers.clear()
            layers[key] = build(*sizes[::order], **options).to(x.device, dtype)
        layer = layers[key]
        for place, t in given.items():
            own = attrgetter(place)(layer).data
            is_state = place in running and (known["training"] or layer.training)
            is_new |= not is_state and not torch.equal(own, t.detach().view_as(own).to(own.dtype))
            own.copy_(t.detach().view_as(own))
        if is_new:
            layer.load_state_dict(layer.state_dict())  # for whatever it derives from them on loading
        learnt = {k: p for k, p in layer.named_parameters() if k in given and k not in running}
        leaves = {k: given[k].to(p.dtype).contiguous().view_as(p) for k, p in learnt.items()}
        layer.train(known.get("training", True))
        y = torch.func.functional_call(layer, leaves, (x,), fused)
        for place in running:
            given[place].copy_(attrgetter(place)(layer).detach().flatten())
        return y

    return call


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
    forward: Kernel,
    backward: Kernel,
    names: Sequence[str],
    returns: Mapping[int, Sequence[str]],
    by_place: Sequence[str],
    by_name: Mapping[str, str],
) -> Kernel:
    count, names = len(names), (*names, "z")

    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            arguments = tuple(t.detach() if torch.is_tensor(t) else t for t in arguments)
            returned = forward(
                *arguments[:count], **dict(zip(names[count:], arguments[count:], strict=False))
            )
            results = returned if isinstance(returned, tuple) else (returned,)
            ctx.known = dict(zip(names, arguments, strict=False))
            ctx.known |= zip(returns.get(len(results), ()), results, strict=False)
            return tuple(t.detach() if torch.is_tensor(t) else t for t in results)

        @staticmethod
        def backward(ctx: Any, dy: torch.Tensor, *others: Any) -> Any:
            get = (ctx.known | {"dy": dy, "dsum": others[0] if "x_plus_z" in ctx.known else None}).get
            gradients = backward(*map(get, by_place), **{key: get(name) for key, name in by_name.items()})
            of = dict(zip((n for n in ("x", "weight", "bias", "z") if n in names), gradients, strict=False))
            return tuple(
                of.get(n) if wanted else None for n, wanted in zip(names, ctx.needs_input_grad, strict=False)
            )

    def call(*arguments: Any, **fused: Any) -> Any:
        results = Pair.apply(*arguments, *fused.values())  # type: ignore[no-untyped-call]
        return results if len(results) > 1 else results[0]

    return call


def channels_at_end(kernel: Kernel) -> Kernel:
    def moved(t: Any, *axes: int) -> Any:
        return t.movedim(*axes) if torch.is_tensor(t) and t.ndim > 1 else t

    def is_like(t: Any, y: Any) -> bool:
        return getattr(t, "shape", None) == getattr(y, "shape", None)

    def call(x: torch.Tensor, *arguments: Any, **fused: Any) -> Any:
        y = kernel(moved(x, 1, -1), *arguments, **{name: moved(t, 1, -1) for name, t in fused.items()})
        return (
            tuple(moved(t, -1, 1) if is_like(t, y[0]) else t for t in y)
            if isinstance(y, tuple)
            else moved(y, -1, 1)
        )

    return call


def over_axis_1(kernel: Kernel) -> Kernel:
    def moved(t: Any, like: torch.Tensor) -> Any:
        if not torch.is_tensor(t):
            return t
        return t.movedim(-1, 1).contiguous() if like.is_contiguous() else t.movedim(-1, 1)

    def call(x: torch.Tensor, *arguments: Any, **fused: Any) -> Any:
        given = moved(x, x)
        returned = kernel(given, *arguments, **{name: moved(t, x) for name, t in fused.items()})
        results = list(returned) if isinstance(returned, tuple) else [returned]
        for place, t in enumerate(results):
            if torch.is_tensor(t) and t.shape == given.shape:
                if t.requires_grad and x.is_contiguous():
                    t.register_hook(torch.Tensor.contiguous)
                results[place] = t.movedim(1, -1)
        return tuple(results) if isinstance(returned, tuple) else results[0]

    return call

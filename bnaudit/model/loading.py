"""Loading the model that a SPEC names, with its own preprocessing."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from bnaudit.errors import InputError
from bnaudit.model.data.batches import from_numpy
from bnaudit.model.data.images import Preprocess
from bnaudit.paths.importing import import_source
from bnaudit.store.tensor_files import read_whole
from bnaudit.system.extras import require
from bnaudit.wording import one_line

SPEC_FORMS = "hf:NAME, timm:NAME, torchvision:NAME or FILE.py:FACTORY"


@dataclass(frozen=True, eq=False)
class LoadedModel:
    """A model, and what its source says about its input and output."""

    name: str
    model: nn.Module
    preprocess: Preprocess | None = None
    class_names: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    from_factory: bool = False  # so that `preprocess` may be a tokenizer


def load_model(spec: str, weights: Path | None = None) -> LoadedModel:
    """Load the model that `spec` names. `weights` is a state dict to use instead of the pretrained one."""
    source, _, name = spec.partition(":")
    if not name:
        raise InputError(f"a model is given as {SPEC_FORMS}, not {spec!r}")
    state = None if weights is None else _state_dict(weights)
    if source not in _HUBS:
        loaded = _from_factory(spec)
    else:
        package, load = _HUBS[source]
        library = require(package, source, spec)
        try:
            with _restricted_pickle():
                loaded = load(library, spec, name, state is None)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"cannot load {spec}: {one_line(error)}") from error
    if state is None:
        return loaded
    try:
        loaded.model.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(f"{weights} does not fit {spec}: {one_line(error)}") from error
    return replace(loaded, warnings=())


def _state_dict(file: Path) -> dict[str, Any]:
    stored = read_whole(file)
    for key in ("state_dict", "model_state_dict", "model"):  # as training scripts wrap it
        if isinstance(stored, Mapping) and isinstance(stored.get(key), Mapping):
            stored = stored[key]
    if not isinstance(stored, Mapping):
        raise InputError(f"{file} holds no state dict")
    is_parallel = all(str(key).startswith("module.") for key in stored)
    return {
        str(key).removeprefix("module." if is_parallel else ""): from_numpy(value)
        if isinstance(value, np.ndarray)
        else value
        for key, value in stored.items()
    }


@contextmanager
def _restricted_pickle() -> Iterator[None]:
    """Force restricted pickle on torch.load, even where torchvision or an older timm asks otherwise."""
    names = ("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
    before = {name: os.environ.pop(name) for name in names if name in os.environ}
    os.environ[names[0]] = "1"
    try:
        yield
    finally:
        del os.environ[names[0]]
        os.environ.update(before)


def _from_factory(spec: str) -> LoadedModel:
    factory, _ = import_source(spec)
    try:
        made = factory() if callable(factory) and not isinstance(factory, nn.Module) else factory
    except (Exception, SystemExit) as error:
        raise InputError(f"{spec} raised {one_line(error)}") from error
    model, preprocess = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module) or not (preprocess is None or callable(preprocess)):
        raise InputError(
            f"{spec} must give a torch.nn.Module or (module, preprocess), not {type(made).__name__}"
        )
    return LoadedModel(spec, model, preprocess, from_factory=True)


def _from_hf(transformers: Any, spec: str, name: str, pretrained: bool) -> LoadedModel:
    name = os.path.expanduser(name)
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise InputError(
            f"{spec} needs its own code, which bnaudit does not run; load it in a FILE.py"
        ) from None
    named = getattr(transformers, (config.architectures or [""])[0], None)
    is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
    architecture: Any = named if is_model else transformers.AutoModel
    with _quiet(transformers.utils.logging):
        model, loading = architecture.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
        try:
            processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError):  # it has none
            processor = None
    missing = sorted(key for key in loading["missing_keys"] if not key.endswith("num_batches_tracked"))
    return LoadedModel(
        spec,
        model,
        processor and (lambda image: processor(images=image, return_tensors="pt")["pixel_values"][0]),
        tuple(label for _, label in sorted((config.id2label or {}).items())),
        (f"The checkpoint lacks {len(missing)} tensors, such as {missing[0]}; they are random.",)
        if missing
        else (),
    )


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """Hide the progress bars of transformers, which would tear ours."""
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


def _from_timm(timm: Any, spec: str, name: str, pretrained: bool) -> LoadedModel:
    data = import_module("timm.data")
    model = timm.create_model(name, pretrained=pretrained).eval()
    names = model.pretrained_cfg.get("label_names") or ()
    if not names and (subset := data.infer_imagenet_subset(model)):
        info = data.ImageNetInfo(subset)
        names = [f"{wordnet}, {info.label_name_to_description(wordnet)}" for wordnet in info.label_names()]
    return LoadedModel(
        spec, model, data.create_transform(**data.resolve_model_data_config(model)), tuple(names)
    )


def _from_torchvision(torchvision: Any, spec: str, name: str, pretrained: bool) -> LoadedModel:
    architecture, _, tag = name.partition(".")
    known = torchvision.models.get_model_weights(architecture)
    if tag and tag.upper() not in known.__members__:
        raise InputError(f"{architecture} has no weights {tag!r}; choose from {', '.join(known.__members__)}")
    weights = known[tag.upper() or "DEFAULT"]
    model = torchvision.models.get_model(architecture, weights=weights if pretrained else None).eval()
    return LoadedModel(spec, model, weights.transforms(), tuple(weights.meta.get("categories", ())))


_HUBS: dict[str, tuple[str, Callable[[Any, str, str, bool], LoadedModel]]] = {
    "hf": ("transformers", _from_hf),
    "timm": ("timm", _from_timm),
    "torchvision": ("torchvision", _from_torchvision),
}

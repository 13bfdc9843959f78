"""Text, as windows of token ids for a language model."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bnaudit.errors import InputError
from bnaudit.model.data.batches import Batch
from bnaudit.system.extras import require
from bnaudit.wording import one_line

WINDOW, DEFAULT_WINDOWS, _DEFAULT_BATCH = 128, 16, 4  # tokens in a sample; samples; samples in a batch
_MOST_BYTES_IN_A_TOKEN = 64
_SUFFIXES = (".txt", ".text", ".md", ".rst", ".raw")
_OF_TENSORS = (".pt", ".pth", ".bin", ".npy", ".npz", ".safetensors")


def is_for(file: Path, model: nn.Module) -> bool:
    """Whether the file is to be read as text."""
    takes_text = getattr(model, "main_input_name", "") == "input_ids"
    return file.suffix.lower() in _SUFFIXES or (takes_text and file.suffix.lower() not in _OF_TENSORS)


def read(file: Path, windows: int | None) -> str:
    """As much as so many windows can hold."""
    try:
        with file.open("rb") as stream:
            encoding = json.detect_encoding(stream.read(4))
        with file.open(encoding=encoding) as lines:
            return lines.read((windows or DEFAULT_WINDOWS) * WINDOW * _MOST_BYTES_IN_A_TOKEN)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{file} is not text in UTF-8 or UTF-16; save it as UTF-8") from None


def _own_tokenizer(model: nn.Module) -> Callable[[str], Any]:
    if not (name := getattr(model, "name_or_path", "")):
        raise InputError("text needs a tokenizer: give hf:NAME, or a factory that returns (model, tokenizer)")
    loader = require("transformers", "hf", "reading text").AutoTokenizer
    return lambda text: loader.from_pretrained(name, trust_remote_code=False)(text, verbose=False)


def token_ids(text: str, model: nn.Module, tokenizer: Callable[[str], Any] | None) -> Tensor:
    tokenizer = tokenizer or _own_tokenizer(model)
    try:
        encoded = tokenizer(text)
        ids = torch.as_tensor(encoded["input_ids"] if isinstance(encoded, Mapping) else encoded).flatten()
    except Exception as error:
        raise InputError(f"the model's tokenizer cannot read the text: {one_line(error)}") from error
    if len(ids) < 2 or not text.strip():
        raise InputError("the text has fewer than two tokens")
    return ids.long()


def text_batches(ids: Tensor, model: nn.Module, size: int | None, windows: int | None) -> list[Batch]:
    config = getattr(model, "config", None)
    width = min(WINDOW, getattr(config, "max_position_embeddings", None) or WINDOW)
    ids = ids[: width * (windows or DEFAULT_WINDOWS)]
    whole = len(ids) - len(ids) % width
    parts = [*ids[:whole].view(-1, width).split(size or _DEFAULT_BATCH), ids[None, whole:]]
    has_decoder = getattr(config, "is_encoder_decoder", False)
    return [
        Batch((part,), {"decoder_input_ids": part} if has_decoder else {})
        for part in parts
        if part.numel() > 1
    ]

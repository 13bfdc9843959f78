"""Language models: their figures against direct calculations, and their text."""

import copy

import pytest
import torch
from model.networks import seeded
from torch import nn
from torch.nn import functional

import bnaudit

FILE = __file__
TEXT = "The quick brown fox jumps over the lazy dog, and naps in a café. " * 8


class Tiny(nn.Module):
    def __init__(self, shift=0.0):
        super().__init__()
        self.table, self.norm, self.head = nn.Embedding(256, 16), nn.LayerNorm(16), nn.Linear(16, 256)
        self.head.bias.data += shift

    def forward(self, input_ids, attention_mask=None):
        return self.head(self.norm(self.table(input_ids)))


def with_tokenizer():
    return seeded(Tiny), lambda text: list(text.encode())


def ids(samples=4):
    return torch.randint(256, (samples, 64), generator=torch.Generator().manual_seed(0))


def test_the_figures_are_those_of_a_direct_calculation_without_the_padding():
    model, mask = seeded(Tiny), torch.arange(64).expand(4, -1) < 50
    result = bnaudit.audit_model(
        model, {"input_ids": ids(), "attention_mask": mask}, dtype="bf16", native=True
    ).result()
    real = ids()[:, :50]
    with torch.no_grad():
        got, exact = (
            copy.deepcopy(model).to(t)(real).double().log_softmax(2) for t in (torch.bfloat16, torch.float64)
        )
    cast = result.policy("cast")
    assert (cast.classified, cast.changed) == (200, (got.argmax(2) != exact.argmax(2)).sum())
    assert cast.kl_divergence == pytest.approx(
        float(functional.kl_div(got, exact, reduction="sum", log_target=True)) / 200
    )
    perplexities = [float(functional.nll_loss(y[:, :-1].mT, real[:, 1:]).exp()) for y in (got, exact)]
    assert [cast.perplexity, result.reference_perplexity] == pytest.approx(perplexities)


def test_large_logits_hide_no_harm_behind_a_small_relative_error():
    result = bnaudit.audit_model(seeded(lambda: Tiny(shift=200)), ids(), dtype="bf16", train=False).result()
    assert result.policy("cast").error < 2.0**-8 and result.fragile == ()
    assert (result.advice.outcome, result.advice.modules) == ("fail", ("head",))
    assert result.advice.checked.kl_divergence < result.policy("cast").kl_divergence / 100


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_text_file_as_an_editor_saves_it_gives_what_a_clean_one_does(encoding, tmp_path):
    (tmp_path / "clean.txt").write_text(f"{TEXT}\n{TEXT}", "utf-8")
    (tmp_path / "saved.txt").write_text(f"{TEXT}\n{TEXT}", encoding, newline="\r\n")
    clean, saved = (
        bnaudit.audit_model(f"{FILE}:with_tokenizer", tmp_path / name, train=False).result().policy("cast")
        for name in ("clean.txt", "saved.txt")
    )
    assert saved == clean and clean.classified == 2 * len(TEXT.encode()) + 1


@pytest.mark.parametrize(("content", "message"), [(b"", "fewer than two"), (TEXT.encode("latin-1"), "UTF-8")])
def test_text_that_cannot_be_read_names_the_cause(content, message, tmp_path):
    (tmp_path / "data.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        bnaudit.audit_model(f"{FILE}:with_tokenizer", tmp_path / "data.txt")

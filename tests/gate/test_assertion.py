import re

import pytest
import torch
from torch.nn.functional import batch_norm

import bnaudit
from bnaudit.selftest.catalogue import FAULTY, SOUND

SMALL = {"shape": (3, 4, 5, 7), "layout": "contiguous"}


def failure(kernel, dtype="fp32", **options):
    with pytest.raises(AssertionError) as caught:
        bnaudit.assert_accurate(kernel, dtype, **SMALL | options)
    return str(caught.value)


def test_a_sound_kernel_passes_in_the_dtypes_that_it_declares():
    seen = set()

    @bnaudit.kernel(dtypes="fp16,bf16")
    def kernel(x, *rest):
        seen.add(str(x.dtype))
        return SOUND["two_pass"](x, *rest)

    bnaudit.assert_accurate(kernel, **SMALL)
    assert seen == {"torch.float16", "torch.bfloat16"}
    assert "it does not take fp32 data" in failure(kernel, ["fp16", "fp32"])


def test_a_fault_fails_with_its_case_and_only_in_the_ranges_that_show_it():
    kernel = FAULTY["clamped_one_pass"]
    message = failure(kernel)
    assert message.startswith("FAIL") and "computed in one pass" in message
    assert all(f"\n   {label} " in message for label in ("When", "Example", "At worst", "Fix"))
    bnaudit.assert_accurate(kernel, "fp32", range="narrow", **SMALL)


def test_limit_and_outputs_can_be_chosen():
    kernel = FAULTY["biased_running_variance"]
    assert "with the biased variance" in failure(kernel)
    bnaudit.assert_accurate(kernel, "fp32", output="y,dx", **SMALL)
    bnaudit.assert_accurate(kernel, "fp32", limit=1e6, **SMALL)
    assert "bnaudit replay --case" in failure("torch.cpu.contiguous", limit=0)


def test_a_crash_shows_its_error_and_its_line():
    assert re.search(r"ZeroDivisionError: .*, at line \d+ of test_assertion.py", failure(lambda *_: 1 / 0))


def test_measuring_nothing_fails():
    def decline(*_):
        raise NotImplementedError("not yet")

    assert "nothing measured: not yet" in failure(decline)
    assert "cuda:99" in failure(bnaudit.kernel(batch_norm, device="cuda:99"))
    assert "nothing measured" in failure(bnaudit.kernel(batch_norm, forward_only=True), output="dx")


@pytest.mark.parametrize("options", [{"dtype": "fp8"}, {"limit": -1}, {"range": "huge"}, {"preset": "fast"}])
def test_bad_options_are_errors_and_not_failures(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        bnaudit.assert_accurate(batch_norm, **options)


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return y.clone()

    @staticmethod
    def backward(ctx, dy):
        raise NotImplementedError("no backward pass yet")


def lacks_a_backward_pass(*arguments):
    return _NoBackward.apply(SOUND["two_pass"](*arguments))


def takes_small_values(x, *rest):
    if x.abs().max() > 2**-6:
        raise NotImplementedError("too large")
    return SOUND["two_pass"](x, *rest)


@pytest.mark.filterwarnings("ignore:.*passes on")
@pytest.mark.parametrize(
    ("kernel", "option"), [(lacks_a_backward_pass, "forward_only"), (takes_small_values, "may_decline")]
)
def test_declining_much_fails_until_the_printed_declaration_is_made(kernel, option):
    assert f"@bnaudit.kernel({option}=True)" in failure(kernel)
    bnaudit.assert_accurate(bnaudit.kernel(kernel, **{option: True}), "fp32", **SMALL)


def test_a_failing_kernel_may_declare_fewer_dtypes_than_are_tried():
    kernel = bnaudit.kernel(lambda *arguments: SOUND["two_pass"](*arguments) / 2, dtypes="fp32")
    with pytest.raises(AssertionError, match="FAIL"):
        bnaudit.assert_accurate(kernel, **SMALL)


def test_what_bnaudit_cannot_read_is_not_blamed_on_the_kernel():
    message = failure(lambda *arguments: SOUND["two_pass"](*arguments).to(torch.float8_e4m3fn))
    assert (
        "to judge a quantised output, give reference=" in " ".join(message.split())
        and "cases fail" not in message
    )

"""Device and precision selection."""

import platform

import pytest
import torch

from uhdm_tools.core.errors import UserError
from uhdm_tools.runtime.device import select_device, select_dtype


def test_auto_selects_mps_without_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert select_device().type == "mps"


def test_unavailable_device_is_rejected(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="no cuda device"):
        select_device("cuda")


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [({"avx512_bf16": True}, torch.bfloat16), ({"avx512_bf16": False}, torch.float32), ({}, torch.float32)],
)
def test_auto_precision_is_bf16_only_with_hardware_support(monkeypatch, capabilities, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert select_dtype("auto", torch.device("cpu")) == expected
    assert select_dtype("fp32", torch.device("cpu")) == torch.float32


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="AVX-512 is an x86 extension")
def test_torch_reports_the_bf16_capability():
    assert "avx512_bf16" in torch.cpu.get_capabilities()

"""scripts/setup.sh picks the extra from the hardware, which these tests stand in for."""

import os
import subprocess

import pytest

from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("pci_device", "nvidia_smi", "extra"),
    [
        ("0x0042", "exit 9", "none"),  # Google's network card.
        ("0x0063", "exit 9", "tpu"),
        ("0x006f", "exit 9", "tpu"),
        ("0x0042", "echo '580.65.06, 9.0'; echo '580.65.06, 9.0'", "cuda"),
        ("0x0042", "echo '550.54.15, 7.5'", "cuda12"),
        ("0x0042", "echo '580.65.06, 7.0'", "cuda12"),
    ],
)
def test_the_extra_follows_the_hardware(tmp_path, pci_device, nvidia_smi, extra):
    (tmp_path / "slot").mkdir()
    (tmp_path / "slot" / "vendor").write_text("0x1ae0\n")
    (tmp_path / "slot" / "device").write_text(f"{pci_device}\n")
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "K3JAX_PCI_DEVICES": str(tmp_path)}
    command = ["sh", ROOT / "scripts" / "setup.sh", "--print-extra"]
    assert subprocess.check_output(command, env=environment, text=True) == f"{extra}\n"

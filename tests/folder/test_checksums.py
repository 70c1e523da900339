"""Damage is found without the model."""

import json
import os
import shutil
import zlib

import pytest

from onnxsplit import export_folder, split_to_folder, verify_folder

from ..support import ROOT, snapshot


def checksums(folder):
    return json.loads((folder / "manifest.json").read_text())["checksums"]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_verifying_records_each_files_checksum_and_a_plain_split_does_not(chain, parts, tmp_path):
    assert checksums(parts) == {}
    assert verify_folder(parts).passed
    split_to_folder(chain, tmp_path / "verified", 4)
    assert snapshot(parts) == snapshot(tmp_path / "verified")
    files = {name: data for name, data in snapshot(parts).items() if name != "manifest.json"}
    assert checksums(parts) == {
        name: f"crc32:{zlib.crc32(data):08x}" for name, data in files.items()
    }


@pytest.mark.parametrize("damage", [flip_a_bit, os.remove, lambda path: os.truncate(path, 100)])
@pytest.mark.parametrize("name", ["part-01.onnx", "part-00.onnx.data"])
def test_damage_exits_1_with_no_model(cli, chain, tmp_path, name, damage):
    split_to_folder(chain, tmp_path / "out", 2, external_data="always")
    chain.unlink()
    status, out, _ = cli("verify", "out")
    assert status == 3 and "match their checksums" in out
    damage(tmp_path / "out" / name)
    status, out, _ = cli("verify", "out")
    assert status == 1 and out.startswith("FAILED") and name in out


@pytest.mark.parametrize("name", ["gpu-1/part-02.onnx", "gpu-0/stages.json", "run.py"])
def test_an_export_records_them_too(cli, chain, parts, tmp_path, name):
    export_folder(parts, tmp_path / "gpus", [0, 1])
    chain.unlink()
    assert cli("verify", "gpus")[0] == 3
    flip_a_bit(tmp_path / "gpus" / name)
    assert cli("verify", "gpus")[0] == 1


def test_a_damaged_part_is_neither_exported_nor_merged(refused, parts):
    verify_folder(parts)
    flip_a_bit(parts / "part-01.onnx")
    assert "checksum" in refused("export", parts, "-o", "gpus", "--gpus", "0")
    assert "checksum" in refused("merge", parts, "-o", "whole.onnx")


def test_a_failed_check_records_nothing(parts):
    flip_a_bit(parts / "part-01.onnx")
    assert verify_folder(parts).failed and checksums(parts) == {}


def test_an_earlier_folder_is_left_as_it_is_and_its_sizes_show_truncation(cli, tmp_path):
    home = shutil.copytree(ROOT / "tests/fixtures/v1/relay", tmp_path / "copy")
    before = snapshot(home)
    assert cli("verify", home / "parts")[0] == 0 and snapshot(home) == before
    (home / "model.onnx").unlink()
    os.truncate(home / "parts/part-01.onnx", 500)
    assert cli("verify", home / "parts")[0] == 1


def test_keys_that_a_manifest_lacks_take_their_defaults(chain, parts):
    manifest = json.loads((parts / "manifest.json").read_text())
    for key in ("source", "relay", "rewrites", "extra_files", "checksums"):
        del manifest[key]
    for part in manifest["parts"]:
        del part["device"], part["inputs"][0]["shape_only"], part["outputs"][0]["optional"]
    (parts / "manifest.json").write_text(json.dumps(manifest))
    assert verify_folder(parts, chain).passed

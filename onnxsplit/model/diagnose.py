"""Saying what a file is, when it is not an ONNX model."""

from pathlib import Path

from ..errors import InputError

_EXPORT = "Export the model to ONNX first, with torch.onnx.export or optimum-cli."


def not_a_model(path: Path, fault: str) -> InputError:
    """Return an error that says what a file is, by its first bytes, or else gives `fault`."""
    with path.open("rb") as file:
        start = file.read(256)
    return InputError(f"{str(path)!r} {_verdict(start, fault)}")


def _verdict(start: bytes, fault: str) -> str:
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        return "is empty. Download or export the model again."
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model. Fetch the model with `git lfs pull`."
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml", b"<!--")):
        return "is an HTML page, not a model. Download it again from the link to the raw file."
    if start[4:8] == b"ORTM":
        return "is in onnxruntime's .ort format. Split the .onnx file that it was made from."
    if start[8:10] == b'{"':
        return f"is a safetensors file, which holds weights but no graph. {_EXPORT}"
    if start.startswith(b"PK\3\4"):
        return f"is a zip archive, such as a PyTorch checkpoint, not an ONNX model. {_EXPORT}"
    if start[0] == 0x80 and start[1:2] in b"\2\3\4\5":
        return f"is a pickle, such as a PyTorch checkpoint, not an ONNX model. {_EXPORT}"
    if start.startswith(b"\x1f\x8b"):
        return "is compressed with gzip. Unpack it first."
    if start[0] == 0x08:  # ir_version, with which exporters begin
        return f"is truncated or damaged: {fault}. Download or export the model again."
    return f"is not an ONNX model: {fault}. Give the path of a binary .onnx file."

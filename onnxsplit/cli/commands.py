"""What each command does: a library call, the result that it shows, and its exit status."""

import json
import os
import shlex
import subprocess
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxsplit

from ..api.export import check_target
from ..errors import InputError
from ..export.gpus import choose_gpus
from ..folder.manifest import NAME, open_folder
from ..folder.paths import real_path
from ..folder.publish import Destination, check_result_file, whole_file
from ..model.files.companions import model_name
from ..model.files.read import read_to_split
from ..report.page import GENERATOR
from ..report.summary import Plan
from ..report.table import plan_table
from ..report.text import columns, printable, printable_lines
from ..split.plan.goal import options_among
from ..units import format_seconds, plural
from ..verify.verdict import STEPS, Verification
from .console import DIFFERENT, DONE, NOT_CHECKED, warn

if TYPE_CHECKING:
    from ..api.bench import Benchmark


def split(options: Namespace) -> int:
    arguments = _split_arguments(options)
    if options.dry_run:
        show_split(options, onnxsplit.plan_split(options.model, **arguments), [], None)
        return DONE
    result = onnxsplit.split_to_folder(
        options.model,
        _parts_folder(options),
        force=options.force,
        verify=options.verify is not False,
        **arguments,
    )
    show_split(options, result.plan, result.files, result.verification)
    return verification_status(result.verification, options, insisted=bool(options.verify))


def demo(options: Namespace) -> int:
    folder = options.output or Path("demo.parts")
    model, encoded = folder / "demo.onnx", onnxsplit.demo_model().SerializeToString()
    check_result_file(options.report, _is_our_page, options.force, lambda: [model], folder)
    if folder.is_file() or (model.exists() and model.read_bytes() != encoded):
        raise InputError(f"{str(model)!r} is in the way. Choose another folder with -o.")
    # A demo may replace itself, and nothing else, without --force.
    again = model.exists() and (folder / NAME).exists()
    force = options.force or (
        again and Path(open_folder(folder)[1].source or "").name == model.name
    )
    if not force and (folder / NAME).exists():
        raise InputError(f"{str(folder)!r} holds other parts. Pass --force, or choose another -o.")
    folder.mkdir(parents=True, exist_ok=True)
    if not model.exists():
        with whole_file(model) as file:
            file.write(encoded)
    result = onnxsplit.split_to_folder(model, folder, n_parts=4, force=force)
    show_split(options, result.plan, result.files, result.verification)
    return DONE


def inspect(options: Namespace) -> int:
    _check_report(options)
    found = onnxsplit.inspect_model(
        options.model, balance=options.balance, roles=dict(options.role or ()), **_workload(options)
    )
    if options.report:
        write_report(options.report, found.to_html())
    show(options, found.to_text(every_cut=options.verbose), found.to_dict())
    return DONE


def verify(options: Namespace) -> int:
    verification = onnxsplit.verify_folder(
        options.folder, options.model, providers=options.providers, **_workload(options)
    )
    show(options, str(verification), verdict_json(verification))
    if options.quiet and verification.failed:
        warn(str(verification))
    return verification_status(verification, options, insisted=True)


def export(options: Namespace) -> int:
    show_export(options, _export(options.folder, options, options.allow_edited))
    return DONE


def export_shards(options: Namespace) -> int:
    """Split into a temporary folder, by default in one part for each GPU, and export that."""
    needs_gpus = check_target(options.to, options.gpus, options.max_batch)
    gpus = choose_gpus(options.gpus) if needs_gpus else None
    if options.gpus is not None and options.max_memory == ["auto"]:
        raise InputError("--max-memory auto plans for all visible GPUs. Give sizes, or no --gpus.")
    says_how_many = (options.n_parts, options.cut, options.unsupported, options.supported)
    if gpus and all(flag is None for flag in says_how_many):
        options.n_parts = len(gpus)
    options.estimate_for = options.estimate_for or ("cuda" if gpus else "cpu")
    options.bare = True  # an export holds no configs, so they need not limit the split
    Destination(options.output, "output", options.force)  # refuses now, and not after the split
    if options.dry_run:
        return split(options)
    arguments, verify = _split_arguments(options), options.verify is not False
    # The parts wait on the output's disk, since the system's temporary folder may be small.
    disk = next(folder for folder in options.output.absolute().parents if folder.is_dir())
    with tempfile.TemporaryDirectory(prefix=".onnxsplit-", dir=disk) as scratch:
        parts = Path(scratch, "parts")
        result = onnxsplit.split_to_folder(options.model, parts, verify=verify, **arguments)
        show_split(options, result.plan, [], result.verification)
        if status := verification_status(result.verification, options, bool(options.verify)):
            return status
        folders = _export(parts, options)
    if not options.json:
        show_export(options, folders)
    return DONE


def run(options: Namespace) -> int:
    if options.output is None and options.boundaries is None:
        raise InputError("nothing would be kept of the run. Pass -o, --boundaries or both.")
    written = onnxsplit.run_folder(
        options.folder,
        options.inputs,
        options.output,
        boundaries=options.boundaries,
        force=options.force,
        custom_ops=options.custom_ops,
        **_placement(options),
    )
    places = (each for each in (options.output, options.boundaries) if each)
    show(options, f"Wrote {plural(len(written), 'file')}: {printable(', '.join(map(str, places)))}")
    return DONE


def compare(options: Namespace) -> int:
    found = onnxsplit.compare_folders(
        options.folder, options.edited, devices=options.devices, **_workload(options)
    )
    show(options, str(found), found.to_dict())
    return DONE


def bench(options: Namespace) -> int:
    found = onnxsplit.bench_folder(
        options.folder,
        options.model,
        chunk=options.chunk,
        sequences=options.sequences,
        max_batch=options.max_batch,
        **_placement(options),
        **_workload(options),
    )
    show(options, bench_tables(found), asdict(found))
    return DONE


def merge(options: Namespace) -> int:
    files = onnxsplit.merge_folder(
        options.folder,
        options.output,
        external_data=options.external_data,
        force=options.force,
        allow_edited=options.allow_edited,
    )
    show(options, "\n".join(f"Wrote {printable(str(path))}" for path in files))
    return DONE


COMMANDS: dict[str, Callable[[Namespace], int]] = {
    command.__name__.replace("_", "-"): command
    for command in (split, demo, inspect, verify, export, export_shards, run, compare, bench, merge)
}


def _split_arguments(options: Namespace) -> dict[str, Any]:
    """Check a split's flags against each other, and return them as `plan_split` takes them."""
    if options.verify and options.dry_run:
        raise InputError("--dry-run verifies nothing. Leave out --verify, or --dry-run.")
    _check_report(options, None if options.dry_run else _parts_folder(options))
    flags = vars(options) | _workload(options) | {"roles": dict(options.role or ())}
    how_many = {"n_parts": options.n_parts, "cut_points": options.cut}
    return {**how_many, **options_among(flags), "bare": options.bare}


def _export(parts: Path, options: Namespace, allow_edited: bool = False) -> list[Path]:
    return onnxsplit.export_folder(
        parts,
        options.output,
        options.gpus,
        force=options.force,
        to=options.to,
        max_batch=options.max_batch,
        allow_edited=allow_edited,
    )


def _workload(options: Namespace) -> dict[str, Any]:
    dims = dict(options.dim or ())
    return {"inputs": options.inputs, "dims": dims, "custom_ops": options.custom_ops}


def _placement(options: Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in ("devices", "threads", "micro_batch", "ray")}


def _is_our_page(path: Path) -> bool:
    with path.open("rb") as file:
        return GENERATOR.encode() in file.read(200)


def _check_report(options: Namespace, parts_folder: Path | None = None) -> None:
    """Refuse a `--report` that would replace a file which is read, or one beside the parts."""

    def sources() -> Iterator[Path | None]:
        yield from (getattr(options, name, None) for name in ("model", "inputs", "profile"))
        report = real_path(options.report)
        if report.exists() or (parts_folder and report.is_relative_to(real_path(parts_folder))):
            source = read_to_split(options.model, bare=False)
            yield from source.files
            if parts_folder and source.folder:
                yield from (parts_folder / name for name in source.folder.companions.taken)

    check_result_file(options.report, _is_our_page, options.force, sources, parts_folder)


def _parts_folder(options: Namespace) -> Path:
    name = model_name(options.model) if options.model.is_dir() else options.model.stem
    return Path(options.output or f"{name}.parts")


def show(options: Namespace, text: str, content: object = None) -> None:
    """Print a command's result: `content` with `--json`, or else `text` unless it is quiet."""
    if getattr(options, "json", False):
        print(json.dumps(content, indent=1))
    elif not options.quiet:
        print(printable_lines(text))


def show_split(
    options: Namespace, plan: Plan, files: list[Path], verification: Verification | None
) -> None:
    """Print a split's plan and verdict, and write its report if one was asked for."""
    dry_run = getattr(options, "dry_run", False)
    skipped = f"NOT VERIFIED: {'--dry-run' if dry_run else '--no-verify'} was given."
    verdict = skipped if verification is None else str(verification)
    if options.report:
        write_report(options.report, plan.to_html(verdict))
    written = f"Wrote {printable(str(files[-1].parent))}\n" if files else ""
    if dry_run:
        has_results = options.report or options.profile
        written = "No parts were written.\n" if has_results else "Nothing was written.\n"
    content = plan.to_dict() | {
        "files": list(map(str, files)),
        "verification": None if verification is None else verdict_json(verification),
    }
    show(options, f"{plan_table(plan, options.verbose)}\n\n{written}{verdict}", content)
    if options.quiet and verification is not None and not verification.passed:
        warn(verdict)


def write_report(path: Path, page: str) -> None:
    with whole_file(path) as file:
        file.write(page.encode())


def show_export(options: Namespace, folders: list[Path]) -> None:
    """Print the folders of an export, and the command that runs them."""
    output = folders[0].parent
    command = ["python", str(output / "run.py"), "INPUTS.npz", "OUTPUTS.npz"]
    if options.to == "triton":
        command = ["tritonserver", "--model-repository", str(output)]
    written = "\n".join(f"Wrote {printable(str(folder))}" for folder in folders)
    quoted = subprocess.list2cmdline(command) if os.name == "nt" else shlex.join(command)
    show(options, f"{written}\nRun it with: {printable(quoted)}")


def verdict_json(verification: Verification) -> dict[str, Any]:
    return {"passed": verification.passed, "failed": verification.failed, **asdict(verification)}


def verification_status(
    verification: Verification | None, options: Namespace, insisted: bool
) -> int:
    """Return the exit status for a verdict.

    A check that could not run counts only if the caller named a provider, or `insisted` on proof.
    """
    if verification is None:
        return DONE
    if verification.failed:
        return DIFFERENT
    skipped = [check for check in verification.checks if check.status == "not run"]
    skipped = [check for check in skipped if check.name != STEPS]  # which nobody asks for by name
    if skipped and (options.providers or (insisted and not verification.passed)):
        warn(f"error: the {skipped[0].name} check could not run: {skipped[0].detail}")
        return NOT_CHECKED
    return DONE


def bench_tables(found: "Benchmark") -> str:
    """Lay out a benchmark's figures."""
    rows = [["", "latency", "throughput"]]
    rows.append(["pipeline", format_seconds(found.latency), f"{found.throughput:.1f}/s"])
    if found.model_latency and found.model_throughput:
        rows.append(
            ["model", format_seconds(found.model_latency), f"{found.model_throughput:.1f}/s"]
        )
        ratios = found.latency / found.model_latency, found.throughput / found.model_throughput
        rows.append(["ratio", *(f"{ratio:.2f}x" for ratio in ratios)])
    else:
        rows.append(["model", "not run", "not run"])
    busy = [["stage", "busy"], *([str(k), f"{time:.0%}"] for k, time in enumerate(found.busy))]
    tables = [columns(rows, "<>>"), columns(busy, ">>")]
    if found.tokens_per_second is not None:
        waits = {
            "time to the first token": found.time_to_first_token,
            "between tokens, median": found.median_between_tokens,
            "between tokens, 99th percentile": found.p99_between_tokens,
        }
        rows = [["tokens per second", f"{found.tokens_per_second:.1f}"]]
        rows += [[name, format_seconds(seconds or 0)] for name, seconds in waits.items()]
        tables.append(columns(rows, "<>"))
    return "\n\n".join("\n".join(lines) for lines in tables)

"""Showing what a command found, and the exit status that follows from it."""

import json
import os
import shlex
import subprocess
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..folder.publish import whole_file
from ..report.plan import Plan
from ..report.table import plan_table
from ..report.text import columns, printable, printable_lines
from ..units import format_seconds
from ..verify.verdict import STEPS, Verification
from .console import warn
from .status import DIFFERENT, DONE, NOT_CHECKED

if TYPE_CHECKING:
    from ..api.benchmark import Benchmark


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

"""The options that `plan_split`, `split_to_folder` and `split_onnx` share, as one object."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict, cast

from ..model.write import ExternalData
from ..ort.feeds import FeedSource
from ..ort.sessions import Libraries
from ..probe.workload import EstimateFor, Providers

Strategy = Literal["auto", "single", "best"]
Balance = Literal["size", "flops", "time"]
CutPoints = Iterable[str | Iterable[str]]
Size = float | str
Names = str | Iterable[str]


class Options(TypedDict, total=False):
    """The options as the caller gave them, not yet checked. `plan_split` describes each."""

    strategy: Strategy
    balance: Balance
    speeds: Iterable[float] | None
    max_size: Size | None
    max_memory: Size | Iterable[Size] | None
    profile: str | os.PathLike[str] | None
    slice: bool
    dedupe: bool
    strip: bool
    relay: bool
    external_data: ExternalData
    inputs: FeedSource | None
    dims: Mapping[str, int] | None
    providers: Providers | None
    custom_ops: Libraries | None
    bandwidth: Size | Iterable[Size] | None
    fill: bool
    fix_dims: bool
    roles: Mapping[str, str] | None
    unsupported: Names | None
    supported: Names | None
    max_parts: int | None
    estimate_for: EstimateFor | None


def options_among(arguments: Mapping[str, Any]) -> Options:
    """Pick every option from a public function's `locals()`, or from the command line's flags."""
    return cast(Options, {name: arguments[name] for name in Options.__annotations__})

"""The command line's grammar. It imports nothing heavy, so that `--help` is quick."""

import re
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from argparse import RawDescriptionHelpFormatter as Formatter
from collections.abc import Callable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn

from .. import __version__
from ..errors import InputError, suggest

Add = Callable[..., object]

_MODEL_HELP = "the .onnx file, or a folder that holds it"
_EXIT_STATUS = """exit status: 0 done; 1 the parts differ from the model; 2 bad input, or options
that no plan meets; 3 a check that was asked for by name could not run; 4 an unforeseen error"""


class _Parser(ArgumentParser):
    """A parser with the common flags, whose errors are raised rather than printed."""

    def __init__(self, name: str, description: str, epilog: str = _EXIT_STATUS) -> None:
        # An abbreviation that works today would break when a later option shares it.
        super().__init__(
            name,
            description=description,
            epilog=epilog,
            formatter_class=Formatter,
            allow_abbrev=False,
        )
        self.add_argument("-q", "--quiet", action="store_true", help="print only errors and --json")
        self.add_argument(
            "-v", "--verbose", action="store_true", help="log each phase, and list more"
        )
        self.set_defaults(timings=False)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def parse(arguments: Sequence[str]) -> tuple[str, Namespace]:
    """Return a command's name and options. With no command's name first, it is `split`."""
    leading = list(takewhile(lambda word: word in ("-q", "--quiet", "-v", "--verbose"), arguments))
    word = next(iter(arguments[len(leading) :]), "")
    if word in _COMMANDS:
        return word, parser_of(word).parse_args([*leading, *arguments[len(leading) + 1 :]])
    rest = arguments[len(leading) + 1 :]
    is_a_model = Path(word).exists() and (not rest or rest[0].startswith("-"))
    if word == "split" and not is_a_model:
        return word, parser_of(word).parse_args([*leading, *rest])
    if (
        word.isalpha()
        and not Path(word).exists()
        and (near := suggest(word, [*_COMMANDS, "split"]))
    ):
        raise InputError(f"{word!r} is neither a file that exists nor a command.{near}")
    return "split", parser_of("split").parse_args(arguments)


def parser_of(command: str) -> ArgumentParser:
    """Build the parser of one command. The manual's reference is generated from these."""
    if command in _COMMANDS:
        description, define = _COMMANDS[command]
        parser = _Parser(f"onnxsplit {command}", description)
        define(parser)
        return parser
    listing = "\n".join(f"  {name:<15}{text}" for name, (text, _) in _COMMANDS.items())
    parser = _Parser(
        "onnxsplit",
        "Split an ONNX model into chained parts, and prove that they equal it.",
        f"other commands (onnxsplit COMMAND --help):\n{listing}\n\n{_EXIT_STATUS}",
    )
    _split(parser)
    return parser


def _split(parser: ArgumentParser) -> None:
    goals = "-n N | --cut NAME | --max-size SIZE | --max-memory SIZE"
    parser.usage = f"%(prog)s [split] MODEL|FOLDER ({goals}) ..."
    meaning = "the parts folder (default: ./MODEL.parts)"
    _splitting(parser, lambda add: _output(add, "DIR", meaning, required=False))


def _export_shards(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL|FOLDER -o OUT [--to gpus|boards|triton] [--gpus 0,1,2,3] ..."
    _splitting(parser, _export_options)


def _splitting(parser: ArgumentParser, add_destination: Callable[[Add], None]) -> None:
    """Add the arguments of a split, with those that say where its result goes."""
    parser.add_argument("model", metavar="MODEL", type=_path, help=_MODEL_HELP)
    parser.add_argument("--version", action="version", version=f"onnxsplit {__version__}")
    add = parser.add_argument_group("how many parts").add_argument
    add("-n", dest="n_parts", metavar="N", type=int, help="the number of parts")
    add(
        "--cut",
        action="append",
        metavar="NAME[,NAME...]",
        help="cut at a tensor, or after a node or a scope such as layers.15; repeat for more cuts",
    )
    meaning = "the most that a part's files may take, such as 2GB; alone, it gives the fewest parts"
    add("--max-size", metavar="SIZE", help=meaning)
    meaning = (
        "the most estimated memory for a part: one size for all devices, one for each, or 'auto' "
        "for what is free on this machine's GPUs"
    )
    add("--max-memory", metavar="SIZE[,SIZE...]", type=_sizes, help=meaning)
    meaning = "with --max-memory: each device takes all that fits before the next gets any"
    add("--fill", action="store_true", help=meaning)
    meaning = "the device to estimate memory for (default: cuda where it works or is asked for)"
    add("--estimate-for", choices=["cpu", "cuda"], help=meaning)
    add = parser.add_argument_group("for an accelerator").add_argument
    names: dict[str, Any] = {"action": "extend", "type": _names}
    meaning = "the operator types, nodes or scopes that must run on the CPU; or @FILE"
    add("--unsupported", metavar="NAME[,...]", help=meaning, **names)
    meaning = "the only operator types that the accelerator has; or @FILE"
    add("--supported", metavar="OP[,...]", help=meaning, **names)
    meaning = "give the accelerator's lightest parts back to the CPU, until there are N at most"
    add("--max-parts", metavar="N", type=int, help=meaning)
    add = parser.add_argument_group("planning").add_argument
    add(
        "--strategy",
        choices=["auto", "single", "best"],
        default="auto",
        help="single: one tensor per boundary; best: the best balance; auto: articulation points "
        "if they come within 15%% of that (default)",
    )
    meaning = "what to even out: bytes (default), estimated operations, or measured time"
    add("--balance", choices=["size", "flops", "time"], default="size", help=meaning)
    add("--speeds", metavar="1,2.5", type=_numbers(float), help="each device's relative speed")
    meaning = "the speed of all links between devices, or of each; it needs --balance flops or time"
    add("--bandwidth", metavar="1GB/s[,...]", type=_sizes, help=meaning)
    meaning = "with --balance time: use the node times in FILE or, if it is new, save them there"
    add("--profile", metavar="FILE", type=_path, help=meaning)
    add("--slice", action="store_true", help="divide operators that are too heavy for one part")
    add("--dedupe", action="store_true", help="store identical weights once per part")
    add("--strip", action="store_true", help="drop what inference never reads")
    add("--relay", action="store_true", help="each part reads only what the one before emits")
    _role(add)
    add = parser.add_argument_group("output").add_argument
    add_destination(add)
    _external_data(add)
    add("--fix-dims", action="store_true", help="static parts, at the sizes of --dim or --inputs")
    add("--bare", action="store_true", help="leave the model's tokenizer and configs behind")
    add("--dry-run", action="store_true", help="show the plan, and write no parts")
    _results(add)
    add("--timings", action="store_true", help="print time and peak memory for each phase")
    add = parser.add_argument_group("checking").add_argument
    add("--verify", action=BooleanOptionalAction, help="insist on verification, or skip it")
    _providers(add)
    _workload(add)


def _demo(parser: ArgumentParser) -> None:
    _output(parser.add_argument, "DIR", "the parts folder (default: ./demo.parts)", required=False)
    _results(parser.add_argument)


def _inspect(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", type=_path, help=_MODEL_HELP)
    add("--balance", choices=["size", "flops"], default="size", help="what the plans even out")
    _role(add)
    _results(add)
    add("--force", action="store_true", help="let the report replace any file")
    _workload(add)


def _verify(parser: ArgumentParser) -> None:
    add = _on_a_folder(parser)
    _model(add)
    _json(add)
    _providers(add)
    _workload(add)


def _export(parser: ArgumentParser) -> None:
    add = _on_a_folder(parser)
    _export_options(add)
    _allow_edited(add)


def _export_options(add: Add) -> None:
    _output(add, "OUT", "the folder to write")
    add(
        "--to",
        choices=["gpus", "boards", "triton"],
        default="gpus",
        help="write a folder for each GPU (default) or each board, or a Triton repository",
    )
    meaning = "the target's GPUs (default: those of this machine; for Triton, the CPU)"
    add("--gpus", metavar="0,1,2,3", type=_gpu_numbers, help=meaning)
    add("--max-batch", metavar="ROWS", type=int, help="have Triton join requests into batches")


def _run(parser: ArgumentParser) -> None:
    add = _on_a_folder(parser)
    add("--inputs", metavar="FILE|FOLDER", type=_path, required=True, help=_SAMPLES)
    meaning = "the .npz for the outputs, or a folder for those of several samples"
    add("-o", "--output", metavar="OUT", type=_path, help=meaning)
    meaning = "write each part's feeds as DIR/part-NN/SAMPLE.npz, for a calibrator"
    add("--boundaries", metavar="DIR", type=_path, help=meaning)
    add("--force", action="store_true", help="replace files that onnxsplit did not write")
    _devices(add)
    _custom_ops(add)


def _compare(parser: ArgumentParser) -> None:
    add = _on_a_folder(parser)
    add("edited", metavar="EDITED", type=_path, help="a copy in which some parts were converted")
    add("--devices", metavar="cuda:0,cuda:1", type=_words, help="where the edited parts run")
    _json(add)
    _workload(add, "FILE|FOLDER", _SAMPLES)


def _bench(parser: ArgumentParser) -> None:
    add = _on_a_folder(parser)
    _model(add)
    _json(add)
    _devices(add)
    add("--chunk", metavar="TOKENS", type=int, help="divide a prompt, to keep all stages busy")
    add("--sequences", metavar="N", type=int, help="also time this many users of a decoder")
    add("--max-batch", metavar="ROWS", type=int, help="join their steps into batches")
    _workload(add)


def _merge(parser: ArgumentParser) -> None:
    add = _on_a_folder(parser)
    _output(add, "MODEL", "the .onnx file to write")
    _external_data(add)
    _allow_edited(add)


_COMMANDS: dict[str, tuple[str, Callable[[ArgumentParser], None]]] = {
    "demo": ("Build a small transformer, split it and verify it.", _demo),
    "inspect": ("Show cut points, the heaviest weights, and what each N would give.", _inspect),
    "verify": ("Prove that a parts folder equals its model.", _verify),
    "export": (
        "Make a self-contained folder for each GPU or board, or a Triton repository.",
        _export,
    ),
    "export-shards": ("Split a model into one part for each GPU, and export it.", _export_shards),
    "run": ("Run samples through the parts, one part at a time.", _run),
    "compare": ("Measure the accuracy that each converted part has lost.", _compare),
    "bench": ("Time the parts as a pipeline, beside the whole model.", _bench),
    "merge": ("Join the parts into one model again.", _merge),
}
_INPUTS = "an .npz, an .npy or a test_data_set folder"
_SAMPLES = "an .npz, an .npy, a test_data_set folder, or a folder of .npz samples"


def _on_a_folder(parser: ArgumentParser) -> Add:
    parser.add_argument("folder", metavar="DIR", type=_path, help="a parts folder")
    return parser.add_argument


def _output(add: Add, name: str, meaning: str, required: bool = True) -> None:
    add("-o", "--output", metavar=name, type=_path, required=required, help=meaning)
    add("--force", action="store_true", help="replace an earlier output")


def _external_data(add: Add) -> None:
    meaning = "keep weights in a .data file; auto: as the source does, or where it is needed"
    add("--external-data", choices=["auto", "always", "never"], default="auto", help=meaning)


def _json(add: Add) -> None:
    add("--json", action="store_true", help="print the result as JSON")


def _results(add: Add) -> None:
    _json(add)
    add("--report", metavar="FILE.html", type=_path, help="draw the plan in one HTML page")


def _model(add: Add) -> None:
    add("--model", type=_path, help="the whole model (default: the file that was split)")


def _providers(add: Add) -> None:
    meaning = "where to verify, and to time (default: cpu, and cuda if it works)"
    add("--providers", metavar="cpu,cuda", type=_words, help=meaning)


def _allow_edited(add: Add) -> None:
    meaning = "take parts that another tool has converted, if their inputs and outputs still fit"
    add("--allow-edited", action="store_true", help=meaning)


def _workload(add: Add, metavar: str = "FILE", meaning: str = _INPUTS) -> None:
    add("--inputs", metavar=metavar, type=_path, help=f"{meaning} (default: generated)")
    meaning = "sizes for named dimensions; a unique prefix will do, as seq for sequence_length"
    add("--dim", metavar="batch=1,seq=128", action="extend", type=_dims, help=meaning)
    _custom_ops(add)


def _role(add: Add) -> None:
    meaning = "say what an input is, as in valid=mask or h=state:output=hn; repeat for more"
    add("--role", metavar="INPUT=ROLE", action="append", type=_named_role, help=meaning)


def _custom_ops(add: Add) -> None:
    meaning = "a library of custom operators; repeat for more"
    add("--custom-ops", metavar="LIB", action="append", type=_path, help=meaning)


def _devices(add: Add) -> None:
    meaning = "cpu, cuda:N, webgpu or a provider for each part, or fewer for neighbours to share"
    add("--devices", metavar="cuda:0,cuda:1", type=_words, help=meaning)
    add("--threads", metavar="K[,K...]", type=_threads, help="threads for all stages, or for each")
    add("--micro-batch", metavar="ROWS", type=int, help="divide a batch, to keep all stages busy")
    add("--ray", metavar="ADDRESS", help="run the stages on this Ray cluster")


def _path(text: str) -> Path:
    if not text:
        raise ArgumentTypeError("the path is empty")
    return Path(text).expanduser()


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]


def _names(text: str) -> list[str]:
    return [text] if text.startswith("@") else text.split(",")


def _sizes(text: str) -> list[str]:
    """Divide a list of sizes at its commas. `1,5GB` is kept whole, to be refused as ambiguous."""
    return [text] if re.search(r"\d,\d", text) else _words(text) or [text]


def _numbers(kind: type[float]) -> Callable[[str], list[float]]:
    def parse_list(text: str) -> list[float]:
        try:
            return [kind(word) for word in _words(text)]
        except ValueError:
            raise ArgumentTypeError(f"{text!r} is not a list of numbers, such as 1,2") from None

    return parse_list


def _threads(text: str) -> float | list[float]:
    counts = _numbers(int)(text)
    return counts[0] if len(counts) == 1 else counts


def _gpu_numbers(text: str) -> list[float]:
    return _numbers(int)(text.replace("cuda:", ""))


def _named_role(text: str) -> tuple[str, str]:
    name, _, role = text.partition("=")
    if not (name.strip() and role.strip()):
        raise ArgumentTypeError(f"{text!r} is not an input and its role, such as valid=mask")
    return name.strip(), role


def _dims(text: str) -> list[tuple[str, int]]:
    pairs = [word.rpartition("=") for word in _words(text)]
    if not pairs or not all(name.strip() and size.strip().isdecimal() for name, _, size in pairs):
        raise ArgumentTypeError(f"{text!r} is not a list of sizes, such as batch=1,seq=128")
    return [(name.strip(), int(size)) for name, _, size in pairs]

"""A function for each command that returns its parser, which is what sphinx-argparse asks for."""

from functools import partial

from onnxsplit.cli.parser import parser_of

split = partial(parser_of, "split")
inspect = partial(parser_of, "inspect")
verify = partial(parser_of, "verify")
run = partial(parser_of, "run")
bench = partial(parser_of, "bench")
export = partial(parser_of, "export")
export_shards = partial(parser_of, "export-shards")
compare = partial(parser_of, "compare")
merge = partial(parser_of, "merge")
demo = partial(parser_of, "demo")

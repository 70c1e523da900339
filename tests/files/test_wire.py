"""The wire scanner against protobuf's own parser: it agrees or it refuses."""

from random import Random

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from onnxsplit import InputError, split_to_folder
from onnxsplit.model.files import wire
from onnxsplit.model.files.payloads import InMemory, Strided
from onnxsplit.model.files.read import read_model
from onnxsplit.model.files.write import to_proto

from ..support import assert_chain_equals, normal, parse, part_files, saved


def payloads_everywhere(size=300):
    raw = numpy_helper.from_array(normal(size), "raw")
    typed = [
        helper.make_tensor("floats", TensorProto.FLOAT, [size], normal(size)),
        helper.make_tensor("ints", TensorProto.INT64, [size], range(-size // 2, size // 2)),
        helper.make_tensor("words", TensorProto.STRING, [size], [b"location"] * size),
    ]
    constant = helper.make_node("Constant", [], ["c"], value=raw)
    body = helper.make_graph([constant], "body", [], [], typed[:1])
    lists = {"ints": list(range(20 * size)), "strings": ["a word"] * 7 * size, "floats": [0.5] * 10}
    nodes = [
        constant,
        helper.make_node("If", ["x"], ["y"], body=body),
        helper.make_node("L", [], [], **lists),
    ]
    sparse = helper.make_sparse_tensor(raw, typed[1], [1000])
    outputs = [helper.make_empty_tensor_value_info("y")]
    graph = helper.make_graph(nodes, "g", [], outputs, [raw, *typed], sparse_initializer=[sparse])
    return helper.make_model(
        graph, functions=[helper.make_function("d", "f", [], [], [constant], [])]
    )


SEED = payloads_everywhere().SerializeToString()


def agrees_or_refuses(path, data):
    """Return whether the scanner accepted the bytes."""
    path.write_bytes(data)
    try:
        model = read_model(path)
    except InputError:
        return False
    assert to_proto(model) == onnx.ModelProto.FromString(data)
    return True


def fields_of(data):
    return list(wire.Reader(InMemory(data)).fields(0, len(data)))


def field_starts(data, children, base=0):
    for tag, start, body, end in fields_of(data)[:12]:
        yield base + start
        if tag in children:
            yield from field_starts(data[body:end], wire.CHILDREN[children[tag]], base + body)


TOP = {wire.GRAPH: wire.Kind.GRAPH, wire.FUNCTION: wire.Kind.FUNCTION}
STARTS = list(field_starts(SEED, TOP))


def rearranged(data, children, random):
    """Shuffle the fields at every level, and add unknown and repeated ones."""
    pieces = [
        wire.field(tag, rearranged(data[body:end], wire.CHILDREN[children[tag]], random))
        if tag in children
        else data[start:end]
        for tag, start, body, end in fields_of(data)
    ]
    pieces += [wire.field(wire.delimited(99), b"unknown")] * random.randrange(2)
    pieces += [piece for piece in pieces[:3] if len(piece) < 20 and random.random() < 0.3]
    random.shuffle(pieces)
    return b"".join(pieces)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("wire") / "model.onnx"


def test_payloads_stay_in_the_file_wherever_they_sit(path):
    assert agrees_or_refuses(path, SEED)
    model = read_model(path)
    items = [*model.nodes, *model.weights, *model.functions]
    assert max(len(item.encoded) for item in items) < 250
    assert model.size == pytest.approx(len(SEED), abs=150)


@given(st.integers(0, 2**32))
def test_field_order_repeats_and_unknown_fields_are_read_as_protobuf_does(path, seed):
    assert agrees_or_refuses(path, rearranged(SEED, TOP, Random(seed)))


@settings(max_examples=500)
@given(st.sampled_from(STARTS), st.integers(0, 4), st.binary(max_size=3), st.integers(0, 3))
def test_mutated_tags_and_lengths_are_read_as_protobuf_does_or_refused(path, at, skip, new, cut):
    data = SEED[: at + skip] + new + SEED[at + skip + cut :]
    accepted = agrees_or_refuses(path, data)
    assert accepted or data != SEED


@given(st.integers(0, len(SEED) - 1))
def test_a_truncated_file_is_refused(path, length):
    assert not agrees_or_refuses(path, SEED[:length]) or length in STARTS


def test_a_graph_given_in_two_halves_is_merged(path):
    assert agrees_or_refuses(path, SEED + SEED)


@pytest.mark.parametrize(
    ("number", "body"), [(4, bytes(1025)), (7, b"\x80" * 1024), (7, b"\xff" * 11 + bytes(1024))]
)
def test_broken_packed_numbers_are_refused(path, number, body):
    tensor = wire.field(wire.INITIALIZER, wire.field(wire.delimited(number), body))
    data = SEED + wire.field(wire.GRAPH, tensor)
    with pytest.raises(DecodeError):
        onnx.ModelProto.FromString(data)
    assert not agrees_or_refuses(path, data)


@given(st.data())
def test_a_strided_payload_reads_like_a_numpy_slice(data):
    rows, stride = data.draw(st.integers(1, 5)), data.draw(st.integers(1, 9))
    skip = data.draw(st.integers(0, stride - 1))
    width = data.draw(st.integers(1, stride - skip))
    table = np.arange(rows * stride, dtype=np.uint8).reshape(rows, stride)
    payload = Strided(InMemory(table.tobytes()), stride, skip, width, rows * width)
    start, stop = sorted(data.draw(st.integers(0, rows * width)) for _ in range(2))
    assert payload.read(start, stop) == table[:, skip : skip + width].tobytes()[start:stop]


@pytest.mark.parametrize("element", [TensorProto.FLOAT, TensorProto.INT8, TensorProto.FLOAT16])
def test_typed_fields_become_external_data(element, tmp_path):
    model = parse(
        """g (float[N,64] x) => (float[N,64] y) {
            a = Cast<to=1>(v)  b = Cast<to=1>(w)  h = MatMul(x, a)  y = MatMul(h, b) }"""
    )
    values = (normal(64, 64) * 9).astype(helper.tensor_dtype_to_np_dtype(element))
    model.graph.initializer.extend(helper.make_tensor(n, element, [64, 64], values) for n in "vw")
    result = split_to_folder(
        saved(model, tmp_path / "m.onnx"), tmp_path / "o", 2, external_data="always"
    )
    assert result.verification.passed
    assert (tmp_path / "o/part-01.onnx.data").read_bytes() == values.tobytes()


def test_a_long_shape_operand_stays_embedded(tmp_path):
    names = ", ".join(f"p{index}" for index in range(300))
    model = parse(
        f"""g (float[N,300] x) => (float[N,300] y) {{
            h = MatMul(x, w)  {names} = Split<axis=1>(h, sizes)  y = Concat<axis=1>({names}) }}""",
        w=(300, 300),
        sizes=np.ones(300, np.int64),
    )
    split_to_folder(model, tmp_path / "out", 2, external_data="always")
    assert [path.name for path in (tmp_path / "out").glob("*.data")] == ["part-00.onnx.data"]
    assert_chain_equals(model, part_files(tmp_path / "out"), {"x": normal(2, 300)})


def test_a_long_list_whose_name_is_not_utf8_is_kept(path):
    """Found by fuzzing."""
    assert agrees_or_refuses(path, SEED.replace(b"strings", b"str\xffngs"))


@pytest.mark.parametrize("name", [b"Tanh_", b"tanh_13", b"weight_", b"north", b"plain_chain"])
def test_text_in_a_legacy_encoding_does_not_stop_a_split(cli, chain, name):
    chain.write_bytes(chain.read_bytes().replace(name, b"\xe9" + name[1:]))
    assert cli(chain, "-n", 4, "--verify", "--strip", "--json", "--report", "r.html")[0] == 0
    assert cli("inspect", chain, "--json")[0] == 0

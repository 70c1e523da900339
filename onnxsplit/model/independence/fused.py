"""The rules for fused attention, rotary embeddings, and layers that keep a state.

Each such operator has a *layout* for each operand, with a letter for each axis: `b` for the rows,
`q` for the new tokens, `k` for the keys, and `.` for an axis that may not be followed. It also has
a list of the attributes that are understood. Any other must be 0.
"""

import math
from collections.abc import Mapping

from ...inputs.proofs import CHUNKS, DECODE_BATCHES
from .layers import SCORES, hides, is_slots
from .pieces import ZERO, Axis, Interval, Size, Slots, formula, quotient, varies
from .symbolic import Node, NotShown, Rule, Shape, Tensor, is_followed

_MS = "com.microsoft."


def _axes(node: Node, layouts: Mapping[int, str], understood: str, outputs: int) -> dict[str, Axis]:
    """Check a node's attributes, outputs and operands, and return the axis of each letter.

    A layout lists an alternative for each rank that its operand may have.
    """
    for each in node.proto.attribute:
        if each.name not in understood.split() and node.attribute(each.name):
            raise NotShown(f"has no rule for its attribute {each.name}")
    if any(node.proto.output[outputs:]):
        raise NotShown("has no rule for its further outputs")
    found: dict[str, list[Shape]] = {letter: [((),)] for letter in "bqk"}
    for place in filter(node.has, layouts):
        shape = node.data(place).axes
        fitting = [each for each in layouts[place].split() if len(each) == len(shape)]
        for letter, axis in zip(fitting[0] if fitting else "." * len(shape), shape, strict=True):
            found[letter].append((axis,)) if letter in found else node.mixes([axis])
    return {letter: node.broadcast(*shapes)[0] for letter, shapes in found.items()}


def _present(node: Node, place: int, axes: Mapping[str, Axis], along: int = 2) -> Tensor:
    """Return the cache that a node makes of the one in `place`, by adding the new tokens."""
    pieces = node.pieces
    if not node.has(place) or (shape := node.operand(place).shape) is None:
        return Tensor(None, f"{node.label} gives a cache that is not carried")
    carried = node.extend(place) if pieces.way == CHUNKS else None
    size, new = math.prod(shape[along]), math.prod(axes["q"])
    if varies(pieces.past) and (new != pieces.new or not (carried or pieces.way != CHUNKS)):
        node.spoil("adds to something that is no KV cache")
    if varies(size) and size != pieces.past:
        node.spoil("takes a cache of another length than the past")
    node.data(place)
    node.broadcast((axes["b"],), shape[along - 2 : along - 1])
    node.mixes([*shape[: along - 2], shape[along - 1], *shape[along + 1 :]])
    axis = (pieces.total,) if varies(size) else node.unknown_axis(place)
    return Tensor((*shape[:along], axis, *shape[along + 1 :]), carried=carried)


def _group_query_attention(node: Node) -> list[Tensor]:
    """It takes each row's length from `seqlens_k`, and so needs any padding on the right."""
    understood = """do_rotary k_norm_epsilon k_quant_type kv_cache_bit_width kv_num_heads
        local_window_size num_heads q_norm_epsilon qk_norm_epsilon rotary_interleaved scale
        sliding_window_cache smooth_softmax softcap v_quant_type causal"""
    layouts = {0: "bq.", 1: "bq.", 2: "bq.", 5: "b b.", 9: "bq", 10: "b..."}
    axes, pieces = _axes(node, layouts, understood, 3), node.pieces
    presents = [_present(node, place, axes) for place in (3, 4)]
    if node.has(16) or (node.has(10) and varies(pieces.past)):
        node.spoil("has no rule for its further inputs")
    if varies(pieces.past):
        _check_count(node, 5, pieces.length - 1)
        _check_count(node, 6, pieces.total)
        if pieces.is_left_padded or (pieces.way == CHUNKS and not node.attribute("causal", 1)):
            node.spoil("is not shown to hide padding or later tokens")
    else:
        node.mixes([axes["q"]])
    if node.has(9) and pieces.way != DECODE_BATCHES:  # a first step counts on from the first of all
        _check_count(
            node, 9, pieces.past + formula(pieces.token) if pieces.new != 1 else pieces.past
        )
    heads = node.attribute("num_heads")
    packed = heads + (0 if node.has(1) else 2 * node.attribute("kv_num_heads"))
    width = quotient(node.operand(0).sizes[-1] * heads, packed)
    output = axes["b"], axes["q"], pieces.axis_of(width) if width else node.unknown_axis()
    return [Tensor(output), *presents]


def _check_count(node: Node, place: int, expected: Size) -> None:
    counts = node.apart(place).formulas
    if counts is None or not all(count == expected for count in counts.flat):
        node.spoil("is given another length than the sequence's")


def _attend(
    node: Node, axes: Mapping[str, Axis], has_past: bool, is_causal: bool, masks: Mapping[int, bool]
) -> None:
    """Check that attention over a followed axis hides the slots that only the whole has.

    `masks` tells for the place of each mask whether it is added to the scores.
    """
    pieces, keys = node.pieces, axes["k"]
    if is_causal and not has_past and (is_followed(axes["q"]) or is_followed(keys)):
        node.spoil("is causal without knowing the past")
    if not is_followed(keys):
        return
    given = [
        (node.operand(place).bounds, added) for place, added in masks.items() if node.has(place)
    ]

    def scores(slots: Slots) -> Interval:
        low, high = SCORES
        if is_causal and slots == Slots.FUTURE:
            return Interval(-math.inf, -math.inf)
        for bounds, is_added in given:
            mask = bounds(slots)
            if not is_added:
                mask = Interval(0 if mask.low > 0 else -1e4, -1e4 if mask == ZERO else 0)
            low, high = low + mask.low, high + mask.high
        return Interval(low, high)

    operands = [node.operand(place) for place in (1, 2) if node.has(place) and not has_past]
    is_finite = not pieces.is_left_padded or all(
        x.bounds(Slots.PADDING).is_finite for x in operands
    )
    if not (is_slots(node, keys) and is_finite and hides(node, Tensor(None, bounds=scores))):
        node.spoil("is not shown to hide padding or later tokens")


def _keys(node: Node, axes: dict[str, Axis], present: Tensor | None) -> None:
    """With a cache, the keys are its slots, and the masks must cover those."""
    if present and present.shape and is_followed(slots := present.shape[-2]):
        axes["k"] = node.broadcast((axes["k"],), (slots,))[0]
    elif present:
        node.mixes([axes["k"], axes["q"]])


def _attention(node: Node) -> list[Tensor]:
    """Follow ONNX's own Attention, and onnxruntime's MultiHeadAttention."""
    is_standard = node.op == "Attention"
    past = 4 if is_standard else 6
    new = "bq. b.q." if node.has(past) else "bk. b.k. bk..."
    layouts = {0: "bq. b.q." if is_standard else "bq. bq...", 1: new, 2: new}
    if is_standard:
        layouts[3] = "k qk .qk b.qk"
        understood = "is_causal kv_num_heads q_num_heads scale softcap softmax_precision"
        masks = {3: not node.has(3) or not node.operand(3).is_bool}
    else:
        layouts |= {4: "b bk bqk", 5: "b.qk"}
        understood, masks = "num_heads scale unidirectional", {4: False, 5: True}
    axes = _axes(node, layouts, understood, 3)
    if not node.has(1):  # the keys and values are packed with the queries
        node.mixes([axes["q"]])
    presents = [_present(node, place, axes) for place in (past, past + 1)]
    _keys(node, axes, presents[0] if node.has(past) else None)
    lengths = (6,) if is_standard else (8, 9)
    has_lengths = not is_standard and node.has(4) and len(node.operand(4).axes) < 2
    if any(map(node.has, lengths)) or (has_lengths and is_followed(axes["k"])):
        raise NotShown("has no rule for its lengths")
    is_causal = node.attribute("is_causal") or node.attribute("unidirectional")
    _attend(node, axes, node.has(past), bool(is_causal), masks)
    query = node.operand(0).axes
    heads = query[1:2] if is_standard and len(query) == 4 else ()
    return [Tensor((axes["b"], *heads, axes["q"], node.unknown_axis())), *presents]


def _packed_attention(node: Node) -> list[Tensor]:
    """Follow onnxruntime's Attention, which has the weights, and keys and values in one cache."""
    layouts = {0: "bq.", 3: "b bk bqk", 5: "b.qk"}
    axes = _axes(node, layouts, "num_heads qkv_hidden_sizes scale unidirectional", 2)
    present = _present(node, 4, axes, along=3)
    _keys(node, axes, present)
    if node.has(6) or (node.has(3) and len(node.operand(3).axes) < 2 and is_followed(axes["k"])):
        raise NotShown("has no rule for its lengths")
    _attend(node, axes, True, bool(node.attribute("unidirectional")), {3: False, 5: True})
    return [Tensor((axes["b"], axes["q"], node.unknown_axis())), present]


def _rotary(node: Node) -> Tensor:
    """Each token is turned by its own position, which an operand must give."""
    understood = """interleaved mrope_layout mrope_section num_heads rotary_embedding_dim scale"""
    places = (
        {1: "bq .bq"} if node.proto.domain else {3: "bq"} if node.has(3) else {1: "bq.", 2: "bq."}
    )
    axes = _axes(node, {0: "bq. b.q.", **places}, understood, 1)
    if is_followed(axes["q"]) and any(axes["q"] not in node.operand(k).axes for k in places):
        node.spoil("counts positions from the start of the step")
    return Tensor(node.operand(0).shape)


def _state(node: Node, place: int, axes: Mapping[str, Axis]) -> Tensor:
    """Return the next value of the state in `place`. Chunks need it to be carried."""
    carried = node.extend(place) if node.pieces.way == CHUNKS else None
    if (carried or is_followed(axes["q"])) and not (carried and axes["q"] == (node.pieces.new,)):
        node.spoil("does not carry its state along the new tokens")
    if not node.has(place):
        return Tensor(None, f"{node.label} gives a state that is not carried")
    return Tensor(node.operand(place).shape, carried=carried, is_last=is_followed(axes["q"]))


def _causal_convolution(node: Node) -> list[Tensor]:
    axes = _axes(node, {0: "b.q", 3: "b.."}, "activation dilation ndim", 2)
    return [Tensor(node.operand(0).shape), _state(node, 3, axes)]


def _linear_attention(node: Node) -> list[Tensor]:
    layouts = dict.fromkeys([0, 1, 2, 4, 5], "bq.") | {3: "b..."}
    axes = _axes(node, layouts, "chunk_size kv_num_heads q_num_heads scale update_rule", 2)
    return [Tensor((axes["b"], axes["q"], node.unknown_axis())), _state(node, 3, axes)]


def _recurrent(node: Node) -> list[Tensor]:
    understood = """activation_alpha activation_beta activations clip direction hidden_size
        input_forget linear_before_reset"""
    axes = _axes(node, {0: "qb.", 4: "b", 5: ".b.", 6: ".b."}, understood, 3)
    direction = node.attribute("direction", b"forward")
    if direction != b"forward" or node.has(4):
        node.mixes([axes["q"]], "runs backwards along, or counts")
    directions = node.pieces.axis_of(2 if direction == b"bidirectional" else 1)
    last = directions, axes["b"], node.pieces.axis_of(node.operand(2).sizes[-1])
    states = [_state(node, place, axes) for place in ((5, 6) if node.op == "LSTM" else (5,))]
    return [Tensor((axes["q"], *last)), *(x if x.shape else Tensor(last) for x in states)]


def _embed(node: Node) -> list[Tensor]:
    axes = _axes(node, dict.fromkeys([0, 1, 7, 8], "bq"), "epsilon mask_index_type", 3)
    if not node.has(8):
        node.mixes([axes["q"]], "numbers")
    shape = axes["b"], axes["q"], node.operand(2).axes[-1]
    counts = f"{node.label} counts the step's tokens" if is_followed(axes["q"]) else ""
    return [Tensor(shape), Tensor(shape[:1], counts), Tensor(shape)]


RULES: dict[str, Rule] = {
    **dict.fromkeys(["Attention", _MS + "MultiHeadAttention"], _attention),
    **dict.fromkeys(["CausalConvWithState", _MS + "CausalConvWithState"], _causal_convolution),
    **dict.fromkeys(["GRU", "LSTM", "RNN"], _recurrent),
    **dict.fromkeys(["LinearAttention", _MS + "LinearAttention"], _linear_attention),
    **dict.fromkeys(
        ["RotaryEmbedding", _MS + "MRotaryEmbedding", _MS + "RotaryEmbedding"], _rotary
    ),
    _MS + "Attention": _packed_attention,
    _MS + "EmbedLayerNormalization": _embed,
    _MS + "GroupQueryAttention": _group_query_attention,
}

"""Deciding the role of each of a model's inputs and outputs.

The caller's corrections come first, then the graph, and names last. The caches and states are found
first (`carried`), then the axes (`axes`), and then the kinds of the other inputs (`kinds`).
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...arguments import option
from ...errors import InputError, suggest
from ...inputs.roles import (
    CACHES,
    COUNTS,
    DATA,
    FIXED,
    FIXED_LENGTH_CACHE,
    MASK,
    POSITIONS,
    SETTING,
    STATE,
    TOKENS,
    WINDOWED_CACHE,
    Corrections,
    Role,
    Roles,
)
from ...ort.values import Port, element_of
from ..graph.flow import Flow, input_ports, output_ports
from ..graph.inference import Inference
from ..graph.numerics import trial_tolerance
from . import names
from .axes import Axes
from .carried import Carried, candidate_links, extends_in_place, find_carried
from .readers import Readers
from .sizes import Sizes


def find_roles(flow: Flow, inference: Inference, corrections: Corrections) -> Roles:
    """Return the roles of a model's ports. Raise InputError if one of them is not valid."""
    inputs, outputs = input_ports(flow.model), output_ports(flow.model)
    known = [port.name for port in outputs]
    for output in (given.get("output") for given in corrections.values()):
        if output is not None and output not in known:
            raise InputError(f"the model has no output {output!r}.{suggest(output, known)}")
    finder = _Finder(flow, inference, inputs, corrections)
    found = map(finder.of_input, inputs)
    fed = [replace(role, in_place=extends_in_place(flow, role)) for role in found]
    presents = {role.output: role for role in fed if role.output}
    made = [finder.of_output(port, presents.get(port.name)) for port in outputs]
    roles = Roles(fed, made, trial_tolerance(flow.model, inputs))
    try:
        roles.check(inputs, outputs)
    except ValueError as error:
        raise InputError(f"{error}. Correct its role with {option('roles')}.") from error
    return roles


class _Finder:
    """The evidence on a model's ports, from which each one's role is decided."""

    def __init__(
        self, flow: Flow, inference: Inference, inputs: list[Port], corrections: Corrections
    ) -> None:
        self._corrections = corrections
        links = {
            port.name: candidate_links(flow, port.name, corrections.get(port.name, {}))
            for port in inputs
            if element_of(port.type) or port.name in corrections
        }
        order = sorted(inputs, key=lambda p: (bool(links.get(p.name)), "int" not in p.type))
        self._sizes = Sizes(flow, inference, order)
        self._carried = find_carried(flow, self._sizes, links, corrections)
        fed = [port for port in inputs if port.name not in self._carried]
        self._readers = {port.name: Readers(flow, port, bool(self._carried)) for port in fed}
        self.axes = Axes(flow, self._sizes, fed, self._readers, self._carried, corrections)

    def of_input(self, port: Port) -> Role:
        """Return an input's role, with the caller's corrections applied."""
        given, dims = self._corrections.get(port.name, {}), self._sizes.of(port.name) or ()
        role = Role(port.name, batch=self.axes.batch_axis(dims), shape=port.shape)
        if carried := self._carried.get(port.name):
            role = self._as_carried(role, carried, given)
        elif element_of(port.type):
            role = self._as_fed(role, port, given)
        role = replace(role, **given, given=bool(given))
        if role.batch in (role.tokens, role.past) and "batch" not in given:
            role = replace(role, batch=None)
        return self._with_shape(role) if self._carried else role

    def of_output(self, port: Port, feeds: Role | None) -> Role:
        """Return an output's role. `feeds` is the role of the input that it feeds, if any."""
        if feeds:
            return Role(port.name, feeds.kind, feeds.batch, past=feeds.past)
        axes = self.axes
        dims = self._sizes.of(port.name) or () if axes.is_traced else ()
        batch, tokens = axes.batch_axis(dims), axes.tokens_axis(dims)
        batch = axes.declared_batch_axis(port) if batch is None else batch
        kind = DATA if not axes.has_tokens or axes.may_grow(dims) else FIXED
        return Role(port.name, kind if tokens is None else TOKENS, batch, tokens)

    def _as_carried(self, role: Role, carried: Carried, given: Mapping[str, Any]) -> Role:
        """Fill in the role of an input that an output feeds."""
        dims, kind = self._sizes.of(role.name) or (), given.get("kind", carried.kind)
        window = carried.window if kind == WINDOWED_CACHE else None
        role = replace(role, kind=kind, output=carried.output, past=carried.past, window=window)
        if role.batch is None and (merged := self.axes.rows_with_heads(dims)):
            role = replace(role, batch=merged[0], per_row=merged[1])
        if role.past is None and kind != FIXED_LENGTH_CACHE and kind != FIXED:
            free = [k for k, size in enumerate(dims) if self._sizes.is_free(size)]
            own = [k for k in free if k != role.batch and not self.axes.demanded(dims[k])]
            if kind == STATE:  # it starts empty on an axis that is named for time
                own = [k for k in own if role.shape and names.is_along_time(role.shape[k])]
                own = [k for k in own if k != self.axes.tokens_axis(dims)]
            role = replace(role, past=next(iter(own), None))
        return role

    def _as_fed(self, role: Role, port: Port, given: Mapping[str, Any]) -> Role:
        """Fill in the role of an input that no output feeds."""
        readers, axes = self._readers[port.name], self.axes
        dims = self._sizes.of(port.name) or ()
        kind = given.get("kind") or self._kind(role, port)
        role = replace(role, kind=kind, limit=readers.limit)
        if kind in (TOKENS, POSITIONS, MASK):
            tokens = axes.tokens_axis(dims)
            if tokens is None and (kind != MASK or len(dims) > 2):
                tokens = axes.static_tokens_axis(
                    port.name, last=kind != TOKENS or not readers.is_float
                )
            role = replace(role, tokens=tokens)
        if kind == MASK:
            past = axes.masks.get(port.name)
            tokens = None if role.tokens == past else role.tokens
            role = replace(role, tokens=tokens, past=past, additive=readers.is_additive)
        return role

    def _kind(self, role: Role, port: Port) -> str:
        """Decide the kind of an input that no output feeds."""
        readers, axes = self._readers[port.name], self.axes
        dims = self._sizes.of(port.name) or ()
        if port.name in axes.masks or readers.is_named_a_mask:
            return MASK
        has_tokens = axes.tokens_axis(dims) is not None
        is_a_number = all(k == role.batch or size == 1 for k, size in enumerate(dims))
        may_count = is_a_number and len(dims) < 2 and not port.is_a_weight
        presents = {each.output for each in self._carried.values()}
        if may_count and (count := readers.count(presents)):
            return count
        has_tokens |= axes.static_tokens_axis(port.name, last=True) is not None
        if readers.are_positions and dims and (has_tokens or not axes.has_tokens):
            return POSITIONS
        if readers.as_a_mask and not readers.is_float:
            return MASK
        if has_tokens and not port.is_a_weight:
            return TOKENS
        steers = (readers.is_integer or readers.is_bool) and not readers.limit
        if steers and (axes.has_tokens or (readers.is_bool and is_a_number)):
            return SETTING
        return FIXED if axes.has_tokens else DATA

    def _with_shape(self, role: Role) -> Role:
        """Fill in the sizes that the graph demands, and give one name to axes that are joined."""
        if role.shape is None or role.kind in COUNTS:
            return role
        shape = list(role.shape)
        for axis, size in enumerate(self._sizes.of(role.name) or ()):
            grows = axis == role.past and role.kind in CACHES and role.kind != FIXED_LENGTH_CACHE
            if size and self._sizes.is_free(size) and not grows:
                is_open = axis in (role.batch, role.tokens) or (
                    axis == role.past and not self._has_fixed_lengths
                )
                demanded = None if is_open else self.axes.demanded(size)
                shape[axis] = demanded or self.axes.label(size)
        return replace(role, shape=shape)

    @property
    def _has_fixed_lengths(self) -> bool:
        return any(each.kind in (FIXED_LENGTH_CACHE, STATE) for each in self._carried.values())

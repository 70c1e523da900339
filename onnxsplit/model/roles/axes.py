"""Finding which axes carry the batch, the new tokens and the past.

An axis is known here by its size in `Sizes`, where each free axis has a prime. Axes that are always
equal are *joined* into one group. One group is then chosen as the tokens and one as the batch, and
an input that has no axis in such a group may have its likeliest axis joined to it.
"""

from collections.abc import Iterable, Mapping, Sequence

from ...inputs.roles import (
    APPENDED_CACHE,
    CACHES,
    CARRIED,
    FIXED_LENGTH_CACHE,
    MASK,
    POSITIONS,
    TOKENS,
    Corrections,
)
from ...ort.values import Port
from ..graph.flow import Flow, port_of
from ..graph.types import axis_names
from . import names
from .carried import Carried
from .readers import Readers
from .sizes import Dims, Sizes


class Axes:
    """The free axes of a model, sorted into those of the batch, of the tokens and of the masks.

    Axes that the graph needs to be equal are joined first, and then axes that have one name.
    """

    def __init__(
        self,
        flow: Flow,
        sizes: Sizes,
        fed: Sequence[Port],
        readers: Mapping[str, Readers],
        carried: Mapping[str, Carried],
        corrections: Corrections,
    ) -> None:
        self._flow, self._sizes, self._readers = flow, sizes, readers
        self._carried, self._corrections = carried, corrections
        self._fed = {port.name: self._dims(port.name) for port in fed}
        self._pasts = {
            self._dims(name)[each.past]: each.kind
            for name, each in carried.items()
            if each.kind in CACHES and each.past is not None and self._dims(name)
        }
        self._states = [name for name, each in carried.items() if each.kind in CARRIED]
        self._added = added = [each.new for each in carried.values() if each.new]
        self._totals = {past + new for past in self._pasts if past for new in added}
        self._totals |= {p for p, kind in self._pasts.items() if p and kind == FIXED_LENGTH_CACHE}
        self.masks = {
            name: axis for name in self._fed if (axis := self._mask_axis(name)) is not None
        }
        """The masks that cover the past, each with its axis for the past."""
        self.is_traced = bool(carried) or not self._share_one_name()
        """Whether sizes are followed through the graph, because the names do not suffice."""
        self._join_axes()
        self._static_new = next((new for new in added if not sizes.is_free(new)), None)
        self._tokens = self._find_tokens()
        self._claim_axes_by_kind()
        self._batch = self._find_batch()
        self._claim_rows()

    @property
    def has_tokens(self) -> bool:
        return bool(self._tokens or self._static_new)

    def batch_axis(self, dims: Dims) -> int | None:
        axes = (k for k, size in enumerate(dims) if self._sizes.are_one(size, self._batch))
        return next(axes, None)

    def tokens_axis(self, dims: Dims) -> int | None:
        axes = [k for k, size in enumerate(dims) if self._sizes.are_one(size, self._tokens)]
        return axes[0] if axes else None

    def static_tokens_axis(self, name: str, last: bool) -> int | None:
        """Return an input's axis for the tokens, in a model that fixes their number.

        No such axis is ever cut, so any of the right size will do: the first, or the `last`.
        """
        dims = self._dims(name)
        skipped = self.masks.get(name), 0 if len(dims) > 1 else None
        axes = [k for k, size in enumerate(dims) if size == self._static_new and k not in skipped]
        return axes[-1 if last else 0] if axes and not self._tokens else None

    def may_grow(self, dims: Dims) -> bool:
        """Tell whether a value may have more elements when there are more tokens."""
        lengths = (size for size in dims if not self._sizes.are_one(size, self._batch))
        return not dims or any(size is None or self._is_derived(size) for size in lengths)

    def rows_with_heads(self, dims: Dims) -> tuple[int, int] | None:
        """Return an axis that must be a multiple of the batch, and the multiple, or None."""
        for axis, size in enumerate(dims):
            for met in self._sizes.met_by(size) if self._batch and self._carried else ():
                for batch in self._sizes.joined_with(self._batch or 0):
                    if met > batch and not met % batch and not self._is_derived(met // batch):
                        return axis, met // batch
        return None

    def demanded(self, size: int | None) -> int | None:
        """Return the number that the graph needs a free axis to be, if there is just one."""
        for among in ([size], self._sizes.joined_with(size or 0)):
            met = {other for each in among for other in self._sizes.met_by(each)}
            if len(numbers := {n for n in met if not self._is_derived(n)}) == 1:
                return numbers.pop()
        return None

    def label(self, size: int) -> str | None:
        """Return one name for a free axis and all that are joined to it.

        The name is made up if none of them has one, and is None for an unnamed axis on its own.
        """
        joined = self._sizes.joined_with(size)
        named = (str(dim) for each in joined if (dim := self._sizes.dim_of[each]))
        return next(named, f"axis {joined[0]}" if len(joined) > 1 else None)

    def declared_batch_axis(self, output: Port) -> int | None:
        """Return the axis that an output declares with the batch's name, if there is one."""
        dim = self._sizes.dim_of.get(self._batch or 0)
        return output.shape.index(dim) if dim and output.shape and dim in output.shape else None

    def _dims(self, name: str) -> Dims:
        return self._sizes.of(name) or ()

    def _free(self, name: str) -> list[int]:
        return [size for size in self._dims(name) if size and self._sizes.is_free(size)]

    def _given(self, axis: str) -> list[int]:
        """Return the free sizes of the axes that the caller gave as `axis`, such as "batch"."""
        places = ((self._dims(name), each.get(axis)) for name, each in self._corrections.items())
        sizes = (dims[k] for dims, k in places if k is not None and k < len(dims))
        return [size for size in sizes if size and self._sizes.is_free(size)]

    def _is_derived(self, size: int) -> bool:
        """Tell whether a size is a multiple of a free size, or the sum of two free sizes."""
        free = self._sizes.dim_of
        return any(not size % each or size - each in free for each in free)

    def _share_one_name(self) -> bool:
        """Tell whether the names leave no doubt about the batch, so that no size need be traced."""
        shapes = [[self._sizes.dim_of[size] for size in self._free(name)] for name in self._fed]
        first, *others = [shape for shape in shapes if shape] or [[None]]
        dim = next(filter(names.is_a_batch, first), first[0])
        return all(dim in axis_names(self._flow) and dim in shape for shape in others)

    def _mask_axis(self, name: str) -> int | None:
        """Return the axis on which an input covers the past and the new tokens, or None.

        The caller's correction comes first, then the sizes that the input meets, then the operator
        that reads it, and last the names.
        """
        given, dims, readers = self._corrections.get(name, {}), self._fed[name], self._readers[name]
        if "past" in given or given.get("kind", MASK) != MASK or not dims:
            return given.get("past")
        if not self._states or (readers.limit and not given):
            return None
        for axis, size in enumerate(dims):
            if self._sizes.met_by(size) & self._totals and size not in self._added:
                return axis
        last, use = len(dims) - 1, readers.as_a_mask
        if use and use.node.op_type == "Softmax":
            scores = self._dims(use.node.input[0])
            if scores and scores[-1] in self._totals:
                return last
        elif use and self._pasts and self._reads_a_cache(use.node.input):
            return last
        if not (given or use or readers.is_named_a_mask) or names.is_an_encoders(name):
            return self._named_like_a_present(dims)
        if not self._sizes.is_free(dims[last]):
            carried = {size for name in self._carried for size in self._dims(name) if size}
            widths = self._totals or carried
            return last if given or dims[last] in widths else None
        dim = self._sizes.dim_of[dims[last] or 0]
        others = (size for other in self._fed if other != name for size in self._free(other))
        is_anothers = any(
            size in self._sizes.met_by(dims[last]) or (dim and self._sizes.dim_of[size] == dim)
            for size in others
        )
        return last if given or names.includes_the_past(dim) or not is_anothers else None

    def _reads_a_cache(self, operands: Iterable[str]) -> bool:
        """Tell whether any operand has the length of a cache's past on axis 2 or 3."""
        return any(size in self._pasts for name in operands for size in self._dims(name)[2:4])

    def _named_like_a_present(self, dims: Dims) -> int | None:
        """Return the last axis, if it has the name of the total length in a cache's output."""
        for each in self._carried.values():
            shape = port_of(self._flow.declared_outputs[each.output]).shape
            grows = each.kind in CACHES and each.kind != APPENDED_CACHE
            if grows and each.past is not None and shape and each.past < len(shape):
                dim = self._sizes.dim_of.get(dims[-1] or 0)
                if names.includes_the_past(dim) and dim == shape[each.past]:
                    return len(dims) - 1
        return None

    def _join_axes(self) -> None:
        """Join the free axes that the graph needs to be equal, and then those with one name.

        The past of a growing cache is left out, as are the masks' widths if there is such a cache.
        Two axes of one name are not joined if some value has both.
        """
        sizes, known_names = self._sizes, axis_names(self._flow)
        growing = {size for size, kind in self._pasts.items() if kind != FIXED_LENGTH_CACHE}
        widths = {self._fed[name][k] for name, k in self.masks.items() if k < len(self._fed[name])}
        apart = growing | (widths if growing else set())
        free = [size for size in sizes.dim_of if size not in apart]
        for size in free if self.is_traced else ():
            for other in sizes.met_by(size).intersection(free):
                sizes.join(size, other)
        first_named: dict[object, int] = {}
        for size in free:
            if (dim := sizes.dim_of[size]) in known_names:
                first = first_named.setdefault(dim, size)
                if not sizes.are_one(first, size) and not self._are_apart(first, size):
                    sizes.join(first, size)

    def _are_apart(self, first: int, second: int) -> bool:
        return self.is_traced and self._sizes.are_apart(first, second)

    def _find_tokens(self) -> int | None:
        """Return the free size of the new tokens, if the model has caches or states.

        It is the size that the caller gave, or else what is added to the caches, or else the ids'
        last axis, or else an axis that is named for time.
        """
        if not self._states:
            return None
        fed = {size for name in self._fed for size in self._free(name)}
        found = [*self._given("tokens"), *(size for size in self._added if size in fed)]
        own = [n for n in self._fed if n not in self.masks and not names.is_an_encoders(n)]
        ids = (self._fed[n] for n in own if self._readers[n].limit and len(self._fed[n]) > 1)
        found += [dims[-1] for dims in ids if dims[-1] in fed and dims[-1]]
        for name in own:
            found += [s for s in self._free(name) if names.is_along_time(self._sizes.dim_of[s])]
        for other in self._given("tokens"):
            self._sizes.join(found[0], other)
        return found[0] if found else None

    def _claim_axes_by_kind(self) -> None:
        """Join to the tokens an axis of each mask or positions input that has none for them yet.

        Positions have their tokens last. A mask has them just before its axis for the past. An
        input that the caller gave as tokens is treated as positions are.
        """
        for name, dims in self._fed.items() if self._tokens else ():
            given = self._corrections.get(name, {})
            free = [size for size in self._free(name) if not names.is_a_batch(self._name(size))]
            if "tokens" in given or self.tokens_axis(dims) is not None or not free:
                continue
            if name in self.masks:
                rows = dims[self.masks[name] - 1] if 1 < self.masks[name] < len(dims) else None
                found = rows if rows in free else None
            elif given.get("kind") in (TOKENS, POSITIONS):
                found = free[-1]
            else:
                is_long = len(dims) > 1 or names.is_along_time(self._name(free[-1]))
                found = free[-1] if self._readers[name].are_positions and is_long else None
            if found and self._tokens and (given or not self._are_apart(found, self._tokens)):
                self._sizes.join(self._tokens, found)

    def _name(self, size: int) -> str | int | None:
        return self._sizes.dim_of[size]

    def _open(self, name: str) -> list[int]:
        """Return an input's free sizes that are neither the past's nor the tokens'."""
        width = self._dims(name)[self.masks[name] :][:1] if name in self.masks else ()
        free = (size for size in self._free(name) if size not in self._pasts and size not in width)
        return [size for size in free if not self._sizes.are_one(size, self._tokens)]

    def _find_batch(self) -> int | None:
        """Return the free size of the batch.

        It is the size that the caller gave, or else one that the caches or states share with other
        inputs, or else one that is named as a batch. Failing those, an input's first axis is taken.
        """
        fed = [size for name in self._fed for size in self._open(name)]
        held = [size for name in self._states for size in self._open(name)]
        inputs = (*self._fed, *self._carried)
        attested = [
            *self._given("batch"),
            *(size for size in fed if any(self._sizes.are_one(size, other) for other in held)),
            *(size for size in (*fed, *held) if names.is_a_batch(self._name(size))),
        ]
        first = [s for name in inputs for s in self._open(name) if s == self._dims(name)[0]]
        for size in self._given("batch"):
            self._sizes.join(attested[0], size)
        return next(iter(attested + first), None)

    def _claim_rows(self) -> None:
        """Join to the batch the likeliest axis of each input that has none for it yet.

        An axis is not joined if some value has both it and the batch.
        """
        for name in (*self._fed, *self._carried):
            dims, free = self._dims(name), self._open(name)
            if not self._batch or self.batch_axis(dims) is not None or self.rows_with_heads(dims):
                continue
            rows = [s for s in free if names.may_count_rows(dims.index(s), self._name(s))]
            if name in self._states or self.tokens_axis(dims) is not None:
                rows += [s for s in free if not names.is_along_time(self._name(s))]
            rows = [s for s in rows if not (self._carried and self.demanded(s))]
            if rows and not self._are_apart(self._batch, rows[0]):
                self._sizes.join(self._batch, rows[0])

"""Working out roles and proofs from a folder's parts, where its manifest lacks them."""

from functools import partial
from pathlib import Path

from ..folder.manifest import Manifest, part_source
from ..graph.flow import Flow
from ..graph.inference import Inference
from ..graph.known import opsets_of
from ..independence.prove import Prover
from ..inputs.corrections import Corrections, given_in
from ..inputs.roles import Roles
from ..model.model import Model
from ..model.read import read_stored
from ..probe.ort_types import ort_types
from ..progress import note
from ..roles.find import find_roles
from .merge_edited import join_edited


def roles_from_parts(folder: Path, manifest: Manifest, corrections: Corrections) -> Roles:
    """Find the roles anew, with the `corrections` besides those that the manifest records."""
    note("the roles are worked out anew, from the parts")
    model = graph_of_parts(folder, manifest)
    inference = Inference(model, partial(ort_types, ()))
    return find_roles(Flow(model), inference, {**given_in(manifest.roles), **corrections})


def prover_of_parts(folder: Path, manifest: Manifest, roles: Roles) -> Prover:
    model = graph_of_parts(folder, manifest)
    return Prover(Flow(model), Inference(model, partial(ort_types, ())), roles)


def graph_of_parts(folder: Path, manifest: Manifest) -> Model:
    """Join the parts into one graph, to be analysed. It need not be fit to save or to run.

    The join is that for edited parts, since a folder with no checksums may hide edits.
    """
    parts = [read_stored(part_source(folder, entry)) for entry in manifest.parts]
    imports = [opset for part in parts for opset in part.header.opset_import]
    return join_edited(manifest, parts, opsets_of(sorted(imports, key=lambda o: o.version)))

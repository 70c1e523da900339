"""Where a path really leads, also in a Hugging Face cache, whose files are links to blobs."""

import os
from pathlib import Path

_SNAPSHOT = "*s--*/snapshots/*"  # as in models--OWNER--NAME, or datasets--...
_MARKS_SHARED_BLOBS = ".huggingface-shared-blobs"


def real_path(path: Path) -> Path:
    """Resolve a path's links. Unlike `Path.resolve`, this does not raise if they form a loop."""
    return Path(os.path.realpath(path))


def snapshot_of(folder: Path) -> Path | None:
    """Return the snapshot that a folder, given by its real path, is or is in."""
    places = (place for place in (folder, *folder.parents) if place.match(_SNAPSHOT))
    return next((place for place in places if (place.parent.parent / "blobs").is_dir()), None)


def blob_stores(folder: Path) -> list[Path]:
    """Return where the links in a folder may lead: to its repository's blobs, or the cache's."""
    if not (snapshot := snapshot_of(folder)):
        return []
    repository = snapshot.parent.parent
    shared = repository.parent / "blobs"
    return [repository / "blobs", *([shared] if (shared / _MARKS_SHARED_BLOBS).is_file() else [])]

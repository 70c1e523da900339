"""Making an output appear whole or not at all, and replacing only what onnxsplit wrote.

New files are written into `new` in a hidden, locked *work folder* on the same file system, and then
renamed into place. The files that they replace go to `old`. Where that takes several renames, a
*journal* lists them first, so that they can be undone after a failure, or by the next process if
this one is killed. A single file is just written under a hidden name and renamed.
"""

import ctypes
import json
import os
import re
import shutil
import sys
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TextIO

from ..arguments import option
from ..errors import InputError
from ..progress import PUBLISHED, count
from ..units import format_size
from .manifest import NAME, open_folder
from .paths import real_path

_AT_CWD, _RENAME_EXCHANGE = -100, 2
_IN_A_SPLIT = re.compile(r"part-\d+\.onnx(\.data)?|manifest\.json", re.IGNORECASE)


class Destination:
    """A folder that is about to be written. Making a Destination changes nothing on disk."""

    def __init__(
        self, folder: Path, named_by: str, force: bool, protected: Iterable[Path] = ()
    ) -> None:
        """Raise InputError if the folder cannot take the output.

        `named_by` is the argument that gave the folder, for messages. `force` allows an earlier
        output to be replaced, unless it includes a `protected` file, which is being read.
        """
        self.shown, self.folder = repr(str(folder)), real_path(folder)
        self._option, self._force = option(named_by), force
        self._protected = set(map(real_path, protected))
        if blocker := file_in_the_way(self.folder):
            shown = self.shown if blocker == self.folder else repr(str(blocker))
            raise InputError(f"{shown} is not a folder. Name one with {self._option}.")
        # The work folder must be on the same file system, for renames to be atomic.
        beside = not self.folder.exists() or (
            os.access(self.folder.parent, os.W_OK) and not os.path.ismount(self.folder)
        )
        home = self.folder.parent if beside else self.folder
        self._work = home / _work_name(self.folder)
        if not (self._work / "journal").exists():
            self._replaceable()

    @contextmanager
    def staged(self, names: Collection[str], size: int) -> Iterator[Path]:
        """Yield an empty folder to write the files `names` in, and publish them at the end.

        They replace any earlier output. `size` is the disk space that they need.
        """
        with _work_folder(self._work, self.shown) as work:
            self._arriving(names, self._leaving())  # refuses a file in the way, before the work
            _check_space(work, size, self.shown, self._option)
            yield work / "new"
            self._commit(work, names)
            count(PUBLISHED)

    def _replaceable(self) -> list[str]:
        """Return the files of the earlier output. Raise InputError if they may not be replaced."""
        if not os.path.lexists(self.folder / NAME):
            return []
        if not self._force:
            raise InputError(
                f"{self.shown} already holds a {NAME}. Pass {option('force', True)} to "
                f"replace an earlier output, or choose another folder with {self._option}."
            )
        try:
            owned = open_folder(self.folder)[1].files
        except InputError as error:
            raise InputError(
                f"cannot tell which files in {self.shown} onnxsplit wrote, so none is replaced. "
                f"Remove the folder, or choose another with {self._option}. ({error})"
            ) from error
        for name in owned:
            if real_path(self.folder / name) in self._protected:
                raise InputError(
                    f"{name!r} in {self.shown} is being read, and would be replaced. "
                    f"Choose another folder with {self._option}."
                )
        return [name for name in owned if os.path.isfile(self.folder / name)]

    def _leaving(self) -> list[Path]:
        """Return the earlier output's paths to move out. A subfolder of only those moves whole."""
        owned = self._replaceable()
        ours = {self.folder / prefix for name in owned for prefix in _prefixes(name)}

        def is_all_ours(path: Path) -> bool:
            return ours.issuperset((self.folder / path).rglob("*"))

        return list(dict.fromkeys(next(filter(is_all_ours, _prefixes(name))) for name in owned))

    def _arriving(self, names: Collection[str], leaving: Collection[Path]) -> list[Path]:
        """Return the new paths to move in. A subfolder that will not be there moves whole.

        Raise InputError if a file that is not leaving is in the way.
        """
        arriving = []
        for name in names:
            prefixes = _prefixes(name)
            free = [p for p in prefixes if p in leaving or not os.path.lexists(self.folder / p)]
            if not free:
                raise InputError(
                    f"{self.shown} holds a {name!r} that no {NAME} lists, so it is not replaced. "
                    f"Move it away, or choose another folder with {self._option}."
                )
            arriving.append(free[0])
        return list(dict.fromkeys(arriving))

    def _commit(self, work: Path, names: Collection[str]) -> None:
        """Move the new files into the folder, by one rename or exchange if that is possible."""
        folder, new = self.folder, work / "new"
        if not folder.exists():
            new.rename(folder)
            return
        leaving = self._leaving()
        only_ours = all(path.relative_to(folder) in leaving for path in folder.iterdir())
        if only_ours and not Path.cwd().is_relative_to(folder):
            shutil.copymode(folder, new)
            if _exchange(new, folder):
                return
        # The manifest leaves first and arrives last, so no reader ever sees a mixture.
        moves = [(folder / path, work / "old" / path) for path in reversed(leaving)]
        moves += [(new / path, folder / path) for path in self._arriving(names, leaving)]
        _move_all(work, moves)


def file_in_the_way(folder: Path) -> Path | None:
    """Return what keeps a folder from being made, at its absolute path or above, if anything."""
    existing = next(filter(os.path.lexists, [folder, *folder.parents]), None)
    return None if existing is None or existing.is_dir() else existing


def is_a_name_of_ours(name: str) -> bool:
    """Tell whether a split may use a file name for a part, a part's data or the manifest."""
    return bool(_IN_A_SPLIT.fullmatch(name))


def _prefixes(name: str) -> list[Path]:
    """Return `a`, `a/b` and `a/b/c` for `a/b/c`."""
    return [*reversed(Path(name).parents[:-1]), Path(name)]


@contextmanager
def staged_files(
    folder: Path, names: Sequence[str], size: int, named_by: str, stale: Sequence[str] = ()
) -> Iterator[Path]:
    """Yield an empty folder for the files `names`, which take their places in `folder` at the end.

    The first of them leaves first and arrives last, and the `stale` files only leave. `named_by` is
    the argument that gave the place.
    """
    home, shown = folder.absolute(), repr(str(folder / names[0]))
    with _work_folder(home / _work_name(Path(names[0].replace("/", "-"))), shown) as work:
        _check_space(work, size, shown, option(named_by))
        yield work / "new"
        moves = [(home / name, work / "old" / name) for name in (*names, *stale)]
        moves = [(old, away) for old, away in moves if os.path.lexists(old)]
        _move_all(work, moves + [(work / "new" / name, home / name) for name in reversed(names)])
        count(PUBLISHED)


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a new file, which at the end replaces `path`, or the file that `path` links to."""
    target = real_path(path)
    new = target.with_name(f"{_work_name(target)}-{uuid.uuid4().hex[:8]}")
    try:
        with new.open("xb") as file:
            yield file
        if target.exists():
            shutil.copymode(target, new)
        new.replace(target)
        count(PUBLISHED)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        new.unlink(missing_ok=True)


def check_writable(path: Path, parts_folder: Path | None = None) -> None:
    """Raise InputError if a file cannot be written, or if a split to `parts_folder` needs it.

    This is for calling before the work, so that a failure comes early.
    """
    target, shown = real_path(path), repr(str(path))
    if parts_folder:
        folder = real_path(parts_folder)
        if folder.is_relative_to(target) or (
            target.parent == folder and is_a_name_of_ours(target.name)
        ):
            raise InputError(f"{shown} is where the parts go. Name another file.")
    if target.is_dir() or not target.parent.is_dir():
        fault = "it is a folder" if target.is_dir() else "its folder does not exist"
        raise InputError(f"cannot write {shown}: {fault}. Name another file.")
    if target.is_symlink() or not os.access(target.parent, os.W_OK):
        fault = "its links form a loop" if target.is_symlink() else "its folder is read-only"
        raise InputError(f"cannot write {shown}: {fault}. Name another file.")


def check_result_file(
    path: Path | None,
    is_ours: Callable[[Path], object],
    force: bool,
    protected: Callable[[], Iterable[Path | None]],
    parts_folder: Path | None = None,
) -> None:
    """Raise InputError unless a report or a file of outputs may be written at `path`.

    A file that is there must show that we wrote it, unless the caller uses `force`. A `protected`
    one is never replaced.
    """
    if path is None:
        return
    check_writable(path, parts_folder)
    target = real_path(path)
    is_special = target.exists() and not target.is_file()
    if is_special or target in (real_path(source) for source in protected() if source):
        raise InputError(f"writing {str(path)!r} would destroy it. Name another file.")
    if target.exists() and not (force or is_ours(target)):
        raise not_ours(path)


def not_ours(path: Path) -> InputError:
    return InputError(
        f"writing {str(path)!r} would destroy it, and it does not show that onnxsplit wrote it. "
        f"Name another place, or pass {option('force', True)} to replace it."
    )


def _work_name(output: Path) -> str:
    return f".{output.name[:50]}.onnxsplit-work"


def _move_all(work: Path, moves: Sequence[tuple[Path, Path]]) -> None:
    """Rename several files, with a journal by which the moves are undone if they are cut short."""
    (work / "pending").write_text(json.dumps([list(map(str, move)) for move in moves]))
    (work / "pending").rename(work / "journal")
    for source, target in moves:
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)
    (work / "journal").unlink()


@contextmanager
def _work_folder(work: Path, shown: str) -> Iterator[Path]:
    """Create and lock a work folder, and remove it at the end.

    Any unfinished moves that a killed process left in it are undone first.
    """
    created = [folder for folder in work.parents if not folder.exists()]
    work.mkdir(0o700, parents=True, exist_ok=True)  # a copy is private until it has its mode
    with (work / "lock").open("w") as lock:
        try:
            _lock(lock)
        except (BlockingIOError, PermissionError) as error:
            raise InputError(f"another onnxsplit is writing {shown}. Wait for it.") from error
        except OSError:  # this file system has no locks, so the folder cannot be shared
            with suppress(OSError):
                lock.close()
                (work / "lock").unlink()
                work.rmdir()
            work = work.with_name(f"{work.name}-{uuid.uuid4().hex[:8]}")
            work.mkdir(0o700)
        _clear(work)
        try:
            (work / "new").mkdir()
            yield work
        finally:
            _clear(work)
            lock.close()
            shutil.rmtree(work, ignore_errors=True)
            with suppress(OSError):  # they are empty only if nothing was published
                for folder in created:
                    folder.rmdir()


def _lock(file: TextIO) -> None:
    """Lock a file until it is closed, without waiting."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _check_space(folder: Path, size: int, shown: str, named_by: str) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"{shown} needs {format_size(size)}, and its disk has {format_size(free)} free. "
            f"Make room, or choose another place with {named_by}."
        )


def _clear(work: Path) -> None:
    """Undo the moves of an unfinished commit, then empty the work folder."""
    if (work / "journal").exists():
        for source, target in reversed(json.loads((work / "journal").read_bytes())):
            if not os.path.lexists(source) and os.path.lexists(target):
                os.rename(target, source)
        (work / "journal").unlink()
    for name in ("new", "old"):
        shutil.rmtree(work / name, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders atomically if the system can, and tell whether it did."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(swap and not swap(_AT_CWD, bytes(first), _AT_CWD, bytes(second), _RENAME_EXCHANGE))

"""Atomic writes of one file or of a set of files: output gets its final name only when it is complete."""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO


def _make_temporary_path(directory: Path) -> Path:
    if not directory.is_dir():
        raise FileNotFoundError(f"cannot write in {directory}: no such directory")
    return directory / f".nuqcodec-{os.urandom(6).hex()}.partial"


def _inherit_mode(final_path: Path, temporary_path: Path) -> None:
    """Copy the permission bits of the file that will be replaced, if there is one."""
    if final_path.exists():
        if not final_path.is_file():
            raise ValueError(f"cannot write {final_path}: it exists and is not a regular file")
        shutil.copymode(final_path, temporary_path)


@contextlib.contextmanager
def open_for_atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that is synced to disk and renamed to `path` if the `with` block succeeds.

    Args:
        path: The final path. An existing file's permission bits are kept. A symbolic link is replaced, not followed.

    Yields:
        The temporary file, open for binary writing. It is deleted if the block raises.

    Raises:
        ValueError: `path` exists and is not a regular file.
        OSError: The file cannot be written. The error names `path`, not the temporary file.
    """
    temporary_path = _make_temporary_path(path.parent)
    try:
        with temporary_path.open("xb") as file:
            _inherit_mode(path, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, os.fspath(temporary_path)):
            error.filename = os.fspath(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def _move_files(names: Sequence[str], source: Path, target: Path) -> None:
    """Move the named files from directory `source` to `target`, in order, skipping those that do not exist."""
    for name in names:
        if os.path.lexists(source / name):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).rename(target / name)


def _swap_files(staging: Path, directory: Path, commit_name: str, obsolete_names: Collection[str]) -> None:
    """Move all old files out of `directory`, then all new ones in, so that it never mixes old and new files.

    `commit_name` is moved out first and in last. An exception, such as a signal handler's, restores the old files.
    """
    staged_names = [path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file()]
    names = sorted({*staged_names, *obsolete_names}, key=lambda name: (name == commit_name, name))
    for name in staged_names:
        _inherit_mode(directory / name, staging / name)
    if names == [commit_name]:
        (staging / commit_name).replace(directory / commit_name)
        return
    backup = _make_temporary_path(directory).with_suffix(".previous")
    try:
        _move_files(names[::-1], directory, backup)
        _move_files(names, staging, directory)
    except BaseException:
        installed_names = {name for name in staged_names if not (staging / name).exists()}
        _move_files([name for name in names[::-1] if name in installed_names], directory, staging)
        _move_files(names, backup, directory)
        shutil.rmtree(backup, ignore_errors=True)
        raise
    shutil.rmtree(backup, ignore_errors=True)


@contextlib.contextmanager
def stage_files(directory: Path, commit_name: str, obsolete_names: Collection[str] = ()) -> Iterator[Path]:
    """Create a staging directory, whose files move into `directory` if the `with` block succeeds.

    Args:
        directory: The output directory. It need not exist, but its parent must.
        commit_name: The file without which the others cannot be loaded. It is absent from `directory` for as long as
            the set of files is incomplete, even if the process is killed.
        obsolete_names: Files to remove from `directory` in the same step.

    Yields:
        The empty staging directory. It is deleted on exit.

    Raises:
        ValueError: A path to be replaced is not a regular file.
        OSError: The staging directory cannot be created, or a file cannot be moved.
    """
    directory_exists = directory.is_dir()
    staging = _make_temporary_path(directory if directory_exists else directory.parent)
    try:
        staging.mkdir()
        yield staging
        if directory_exists:
            _swap_files(staging, directory, commit_name, obsolete_names)
        else:
            staging.rename(directory)
    finally:
        shutil.rmtree(staging, ignore_errors=True)

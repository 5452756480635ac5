"""Decides where anything may be written, and puts files there such that they are whole at every moment."""

from __future__ import annotations

import os
import re
import secrets
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO, NamedTuple

from onnxlower.frontend import data_locations, text_format
from onnxlower.ir import MODEL, InputError, SourceFile, current_command, reads_of

# No one keeps weights under these, so such a file is replaced without a look at its neighbours.
_OWN_SUFFIXES = (".onnx", ".html", ".htm", ".toml", ".npz", ".probes")
_HELD: ContextVar[tuple[Path, ...]] = ContextVar("locked folders", default=())


@contextmanager
def _reported(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def claim(path: Path | None, replaces_model: bool = False) -> None:
    """For a command to fail before its work rather than after it. It has to have opened what it reads."""
    command = current_command()
    if path is None or command is None:
        return
    with _reported(path):
        if (place := _place(path)) in command.outputs:
            raise InputError(f"cannot write {path}: two outputs cannot share a file")
        command.outputs[place] = replaces_model
        require_writable(path, replaces_model)


def _place(path: Path) -> Path:
    """Of the name itself, even if that is a link."""
    return Path(os.path.realpath(path.parent), path.name)


def require_writable(path: Path, is_model: bool = False) -> None:
    if why := _objection(path, is_model):
        raise InputError(f"cannot write {path}: {why}")


def require_ours(path: Path, is_ours: bool) -> None:
    """For a name that the user did not type."""
    if os.path.lexists(path) and not is_ours:
        raise InputError(f"cannot write {path}: a file that onnxlower did not write is in the way; move it")


def _objection(path: Path, is_model: bool) -> str | None:
    if "\0" in str(path):
        return "that is not a file's name"
    with _reported(path):
        if not path.parent.is_dir():
            return f"there is no folder {path.parent}"
        if not path.exists():
            return None
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            return "it is a folder" if stat.S_ISDIR(status.st_mode) else "it is not a regular file"
        if not path.is_symlink() and not (status.st_mode & 0o222 and os.access(path, os.W_OK)):
            return "it is read-only"
        command = current_command()
        in_place = is_model and (command is None or command.outputs.get(_place(path), False))
        if read := next((each for each in reads_of(status) if not (in_place and each.what == MODEL)), None):
            return f"that would overwrite {read.what}"
        unusual = path.suffix.lower() not in _OWN_SUFFIXES and not text_format(path)
        return next((f"it holds the weights of {each}" for each in _readers(path)), None) if unusual else None


def _readers(data: Path, but: Path | None = None) -> Iterator[Path]:
    """The models that refer to a data file, under whatever name. A model's data is in its folder, or below."""
    folder = _place(data).parent
    for each in dict.fromkeys([folder, folder.parent]):
        with suppress(OSError), os.scandir(each) as entries:
            models = [Path(entry) for entry in entries if entry.is_file() and _starts_like_a_model(entry)]
            for model in (model for model in models if not but or model != _place(but)):
                if any(_is_same(each / name.replace("\\", "/"), data) for name in data_locations(model)):
                    yield model


def _starts_like_a_model(entry: os.DirEntry[str]) -> bool:
    """Every writer puts the IR version first."""
    with suppress(OSError), open(entry, "rb") as file:
        return file.read(1) == b"\x08" and not entry.name.endswith(".partial")
    return False


def _is_same(one: Path, other: Path) -> bool:
    with suppress(OSError, ValueError):
        return one.samefile(other)
    return False


@contextmanager
def _partial(path: Path) -> Iterator[Path]:
    """A name beside the path, under which nothing is left."""
    partial = path.with_name(f".{os.getpid()}-{secrets.token_hex(6)}.partial")
    try:
        yield partial
    finally:
        if os.path.lexists(partial):
            partial.unlink()


def _put(partial: Path, path: Path) -> None:
    """A link is replaced, never written through: what it leads to may be shared, as a cache's blobs are."""
    if path.is_file() and not path.is_symlink():
        partial.chmod(stat.S_IMODE(path.stat().st_mode))
    _let_go(path)
    partial.replace(path)


def _let_go(path: Path) -> None:
    """Windows neither replaces nor removes a file that is mapped."""
    if sys.platform == "win32":
        SourceFile.unmap_all(path)


@contextmanager
def atomic_file(path: Path, is_model: bool = False) -> Iterator[BinaryIO]:
    """A file that appears at `path` only once it is complete."""
    require_writable(path, is_model)
    with _reported(path), _partial(path) as partial:
        with partial.open("xb") as file:
            yield file
        _put(partial, path)


class PendingFile(NamedTuple):
    file: Path | None  # the model as it will be, if that is one binary file
    put: Callable[[], None]


@contextmanager
def draft_of(path: Path, write: Callable[[BinaryIO], None]) -> Iterator[PendingFile]:
    """A model that is written at once, but appears at `path` only if it is `put`."""
    require_writable(path, is_model=True)
    with _partial(path) as partial:
        with _reported(path), partial.open("xb") as file:
            write(file)

        def put() -> None:
            with _reported(path):
                _put(partial, path)

        yield PendingFile(partial, put)


def write_with_data(
    path: Path,
    write_data: Callable[[BinaryIO], None],
    head_for: Callable[[str], bytes],
    usual: Path | None = None,
    own_data: Callable[[Path], list[Path]] | None = None,
) -> None:
    """Write a model or a plan, and its data file. `head_for` gives the former for a name of the latter.

    Two files cannot be renamed at once. So the data first gets a new name, and the head is replaced to point there.
    Only then may the old data go. If nothing else reads it, the new data takes its place in the same way.
    A file of someone else's under the `usual` name stays, and the data keeps the new one.
    """
    is_model, own_data, usual = (
        own_data is None,
        own_data or _own_data,
        usual or path.with_name(f"{path.name}.data"),
    )
    fresh = usual.with_suffix(f".{secrets.token_hex(4)}{usual.suffix}")

    def put_head(data: Path) -> None:
        with atomic_file(path, is_model) as file:
            file.write(head_for(data.name))

    require_writable(path, is_model)
    with _reported(path), _partial(path) as partial:
        with partial.open("xb") as file:
            write_data(file)
        with alone_in(path.parent):
            old = own_data(path)
            first = fresh if os.path.lexists(usual) else usual
            try:
                partial.replace(first)
                put_head(first)
            except BaseException:
                if first not in own_data(path):
                    first.unlink(missing_ok=True)
                raise
            unread = [each for each in old if each != first and not any(_readers(each, but=path))]
            for each in unread:
                _let_go(each)
                each.unlink()
            if usual in unread:
                with suppress(OSError, InputError):
                    # Where there are no hard links this fails, and the result is whole as it is.
                    os.link(fresh, usual)
                    put_head(usual)
                    fresh.unlink()


def _own_data(model: Path) -> list[Path]:
    """The plain, writable data files of the model that is there now, if they are named after it."""
    names = data_locations(model) if model.is_file() and not model.is_symlink() else ()
    ours = (
        model.with_name(name)
        for name in names
        if re.fullmatch(rf"{re.escape(model.name)}(\.[0-9a-f]{{8}})?\.data", name)
    )
    return [each for each in ours if each.is_file() and not each.is_symlink() and each.stat().st_mode & 0o222]


@contextmanager
def alone_in(folder: Path) -> Iterator[None]:
    """Waits for other writers of several files that belong together, where the system can lock a folder."""
    if (place := folder.resolve()) in _HELD.get():
        yield
        return
    with ExitStack() as stack:
        stack.callback(_HELD.reset, _HELD.set((*_HELD.get(), place)))
        with suppress(OSError):
            if sys.platform == "win32":
                from filelock import FileLock

                stack.enter_context(FileLock(folder / ".onnxlower.lock"))
            else:
                import fcntl

                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield

"""A copy-on-write view of the whole file system, kept in scratch folders.

The first change in a real folder gives it a *shadow*: a scratch folder with an empty *placeholder*
for each of its entries. From then on that folder is listed and changed in its shadow. A placeholder
leads to its real file until that is opened for writing, when it becomes a copy. So after
`mv a.pt b.pt; echo x > log`, the shadow holds a placeholder `b.pt` that leads to the real `a.pt`,
and an ordinary file `log`. Nothing here opens a real file for writing.

Paths are strings, since every file operation of the command comes through here.
"""

import errno
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from typing import NamedTuple

SHARED_MEMORY = "/dev/shm"
_NOT_FILES = ("/dev/", "/proc/", "/sys/")
_MOST_LINKS = 40


class Entry(NamedTuple):
    """Where a path leads. The entry itself need not exist."""

    folder: str
    name: str
    content: str  # The real file or folder, or the one in scratch.
    is_moved: bool  # Whether the system, given the same path, might arrive elsewhere.


def error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


class Overlay:
    def __init__(self, scratch: str, memory_scratch: str, writable: Sequence[str]) -> None:
        """Shared memory is shadowed in `memory_scratch`. The `writable` folders really change."""
        self._scratch = scratch
        self._memory_scratch = memory_scratch
        self._scratches = (f"{scratch}/", f"{memory_scratch}/")
        self._unprotected = (*self._scratches, *(f"{folder}/" for folder in writable))
        self._shadows: dict[str, str] = {}
        self._shadowed: dict[str, str] = {}  # The same pairs, the other way round.
        self._origins: dict[tuple[int, int], str] = {}  # By a placeholder's device and inode.
        self._real_folders: set[str] = set()  # Seen to be no links.

    def is_protected(self, path: str) -> bool:
        path += "/"
        if path.startswith(self._unprotected):
            return False
        return path.startswith(f"{SHARED_MEMORY}/") or not path.startswith(_NOT_FILES)

    def is_scratch(self, path: str) -> bool:
        return path.startswith(self._scratches)

    # Finding an entry

    def look_up(self, path: str, follow: bool, process: int | str = "self") -> Entry:
        """Walk an absolute path as the kernel would for that process, but through the shadows."""
        pending = _reversed_names(path)
        entry = Entry("/", ".", "/", False)
        links = 0
        while pending:
            name = pending.pop()
            if name == "..":
                entry = self._entry_at(os.path.dirname(entry.content), entry.is_moved)
                continue
            if entry.content == "/proc" and name in ("self", "thread-self") and pending:
                name = str(process)
            entry, target = self._child(entry, name, must_be_folder=bool(pending))
            if target is None or not (pending or follow):
                continue
            links += 1
            if links > _MOST_LINKS:
                raise error(errno.ELOOP)
            if entry.folder.startswith("/proc/"):
                entry = self._opened_as(entry, target, is_last=not pending)
            else:
                pending += _reversed_names(target)
                start = "/" if target.startswith("/") else entry.folder
                entry = self._entry_at(start, entry.is_moved)
        return entry

    def _child(self, parent: Entry, name: str, must_be_folder: bool) -> tuple[Entry, str | None]:
        """An entry of a folder, and its target if it is a link."""
        folder = parent.content
        place = f"{self._view(folder).rstrip('/')}/{name}"
        entry = Entry(folder, name, place, parent.is_moved or folder in self._shadows)
        if place in self._real_folders:
            return entry, None
        try:
            status = os.lstat(place)
        except FileNotFoundError:
            if must_be_folder:
                raise
            return entry, None
        if stat.S_ISLNK(status.st_mode):
            return entry, os.readlink(place)
        if origin := self._origins.get((status.st_dev, status.st_ino)):
            return entry._replace(content=origin), None
        if stat.S_ISDIR(status.st_mode) and self.is_protected(place):
            self._real_folders.add(place)
        return entry._replace(content=self._shadowed.get(place, place)), None

    def _opened_as(self, link: Entry, target: str, is_last: bool) -> Entry:
        """A link in /proc, such as `cwd` or `fd/3`, leads straight to an open file."""
        is_standard_stream = is_last and link.name in ("1", "2")
        if is_standard_stream or not target.startswith("/") or not os.path.lexists(target):
            return link
        return self._entry_at(target, link.is_moved or self.is_scratch(target))

    def _entry_at(self, content: str, is_moved: bool) -> Entry:
        content = self._shadowed.get(content, content)
        folder, name = os.path.split(content)
        return Entry(self._shadowed.get(folder, folder), name or ".", content, is_moved)

    def _view(self, content: str) -> str:
        return self._shadows.get(content, content)

    def apparent_path(self, path: str) -> str:
        """What the command calls something that is in scratch."""
        for shadow, folder in self._shadowed.items():
            if f"{path}/".startswith(f"{shadow}/"):
                return os.path.normpath(f"{folder}/{path[len(shadow) :]}").replace("//", "/")
        return path

    # The path to hand to the system, for each kind of use

    def for_reading(self, entry: Entry) -> str:
        return self._view(entry.content)

    def for_creating(self, entry: Entry) -> str:
        if os.path.lexists(entry.content):
            raise error(errno.EEXIST)
        return self._changeable_place(entry)

    def for_writing(self, entry: Entry, keeps_content: bool) -> str:
        """Of an entry that exists. Devices, pipes and sockets are no files of the user's."""
        is_file = stat.S_ISREG(os.lstat(entry.content).st_mode)
        if not (is_file and self.is_protected(entry.content)):
            return self.for_reading(entry)
        if not os.access(entry.content, os.W_OK):
            raise error(errno.EACCES)
        return self.copied(entry, keeps_content)

    def copied(self, entry: Entry, keeps_content: bool = True) -> str:
        """The path of a file's or a link's own copy, which is made now if there is none."""
        if not self.is_protected(entry.content):
            return entry.content
        place = os.path.join(self.shadow_of(entry.folder), entry.name)
        if os.path.islink(place):
            return place
        identity = _identity(place)
        if self._origins.get(identity) != entry.content:  # It was reached through /proc.
            raise error(errno.ENOENT)
        if keeps_content:
            shutil.copyfile(entry.content, place)
        original = os.stat(entry.content)
        os.chmod(place, stat.S_IMODE(original.st_mode))
        os.utime(place, ns=(original.st_atime_ns, original.st_mtime_ns))
        del self._origins[identity]
        return place

    # Changes that are made here, since placeholders must be accounted for

    def remove(self, entry: Entry, is_folder: bool) -> None:
        os.lstat(entry.content)  # A name that is missing earns its folder no shadow.
        place = self._changeable_place(entry)
        identity = _identity(place)
        if is_folder:
            self._require_empty(entry)
            os.rmdir(place)
        else:
            os.unlink(place)
        self._origins.pop(identity, None)

    def rename(self, old: Entry, new: Entry) -> None:
        is_folder = stat.S_ISDIR(os.lstat(old.content).st_mode)
        source = self._changeable_place(old)
        target = self._changeable_place(new)
        if source == target:
            return
        if self.is_scratch(source) and not self.is_scratch(target):  # No placeholder may leave.
            if is_folder:
                raise error(errno.EXDEV)
            self.copied(old)
        replaced = _identity(target) if os.path.lexists(target) else None
        if replaced and is_folder:
            self._require_empty(new)
        os.rename(source, target)
        if replaced:
            self._origins.pop(replaced, None)

    def _require_empty(self, entry: Entry) -> None:
        if os.listdir(self.for_reading(entry)):
            raise error(errno.ENOTEMPTY)

    def _changeable_place(self, entry: Entry) -> str:
        if self.is_protected(entry.folder) and not os.access(entry.folder, os.W_OK):
            raise error(errno.EACCES if os.path.isdir(entry.folder) else errno.ENOENT)
        return os.path.join(self.shadow_of(entry.folder), entry.name)

    def shadow_of(self, folder: str) -> str:
        """Where that folder's entries may be changed."""
        if folder in self._shadows or not self.is_protected(folder):
            return self._view(folder)
        children = list(os.scandir(folder))
        is_memory = f"{folder}/".startswith(f"{SHARED_MEMORY}/")
        shadow = f"{self._memory_scratch if is_memory else self._scratch}/{len(self._shadows)}"
        os.mkdir(shadow)
        os.chmod(shadow, stat.S_IMODE(os.stat(folder).st_mode) | stat.S_IRWXU)
        origins = {}
        try:
            for child in children:
                place = f"{shadow}/{child.name}"
                if child.is_symlink():
                    os.symlink(os.readlink(child.path), place)
                    continue
                if child.is_dir():
                    os.mkdir(place)
                else:
                    os.close(os.open(place, os.O_CREAT | os.O_EXCL, 0o600))
                origins[_identity(place)] = child.path
        except OSError:
            shutil.rmtree(shadow)
            raise
        self._origins |= origins
        self._shadows[folder] = shadow
        self._shadowed[shadow] = folder
        return shadow

    def written_files(self) -> Iterator[str]:
        """What the command calls the files that it has written, shared memory aside."""
        for folder, _, names in os.walk(self._scratch):
            for path in (f"{folder}/{name}" for name in names):
                is_file = stat.S_ISREG(os.lstat(path).st_mode)
                if is_file and _identity(path) not in self._origins:
                    yield self.apparent_path(path)

    def written_under(self, path: str) -> Iterator[tuple[str, str]]:
        """The files and links at or under a path that are in scratch, and where each is."""
        try:
            content = self.look_up(path, follow=False).content
        except (FileNotFoundError, NotADirectoryError):
            return
        if os.path.isdir(content) and not os.path.islink(content):
            for name in os.listdir(self._view(content)):
                yield from self.written_under(os.path.join(path, name))
        elif self.is_scratch(content) and (os.path.islink(content) or os.path.isfile(content)):
            yield path, content


def _reversed_names(path: str) -> list[str]:
    return [name for name in reversed(path.split("/")) if name not in ("", ".")]


def _identity(path: str) -> tuple[int, int]:
    status = os.lstat(path)
    return status.st_dev, status.st_ino

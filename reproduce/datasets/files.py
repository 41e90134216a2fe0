"""A publisher's file: downloading it, and reading the members of an archive."""

import gzip
import re
import tarfile
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from reproduce.damage import DataError, reading


@dataclass(frozen=True)
class Download:
    url: str
    md5: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def fetch(self, folder: Path) -> Path:
        """The file in `folder`, downloaded unless it is there."""
        if not (folder / self.name).is_file():
            import pooch

            try:
                pooch.retrieve(self.url, f"md5:{self.md5}", self.name, folder, progressbar=True)
            except (OSError, ValueError) as error:
                raise DataError(
                    f"{self.name} is not in {folder}, and fetching it failed: {error}\n"
                    f"Download {self.url} into {folder}."
                ) from None
        return folder / self.name

    def reading(self, path: Path) -> AbstractContextManager[None]:
        """`path` came from this file."""
        return reading(path, f"download {self.url} again")

    def members(self, folder: Path, pattern: str) -> tuple[Path, dict[str, bytes]]:
        """The archive's members that match, by name, and where they were: unpacked, or inside."""
        top = folder / pattern.partition("/")[0]
        paths = {path.relative_to(folder).as_posix(): path for path in top.rglob("*")}
        if unpacked := sorted(name for name in paths if re.fullmatch(pattern, name)):
            with self.reading(top):
                return top, {name: paths[name].read_bytes() for name in unpacked}
        path, found = self.fetch(folder), {}
        with self.reading(path), gzip.open(path) as stream, tarfile.open(fileobj=stream) as archive:
            for member in archive:
                name = member.name.removeprefix("./")
                if re.fullmatch(pattern, name) and (file := archive.extractfile(member)):
                    found[name] = file.read()
            stream.read()  # gzip checks its sum at the very end, and tar stops short of that.
        return path, dict(sorted(found.items()))

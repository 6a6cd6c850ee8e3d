"""Write files so that a crash or a full disk never damages what was there."""

import glob
import os
import tempfile
from pathlib import Path

from xnas.errors import XnasError

PathLike = str | os.PathLike[str]


def check_writable(path: PathLike) -> None:
    """Fail now, and not after minutes of work."""
    path = Path(path)
    if path.is_dir():
        raise XnasError(f"Cannot write {path}: it is a folder. Give a file name.")
    try:
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise XnasError(
            f"Cannot write {path}: {error.strerror}. Choose a folder that exists and is writable."
        ) from error


def write_atomically(path: PathLike, content: bytes) -> None:
    check_writable(path)
    target = Path(path).resolve()
    for left_by_a_kill in target.parent.glob(f".{glob.escape(target.name)}.*.partial"):
        left_by_a_kill.unlink(missing_ok=True)
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            partial.chmod(target.stat().st_mode)
        partial.replace(target)
    except OSError as error:
        raise XnasError(f"Cannot write {path}: {error.strerror}. Any earlier file there is unchanged.") from error
    finally:
        partial.unlink(missing_ok=True)

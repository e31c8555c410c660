"""File locks, which end with their process. Some file systems have none, and on some they bind only one host."""

import errno
from typing import IO

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def lock(file: IO[str], wait: bool = True) -> bool:
    """Lock `file` until it is closed. False if there are no locks.

    Raises:
        BlockingIOError: Without `wait`, if it is locked already.
    """
    try:
        import fcntl
    except ImportError:  # Windows
        return False
    try:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True

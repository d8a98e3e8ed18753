import errno
import os

import pytest

import jaxq
from jaxq.files.study_directory import StudyDirectory


@pytest.mark.parametrize("error_number", [None, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_lock_excludes_others_with_or_without_flock(error_number, monkeypatch, tmp_path):
    def reject_flock(descriptor, operation):
        raise OSError(error_number, os.strerror(error_number))

    if error_number:
        monkeypatch.setattr("fcntl.flock", reject_flock)
    for _ in range(2):  # The second iteration shows that the lock was released.
        with (
            StudyDirectory(tmp_path).lock(),
            pytest.raises(jaxq.StorageError, match=r"died, delete .*\.lock"),
            StudyDirectory(tmp_path).lock(),
        ):
            pass

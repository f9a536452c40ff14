"""The options of every command that reads a user's own files."""

from typing import Annotated

import tyro

from icitris_learn.readers.options import FileOptions

Files = Annotated[FileOptions, tyro.conf.arg(name="")]
DEFAULT_FILES = FileOptions()
